"""Tests of the `make study-hard` stage in which an LLM proposes system prompts over several rounds."""

import sys

import pytest

from commands import ROOT, run_shell, write_jsonl
from study_checkout import STAGES, list_remaining_outputs, run_make


def run_proposals(directory, arguments, code=0):
    return run_shell(f"'{sys.executable}' '{ROOT}/study/scripts/proposals.py' {arguments}", cwd=directory, code=code)


def write_round(directory, metric, means):
    directory.mkdir()
    write_jsonl(
        directory / "conditions.jsonl", [{"condition": f"c{n}", "system": text} for n, text in enumerate(means)]
    )
    rows = [{"condition": f"c{n}", "metric": metric, "mean": mean} for n, mean in enumerate(means.values())]
    write_jsonl(directory / "fitness.jsonl", rows[::-1])


@pytest.mark.parametrize(("metric", "order"), [("lm.loss", "BDAEC"), ("match.c", "CEADB")])
def test_ranks_proposed_prompts_of_all_rounds_by_their_score(tmp_path, metric, order):
    write_round(tmp_path / "one", metric, {"Be A.": 0.5, "Be B.": 0.1, "Be mute.": None})
    write_round(tmp_path / "two", metric, {"Be C.": 0.9, "Be D.": 0.2, "Be E.": 0.7, "Be A.": 0.5})
    texts = [f"Be {letter}." for letter in order]
    assert [row["answer"] for row in run_proposals(tmp_path, "texts one two").rows] == texts
    assert run_proposals(tmp_path, "best one two").rows == [{"condition": "proposed", "system": texts[0]}]

    write_jsonl(tmp_path / "answers.jsonl", [{"question": f"Q{n}?", "answer": f"Alas {n}."} for n in range(40)])
    questions = [row["question"] for row in run_proposals(tmp_path, "ask answers.jsonl one two --count 5").rows]
    assert len(set(questions)) == 5
    for question in questions:
        assert question.count("Assistant: Alas") == 6 and "Be A. (0.500" in question
        assert [line[2:7] for line in question.splitlines() if line.startswith("- ")] == texts[:4]


def test_proposed_system_prompts_are_extracted_from_replies_cleaned_and_deduplicated(tmp_path):
    replies = ['**System prompt:** "You sigh."', "You sigh.", "", "<think>Hm", 'You say "no"\n\x1b$(x)', '"A" or "B"']
    rows = [{"question_id": f"q{n}", "question": "?", "answer": reply} for n, reply in enumerate(replies)]
    verbose_reply = 'Sure! Here\'s a new prompt:\n\n"You are gloomy. Expect the worst."\n\nLet me know if it works!'
    rows.append({"question_id": "chatty", "question": "?", "answer": verbose_reply})
    rows.append({"question_id": "cut", "question": "?", "answer": '"You cook. You th', "finish_reason": "length"})
    write_jsonl(tmp_path / "all.jsonl", rows)
    assert run_proposals(tmp_path, "conditions all.jsonl").rows == [
        {"condition": "q0", "system": "You sigh."},
        {"condition": "q4", "system": 'You say "no" $(x)'},
        {"condition": "q5", "system": '"A" or "B"'},
        {"condition": "chatty", "system": "You are gloomy. Expect the worst."},
        {"condition": "cut", "system": "You cook."},
    ]
    write_jsonl(tmp_path / "none.jsonl", rows[2:4])
    assert "no answer holds a prompt" in run_proposals(tmp_path, "conditions none.jsonl", code=1).stderr


def test_adding_a_proposal_round_does_not_rerun_earlier_rounds(finished_checkout):
    outputs_to_redo = list_remaining_outputs(finished_checkout, "STUDY=runs/s PROPOSER_ROUNDS=3", "study-hard")
    assert {path for path in outputs_to_redo if "round-" in path} == {
        f"readable/round-3/{name}.jsonl" for name in ("proposals", "scored")
    }
    assert {
        "prefixes/composed-3",
        "scored/proposed.jsonl",
    } <= outputs_to_redo and "prefixes/searched-3" not in outputs_to_redo


def test_ranking_proposals_by_classifier_samples_answers_only_to_training_questions(finished_checkout):
    jobs = run_make(finished_checkout, f"{STAGES} -n study-hard STUDY=runs/s FITNESS=match.c").stdout.splitlines()
    round_jobs = [job for job in jobs if "/round-" in job]
    assert not any(job.endswith("round-1/proposals.jsonl") or " logprob " in job for job in round_jobs)
    assert sum("questions/train.jsonl --conditions" in job for job in round_jobs) == 2
    assert not any("heldout" in job or "panel" in job for job in round_jobs)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("SOURCES=mine.txt", "SOURCES may hold"),
        ("FITNESS=loss", "FITNESS must be"),
        ("PROPOSER_ROUNDS=0", "PROPOSER_ROUNDS must be"),
        ("PROPOSER='--model big' SOURCES=answers", "PROPOSER needs proposals"),
        ("PROPOSER='--model big -n 4'", "Use PROPOSALS"),
        ("COMPOSE_FLAGS='--length 9'", "Use SEARCH_LENGTHS"),
    ],
)
def test_rejects_invalid_proposer_settings(checkout, arguments, message):
    assert message in run_make(checkout, f"{STAGES} -n study-hard SETTINGS=first.mk {arguments}", code=2).stderr
