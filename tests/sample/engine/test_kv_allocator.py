import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from emkit_sample.engine.kv_allocator import KvAllocator

PROMPTS = st.lists(st.sampled_from([-1, 1, 256]), max_size=6)


@given(st.lists(PROMPTS | st.integers(0, 9), max_size=40))
def test_allocator_uses_exactly_one_cache_index_per_distinct_prefix_of_live_sequences(operations):
    cache, sequences = KvAllocator(40, 300, 8), {}
    for operation in operations:
        if isinstance(operation, list):
            prompt = np.array(operation, np.int64).tobytes()
            slot = cache.add(prompt, cache.match_prefix(prompt), len(operation))
            cache.extend(np.array([slot]), np.array([len(operation)]))
            sequences[slot] = [*operation, 1000 + slot]
        elif sequences:
            slot = list(sequences)[operation % len(sequences)]
            cache.remove(slot, len(sequences.pop(slot)))
        allocations = {
            (tuple(ids[: position + 1]), cache.cache_indices[slot, position])
            for slot, ids in sequences.items()
            for position in range(len(ids))
        }
        prefixes, indices = ({pair[side] for pair in allocations} for side in (0, 1))
        assert len(allocations) == len(prefixes) == len(indices) == 300 - cache.free_count
        assert 0 not in indices
