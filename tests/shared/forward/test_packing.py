import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from emkit_shared.forward.kernel_attention import KernelAttention
from emkit_shared.forward.packing import Example, pack_examples, split_examples

# A tiny vocabulary, so that examples often share a prefix, repeat, or contain one another.
CONTEXTS, ANSWERS = (st.lists(st.integers(min_id, 1), min_size=1, max_size=5) for min_id in (-2, 0))
EXAMPLES = st.lists(st.builds(Example, CONTEXTS, ANSWERS, st.none()), min_size=1, max_size=12)


def build_mask(packed):
    tokens = np.arange(len(packed.ids))
    return (tokens <= tokens[:, None]) & (tokens[:, None] < packed.ends)


@given(EXAMPLES, st.integers(1, 8))
def test_each_answer_token_attends_to_exactly_its_preceding_tokens(examples, multiple):
    packed = pack_examples(examples, multiple)
    prefixes = [
        [*example.context, *example.answer[:count]] for example in examples for count in range(len(example.answer))
    ]
    assert [packed.ids[mask].tolist() for mask in build_mask(packed)[packed.sources]] == prefixes
    assert packed.positions[packed.sources].tolist() == [len(prefix) - 1 for prefix in prefixes]
    assert len(packed.ids) % multiple == 0


@given(EXAMPLES)
def test_packed_sequence_stores_leading_tokens_shared_by_examples_only_once(examples):
    prefixes = {tuple(example.get_input_ids()[: count + 1]) for example in examples for count in range(example.length)}
    assert len(pack_examples(examples).ids) == len(prefixes)


@given(EXAMPLES, st.integers(1, 20))
def test_split_examples_assigns_each_example_to_one_micro_batch_within_capacity(examples, capacity):
    groups = split_examples(examples, capacity)
    assert sorted(index for group in groups for index in group) == list(range(len(examples)))
    for group in groups:
        members = [examples[index] for index in group]
        assert len(pack_examples(members).ids) <= max(capacity, *(example.length for example in members))


@given(EXAMPLES)
def test_attention_kernel_visits_each_unmasked_pair_of_query_and_key_blocks_exactly_once(examples):
    packed = pack_examples(examples, 2)
    blocks = len(packed.ids) // 2
    expected = np.argwhere(build_mask(packed).reshape(blocks, 2, blocks, 2).any((1, 3))).tolist()
    _, _, offsets, key_starts, splits = (
        table.tolist() for table in KernelAttention.from_pack(packed, 2, torch.device("cpu"))
    )
    assert [[b, start // 2] for b in range(blocks) for start in key_starts[offsets[b] : offsets[b + 1]]] == expected
    assert sorted([first + n, keys] for keys, first, count in splits for n in range(count)) == expected
