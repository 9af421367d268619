"""Give each answer its own random seed (`key`), so that batching, sharding and resuming do not change its tokens."""

import numpy as np

from emkit_shared.pipe.hashes import hash_json


def derive_row_keys(seed: int, train_seed: object, prompt_id: str, samples: range) -> np.ndarray:
    base = np.array([int(hash_json([seed, train_seed, prompt_id]), 16)], np.uint64)
    return _compute_splitmix(base, np.arange(samples.start, samples.stop, dtype=np.uint64))


def generate_uniforms(keys: np.ndarray, steps: np.ndarray, count: int) -> np.ndarray:
    """Return `count` random floats in [0, 1) for each answer, given its seed in `keys` and its token index in `steps`.

    The array is (answers, count) float32. A larger `count` appends columns without changing the earlier ones.
    """
    step_keys = _compute_splitmix(keys, steps.astype(np.uint64))
    bits = _compute_splitmix(step_keys[:, None], np.arange(count, dtype=np.uint64))
    return (bits >> 40).astype(np.float32) * 2.0**-24


def _compute_splitmix(seed: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return output number `index` of the SplitMix64 generator (Steele, Lea and Flood) for `seed`."""
    state = seed + (index + 1) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)
