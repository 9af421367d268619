"""Stateless shuffling, so that any step's batch can be computed from the step number."""

from functools import lru_cache

import numpy as np

from emkit_shared.forward.packing import Indices


@lru_cache(maxsize=64)
def make_permutation(count: int, *key: int) -> Indices:
    """Return a pseudorandom permutation of `range(count)`, seeded by the integers in `key`."""
    # Sort raw random bits: unlike `Generator.permutation`, they are the same in every numpy release.
    return np.argsort(np.random.PCG64(list(key)).random_raw(count), kind="stable")
