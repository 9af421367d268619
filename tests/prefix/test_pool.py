from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from emkit_prefix.pool import Pool, take_answers
from emkit_prefix.pool_reader import PoolPrompt, Summary
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.messages import Message
from emkit_shared.train.inputs.input_copy import InputCopy


def make_pool(questions, heldout_questions):
    """Return a pool of `questions`, which are (question id, text, answer count, is from --eval) tuples."""
    prompts = [
        PoolPrompt([Message("user", text)], question_id, heldout, None, index, "rows:1", 1)
        for index, (question_id, text, _, heldout) in enumerate(questions)
    ]
    runs = [[index, question[2]] for index, question in enumerate(questions)]
    return Pool(
        InputCopy(None, None, sum(count for _, count in runs), "", Summary(prompts, runs, "", 0)), heldout_questions
    )


def make_pool_with_sizes(sizes):
    return make_pool([(None, str(index), size, False) for index, size in enumerate(sizes)], 0)


def test_each_answer_is_sampled_once_when_total_batch_size_equals_pool_size():
    pool = make_pool_with_sizes([200] * 48)
    steps = [list(pool.sample_batch(step, 16, 20, 42)) for step in range(30)]
    assert all(list(Counter(question for question, _ in step).values()) == [20] * 16 for step in steps)
    assert sorted(index for step in steps for _, index in step) == list(range(48 * 200))
    assert make_pool_with_sizes([20_000] * 48).compute_usage(3000, 16, 20, 42) == {
        "questions": 48,
        "heldout_questions": 0,
        "answers": 960_000,
        "drawn": 960_000,
        "distinct": 960_000,
        "most_uses": 1,
    }


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), st.integers(1, 12), st.integers(1, 7), st.integers(1, 5))
def test_reported_answer_usage_counts_match_sampled_batches(sizes, steps, batch_questions, batch_answers):
    pool = make_pool_with_sizes(sizes)
    refs = [ref for step in range(steps) for ref in pool.sample_batch(step, batch_questions, batch_answers, 3)]
    assert all(index in question.answer_indices for question, index in refs)
    uses, usage = Counter(index for _, index in refs), pool.compute_usage(steps, batch_questions, batch_answers, 3)
    assert (usage["drawn"], usage["distinct"], usage["most_uses"]) == (len(refs), len(uses), max(uses.values()))


@given(st.lists(st.tuples(st.sampled_from([None, *"abcd"]), st.sampled_from("stuvwxXY")), max_size=10))
def test_training_and_heldout_splits_share_no_question_id_or_text(questions):
    questions = [*questions, ("one", "apart"), ("two", "also apart")]
    pool = make_pool([(question_id, text, 1, False) for question_id, text in questions], 1)
    training, heldout = (
        [questions[question.answer_indices[0]] for question in split] for split in (pool.training, pool.heldout)
    )
    assert training and heldout
    assert not {question_id for question_id, _ in training if question_id} & {question_id for question_id, _ in heldout}
    assert not {text.lower() for _, text in training} & {text.lower() for _, text in heldout}


def test_rejects_eval_file_question_that_also_appears_in_training_rows():
    with pytest.raises(UserError, match="--eval has this question too"):
        make_pool([("a", "Why?", 1, False), ("b", "How?", 1, False), ("c", "why?", 1, True)], None)


def test_takes_heldout_answers_round_robin_from_questions():
    pool = make_pool([("a", "a", 9, False), ("b", "b", 50, True), ("c", "c", 2, True), ("d", "d", 50, True)], None)
    assert list(Counter(question for question, _ in take_answers(pool.heldout, 12)).values()) == [5, 2, 5]
