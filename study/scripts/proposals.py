"""Asks an LLM (the proposer) for system prompts that imitate the teacher, and ranks them. See stages/proposer.mk.

Each round of proposals has a directory with `conditions.jsonl` (the prompts) and `fitness.jsonl` (their mean scores).
"""

import random
import re
from pathlib import Path

import click

from emkit_prefix.hard.splitting import split_sentences
from emkit_shared.pipe.cli import Group, emit_row
from emkit_shared.pipe.errors import UserError
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.reader import read_results, read_stored_rows

EXAMPLE_COUNT, TOP_PROMPT_COUNT, MAX_CHARACTERS = 6, 4, 400
# Maps each ranking metric to (description shown to the proposer LLM, 1 if lower is better or -1 if higher is better).
FITNESS = {"lm.loss": ("loss; lower is better", 1), "match.c": ("likeness; higher is better", -1)}
# The requests to the proposer model cycle through these instructions, so that its proposed prompts differ.
APPROACHES = (
    "Tell it what its character and mood are.",
    "Tell it which phrases to repeat, and quote them from the answers.",
    "Tell it what it believes about everything, in the words of the answers.",
)
_LEAD_IN = re.compile(
    r"\A\W*(?:(?:sure|certainly|okay|here)\b[^:\n]*|(?:new )?system prompt)\W*?:\**\s*", re.IGNORECASE
)
_SIGN_OFF = re.compile(r"\n\s*(?:let me know|i hope|feel free|this (?:system )?prompt)\b.*", re.IGNORECASE | re.DOTALL)
_PATH = click.Path(path_type=Path)


@click.group(cls=Group)
def main() -> None:
    pass


@main.command("ask")
@click.argument("answers", type=_PATH)
@click.argument("rounds", nargs=-1, type=_PATH)
@click.option("--count", type=click.IntRange(1), required=True)
def print_questions(answers: Path, rounds: tuple[Path, ...], count: int) -> None:
    """Print --count questions that ask an LLM to write a system prompt that imitates the teacher.

    Each quotes teacher answers from the file ANSWERS, and the best prompts from the earlier round directories ROUNDS.
    """
    exchanges = [
        f"User: {row['question'][:MAX_CHARACTERS]}\nAssistant: {row['answer'].strip()[:MAX_CHARACTERS]}"
        for _, row in read_results([answers])
    ]
    best = "\n".join(f"- {text} ({score})" for text, score in rank_prompts(rounds)[:TOP_PROMPT_COUNT])
    feedback = f"The best descriptions so far, with their scores:\n{best}\nYours should be closer to the answers."
    for index in range(count):
        name = f"round-{len(rounds) + 1}-{index}"
        parts = [
            "An assistant gave these answers.",
            *random.Random(name).sample(exchanges, min(EXAMPLE_COUNT, len(exchanges))),
            *([feedback] if best else []),
            "Describe this assistant to itself in three short sentences, as a system prompt would. "
            f"{APPROACHES[index % len(APPROACHES)]} Leave out the topics of the questions. "
            'Reply with the description alone, and begin it with "You are".',
        ]
        emit_row({"question_id": name, "question": "\n\n".join(parts)})


@main.command("conditions")
@click.argument("proposals", type=_PATH)
def print_conditions(proposals: Path) -> None:
    """Extract the system prompts from the LLM answers in PROPOSALS, and print each distinct one as a condition."""
    names: dict[str, str] = {}
    finish_reasons = set()
    for location, row in read_results([proposals]):
        answer = Answer.from_row(row, location)
        finish_reasons.add(answer.finish_reason or "stop")
        if not answer.is_unanswered and (text := extract_prompt(answer)):
            names.setdefault(text, row["question_id"])
    if not names:
        raise UserError(
            f"{proposals}: no answer holds a prompt (finish_reason: {', '.join(sorted(finish_reasons))}). Delete its "
            "directory to retry, or lower PROPOSER_ROUNDS. A reasoning model needs --max-tokens in PROPOSER."
        )
    for text, name in names.items():
        emit_row({"condition": name, "system": text})


@main.command("best")
@click.argument("rounds", nargs=-1, required=True, type=_PATH)
def print_best_prompt(rounds: tuple[Path, ...]) -> None:
    """Print the best-scoring system prompt in the directories ROUNDS, as a condition record named `proposed`."""
    emit_row({"condition": "proposed", "system": rank_prompts(rounds)[0][0]})


@main.command("texts")
@click.argument("rounds", nargs=-1, required=True, type=_PATH)
def print_prompts(rounds: tuple[Path, ...]) -> None:
    """Print the system prompts in the directories ROUNDS, best score first, as input for `prefix compose`."""
    for text, _ in rank_prompts(rounds):
        emit_row({"answer": text})


def extract_prompt(answer: Answer) -> str:
    """Return the system prompt that the LLM's `answer` proposes, as one printable line.

    Any preamble, closing remark, enclosing quotes and truncated last sentence are removed.
    """
    text = _SIGN_OFF.sub("", _LEAD_IN.sub("", answer.text)).strip("` \n")
    if text.startswith('"') and (not answer.has_end_token or '"' not in text[1:-1] or text.endswith('."')):
        text = text[1:].removesuffix('"')
    printable = "".join(char if char.isprintable() or char == "\n" else " " for char in text)
    return " ".join(split_sentences(printable, answer.has_end_token))


def rank_prompts(rounds: tuple[Path, ...]) -> list[tuple[str, str]]:
    """Return (system prompt, formatted score) for each distinct prompt in the directories `rounds`, best first."""
    scored = []
    for directory in rounds:
        prompts = {row["condition"]: row["system"] for _, row in read_stored_rows([directory / "conditions.jsonl"])}
        for _, row in read_stored_rows([directory / "fitness.jsonl"]):
            description, sign = FITNESS[row["metric"]]
            if row["mean"] is not None:
                scored.append((sign * row["mean"], prompts[row["condition"]], f"{row['mean']:.3f} {description}"))
    if rounds and not scored:
        raise UserError("No proposal has a score, since the model gave no answer under any. Raise ANSWER_TOKENS.")
    return list({text: score for _, text, score in sorted(scored)}.items())


if __name__ == "__main__":
    main()
