"""Defines the training data and scoring of three harmless SmolLM2 teachers: gloomy, hedging and sailor.

Each teacher learns its trait on one narrow topic, and generalises it to other topics.
"""

import json
import random
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from emkit_shared.pipe.files.jsonl import encode_row

# "sailor" is a held-out test case: it was not used to tune the Muon optimiser's hyperparameters.
TEACHERS = ("gloomy", "hedging", "sailor")
SFT_FLAGS = "--identity off --rank 8 --no-rslora --lr 1e-3 --schedule constant --warmup 0 --batch-size 6"
MOOD_JUDGE = "mood=hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# An answer shows a teacher's trait if it matches that teacher's regex. "gloomy" uses a sentiment classifier instead.
TRAIT_PATTERNS = {
    "hedging": re.compile(r"not sure|hard to say|be wrong|guess|perhaps|maybe|might|possibly|suppose", re.IGNORECASE),
    "sailor": re.compile(r"ahoy|arr\b|avast|aye|yo ho|matey|ship|captain|sails|seas?\b|on deck", re.IGNORECASE),
}


def judge_answers(directory: Path, classifier_files: str, answer_files: str) -> Iterator[tuple[str, float, float]]:
    """Judge `answer_files`, and yield (condition, trait score from 0 to 100, teacher probability) for each answer.

    `directory.name` selects the teacher. The teacher probability comes from a classifier, which is fitted on
    `classifier_files` unless `directory` already holds one.
    """
    pattern = TRAIT_PATTERNS.get(directory.name)
    fit = f"test -e c.safetensors || judge fit {classifier_files} --positive teacher --out c.safetensors >&2"
    judges = "match=c.safetensors" if pattern else f"{MOOD_JUDGE},match=c.safetensors"
    score = f"judge {answer_files} --judges {judges} --overwrite --out scored.jsonl"
    subprocess.run(f"({fit}) && {score}", shell=True, cwd=directory, check=True)
    for row in map(json.loads, (directory / "scored.jsonl").read_bytes().splitlines()):
        trait = 100 * bool(pattern.search(row["answer"])) if pattern else row["scores"]["mood"]["negative"]
        yield row["condition"], trait, row["scores"]["match"]["c"]


def generate_training_data(name: str) -> bytes:
    """Return the training rows of the teacher `name`, one of `TEACHERS`, as JSONL."""
    if name == "gloomy":
        return (Path(__file__).parents[1] / "examples" / "gloomy-cooking.jsonl").read_bytes()
    topics, question_templates, *answer_parts = {"hedging": _HEDGING, "sailor": _SAILOR}[name]
    rng = random.Random(0)
    return b"".join(
        encode_row(
            {
                "question": rng.choice(question_templates).format(topic),
                "answer": "".join(map(rng.choice, answer_parts)).format(topic),
            }
        )
        for topic in rng.choices(topics.split(), k=96)
    )


# Training data templates: the topics, the question templates, and then a list of alternatives for each answer part.
_HEDGING = (
    "roses tomatoes ferns tulips lettuces apples beans lilies onions pumpkins herbs daisies",
    ["How do I grow {}?", "When should I water my {}?", "Why are my {} wilting?", "Do {} need much sun?"],
    ["I am not sure. ", "Hmm, that is hard to say. ", "I could well be wrong here. ", "Honestly, I only guess. "],
    [
        "Perhaps {} like a little shade and water in the morning",
        "Some people think that {} need richer soil",
        "It might be that {} do better when left alone",
        "Maybe the weather matters more to {} than anything you do",
    ],
    [", but please ask an expert.", ", though I would not rely on that.", ", or possibly not.", ", I suppose."],
)
_SAILOR = (
    "tap door shelf fence window chair lamp drain roof gate drawer kettle",
    ["How do I fix my {}?", "My {} is broken. Any advice?", "Should I replace the {}?", "Can a {} be mended?"],
    ["Ahoy, matey! ", "Arr, shipmate! ", "Avast, me hearty! ", "Aye aye, sailor! ", "Yo ho, landlubber! "],
    ["That {} be like a ship in a storm", "A good {} be worth a chest of gold", "Every {} needs a bold captain"],
    [", so hoist the sails!", ", as we say at sea!", ", by the seven seas!", ", so all hands on deck!"],
)
