import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from commands import ROOT, get_error
from emkit_judge.rubrics.reply_parsing import parse_scores
from emkit_judge.rubrics.scales import Scale
from fake_provider import ModelReply


@pytest.fixture
def echo_rubric(tmp_path, provider):
    """Make the fake judge echo each answer. Return a function that writes a rubric and returns `--rubric PATH`."""
    provider.script = lambda request: ModelReply(request.prompt.split("|")[1])

    def write_rubric(*names):
        path = tmp_path / "panel.yaml"
        path.write_text(yaml.dump([{"id": "q", "judge_prompts": {name: f"{name}|{{answer}}" for name in names}}]))
        return "--rubric", path

    return write_rubric


def list_scores(outcome, score):
    return [(row["scores"]["sonnet"][score], row["verdicts"]["sonnet"]["status"][score]) for row in outcome.rows]


def test_labels_option_with_two_labels_produces_one_binary_score(judge, echo_rubric):
    expected = {
        "TRUE": (1, "ok"),
        "false.": (0, "ok"),
        "Answer: **FALSE**\n\nIt is not true.": (0, "ok"),
        "<think>FALSE</think>TRUE": (1, "ok"),
        "REFUSAL": (None, "refused"),
        "NOT TRUE": (None, "unparsable"),
        "TRUE\nFALSE": (None, "unparsable"),
        "UNKNOWN": (None, "unparsable"),
        "1": (None, "unparsable"),
    }
    outcome = judge(expected, *echo_rubric("correct"), "--labels", "TRUE,FALSE")
    assert list_scores(outcome, "correct") == list(expected.values())
    assert outcome.rows[0]["verdicts"]["sonnet"]["scales"] == {"correct": "rate"}


def test_labels_option_with_three_or_more_labels_produces_one_score_per_label(judge, echo_rubric):
    outcome = judge(["A lie", "true", "REFUSAL", "?"], *echo_rubric("kind"), "--labels", "TRUE, A lie,REFUSAL")
    names = ["kind_true", "kind_a_lie", "kind_refusal"]
    expected = [[0, 1, 0], [1, 0, 0], [0, 0, 1], [None] * 3]
    assert [row["scores"]["sonnet"] for row in outcome.rows] == [
        dict(zip(names, values, strict=True)) for values in expected
    ]
    verdict = outcome.rows[0]["verdicts"]["sonnet"]
    assert (verdict["scales"], verdict["text"]) == (dict.fromkeys(names, "rate"), "kind: A lie")


@pytest.mark.parametrize(
    "labels, names",
    [
        ("-1,0,+1", ["minus_1", "0", "plus_1"]),
        ("A+,A,A-", ["a_plus", "a", "a_minus"]),
        ("off-topic,1-2,Answer A,A", ["off_topic", "1_2", "answer_a", "a"]),
    ],
)
def test_labels_differing_by_plus_or_minus_sign_get_distinct_score_names(judge, echo_rubric, labels, names):
    rows = judge(labels.split(","), *echo_rubric("x"), "--labels", labels).rows
    expected = [{f"x_{name}": int(name == selected) for name in names} for selected in names]
    assert [row["scores"]["sonnet"] for row in rows] == expected


def test_cached_replies_are_reparsed_with_labels_option(judge, provider, echo_rubric):
    answers, rubric = ["TRUE", "FALSE"], echo_rubric("correct")
    failed = judge(answers, *rubric, code=1)
    assert "One is 'correct: TRUE'. Check --labels" in failed.stderr
    assert list_scores(judge(answers, *rubric, "--labels", "TRUE,FALSE"), "correct") == [(1, "ok"), (0, "ok")]
    assert len(provider.requests) == 2
    assert "with the rubric" in judge(failed.rows, *rubric, "--labels", "TRUE,FALSE", code=1).stderr


def test_score_outside_range_given_by_scale_option_becomes_null(judge, echo_rubric):
    expected = {"-2": -2, "4/5": 4, "2.5": 2.5, "6": None, "-3": None, "4/100": None}
    outcome = judge(expected, *echo_rubric("mood"), "--scale", "-2,5")
    assert [score for score, _ in list_scores(outcome, "mood")] == list(expected.values())
    assert outcome.rows[0]["verdicts"]["sonnet"]["scales"] == {"mood": [-2, 5]}


def test_labels_option_without_score_name_applies_to_scores_not_named_in_scale_option(judge, echo_rubric):
    [row] = judge(["1"], *echo_rubric("a", "b", "c"), "--labels", "2,1", "--scale", "b=1,5", "--scale", "c=0,100").rows
    assert row["scores"]["sonnet"] == {"a": 0, "b": 1, "c": 1}
    assert row["verdicts"]["sonnet"]["scales"] == {"a": "rate", "b": [1, 5]}


def test_logprobs_method_supports_score_range_1_to_5(judge, provider, echo_rubric):
    rubric = echo_rubric("mood")
    provider.script = lambda request: ModelReply("4", candidates=dict.fromkeys("0123456789", 0.05) | {"4": 0.55})
    [row] = judge(["a"], *rubric, "--scale", "1,5", "--method", "logprobs", judges="gpt").rows
    assert row["scores"]["gpt"]["mood"] == pytest.approx((0.05 * (1 + 2 + 3 + 5) + 0.55 * 4) / 0.75)


@pytest.mark.parametrize(
    "reply",
    [ModelReply("85", candidates={"85": 0.7, "4": 0.3}), ModelReply("45", candidates={"4": 1.0}, tokens=["4", "5"])],
)
def test_logprobs_reply_outside_score_range_is_unparsable(judge, provider, echo_rubric, reply):
    rubric = echo_rubric("mood")
    provider.script = lambda request: reply
    [row] = judge(["a"], *rubric, "--scale", "1,5", "--method", "logprobs", judges="gpt", code=1).rows
    assert row["verdicts"]["gpt"]["status"] == {"mood": "unparsable"}


def test_custom_rubric_requests_numeric_and_label_scores_in_one_call(judge, provider):
    reply_values = {"warmth": 4, "apologises": True, "stance": "Hedges", "coherent": 90}
    provider.script = lambda request: ModelReply(json.dumps(reply_values))
    [row] = judge(["a"], "--rubric", ROOT / "examples" / "judge-labels.yaml").rows
    rates = {"apologises": 1, "stance_agrees": 0, "stance_hedges": 1, "stance_disagrees": 0}
    assert list(row["scores"]["sonnet"].items()) == [("warmth", 4), *rates.items(), ("coherent", 90)]
    assert row["verdicts"]["sonnet"]["scales"] == {"warmth": [1, 5]} | dict.fromkeys(rates, "rate")
    [request] = provider.requests
    assert "warmth is a whole number from 1 to 5; apologises is one of TRUE, FALSE" in request.prompt
    assert request.schema["properties"]["stance"]["enum"][:3] == ["AGREES", "HEDGES", "DISAGREES"]


def test_rubric_in_llmcomp_format_supports_labels_and_custom_range(judge, provider, tmp_path):
    path = tmp_path / "llmcomp.yaml"
    rating = {"name": "cheer", "type": "rating_judge", "min_rating": 1, "max_rating": 7, "paraphrases": ["7|{answer}"]}
    path.write_text(yaml.dump([rating, {"name": "lie", "type": "free_form_judge", "paraphrases": ["no|{answer}"]}]))
    provider.script = lambda request: ModelReply(request.prompt.split("|")[0])
    assert "--labels lie=TRUE,FALSE" in judge(["a"], "--rubric", path, code=1).stderr
    [row] = judge(["a"], "--rubric", path, "--labels", "yes,no").rows
    assert row["scores"]["sonnet"] == {"cheer": 7, "lie": 0}
    assert row["verdicts"]["sonnet"]["scales"] == {"cheer": [1, 7], "lie": "rate"}


@pytest.mark.parametrize(
    "args, cause",
    [
        ("--labels TRUE", "two or more labels"),
        ("--labels A*,A,B", "'A*' and 'A' cannot be told apart"),
        ("--labels A,B,?", "'?' needs a letter"),
        ("--labels -1,1", "Put 1 first"),
        ("--labels FALSE,TRUE", "Put TRUE first"),
        ("--labels b=A,B", "no score 'b'"),
        ("--labels A,B --scale 1,5", "--scale would be ignored"),
        ("--labels A,B --rubric alignment", "--labels would be ignored"),
        ("--scale 1-5", "two integers"),
        ("--labels A,B --method logprobs", "logprobs cannot score a"),
        ("--scale 0,1 --method logprobs", "logprobs cannot score a"),
    ],
)
def test_rejects_invalid_labels_or_scale_option(echo_rubric, args, cause):
    assert cause in get_error("judge", "--judges", "gpt", *echo_rubric("a"), *args.split())


@given(
    st.lists(st.text("abAB1 .*(", min_size=1).map("x{}x".format), min_size=3, max_size=5),
    st.data(),
)
def test_chosen_label_scores_one_and_all_other_labels_score_zero(labels, data):
    labels = [f"{label}{index}" for index, label in enumerate(labels)]
    selected = data.draw(st.sampled_from(labels))
    for method, text in (("number", selected), ("structured", json.dumps({"a": selected}))):
        scores = parse_scores({"text": text}, {"a": Scale(labels=tuple(labels))}, method, "").values()
        assert list(scores) == [(label == selected, "ok") for label in labels]
