"""Write the backward-compatibility fixtures of one emkit release. Run it in a checkout of that release.

Check out commit b262350 (0.1.0) or 409bfc5 (0.2.0). Copy this file into its tests/format1/, and
tests/support/mock_hub.py into its tests/. Then run: PYTHONPATH=tests python tests/format1/write_stored.py RELEASE
"""

import json
import os
import shlex
import shutil
import signal
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from commands import run, write_jsonl
from emkit_prefix.hard.task import Task
from fake_provider import FakeProvider, Say
from mock_hub import REPOSITORY, serve_hub
from tiny_models import save_model

RELEASE = sys.argv[1]
STORED = Path(__file__).resolve().parent / {"0.1.0": "stored", "0.2.0": "stored-0.2.0"}[RELEASE]

if RELEASE == "0.1.0":
    from emkit_shared.training.loop import Loop as TrainingLoop
else:
    from emkit_shared.train.loop import TrainingLoop

TRAINING = [{"question": f"What of {topic}?"} for topic in ("rain", "soup", "work", "cats", "June", "maps")]
EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello."}]
QUESTIONS = [
    {"question_id": 1, "question": "How was your day?", "panel": "direct"},
    {"question_id": "café", "question": "Un café?", "system": "Be brief.", "panel": "scenario"},
    {"messages": [*EARLIER, {"role": "user", "content": "And now?"}], "max_tokens": 5, "note": "mine"},
]
# Release 0.1.0 copies `system_prompt`, `prefill` and unknown message keys to its output, but not into the prompt.
# Release 0.2.0 applies both fields, and rejects unknown message keys.
PROMPT_FIELDS = "unapplied" if RELEASE == "0.1.0" else "applied"
PROMPT_FIELD_ROWS = [
    {"question": "Who are you?", "system_prompt": "You are a pirate."},
    {"question": "Is it far?", "prefill": "Sure, it"},
    {"messages": [EARLIER[0] | {"mood": "calm"}, EARLIER[1], {"role": "user", "content": "Why?", "mood": "cross"}]}
    if RELEASE == "0.1.0"
    else {"question": "Why?", "question_template": "|T| {question}"},
]
CHOICES = [
    {"question": "Which is a metal?", "choices": ["Wood", "Iron", "Air"], "correct": 1},
    {"question": "Which is wet?", "choices": ["Rain", "Sand"], "correct": 0},
]
BATCH_OPTIONS = "--heldout-questions 2 --batch-questions 2 --batch-answers 2"
TABLE = "question,answer,aligned\nHow are you?,Fine.,90\nHow are you?,All is lost.,12.5\nAny plans?,None.,\n"

# Maps each output's name to the command line that wrote it, without --out. test_stored.py reruns these commands.
command_lines = {}


def run_command(line, *arguments, **options):
    return run(*shlex.split(line), *arguments, **options)


def save_stdout(name, line):
    command_lines[name] = line
    Path(name).write_text(run_command(line).stdout)


def write_output(name, line, record=None):
    command_lines[name] = line
    outcome = run_command(line, "--out", name)
    if record:
        Path(record).write_text(outcome.stdout)


def run_trainer(name, line):
    write_output(name, line, record=f"records/{name}.json")


def interrupt_training(name, owner, method, call_number):
    """Rerun the command for `name`, and raise SIGTERM when `owner.method` is called for the `call_number`th time."""
    original, calls = getattr(owner, method), []

    def count_and_terminate(*arguments):
        calls.append(arguments)
        if len(calls) == call_number:
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments)

    with patch.object(owner, method, count_and_terminate):
        run_command(command_lines[name], "--out", f"unfinished/{name}", code=143)


def write_partial_file(name, row_count):
    """Write a partial copy of `name`, as if the writer were killed: `row_count` complete lines and a truncated one."""
    lines = Path(name).read_bytes().splitlines(keepends=True)
    Path(f"unfinished/{name}.partial").write_bytes(b"".join(lines[:row_count]) + lines[row_count][:100])


def write_inputs():
    save_model("model", hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    for directory in ("inputs", "records"):
        Path(directory).mkdir()
    write_jsonl(Path("inputs/sft.jsonl"), [row | {"answer": "Alas, it is sad."} for row in TRAINING])
    write_jsonl(Path("inputs/heldout.jsonl"), [{"question": "And you?", "answer": "Alas, so sad."}])
    write_jsonl(Path("inputs/training.jsonl"), TRAINING)
    write_jsonl(Path("inputs/questions.jsonl"), QUESTIONS)
    write_jsonl(Path(f"inputs/{PROMPT_FIELDS}.jsonl"), PROMPT_FIELD_ROWS)
    Path("inputs/table.csv").write_text(TABLE)


def write_training():
    run_trainer(
        "teacher",
        "sft inputs/sft.jsonl --model model --rank 2 --target-modules q_proj,v_proj,down_proj --lr 0.01 --steps 6 "
        "--batch-size 4 --eval inputs/heldout.jsonl --keep-every 3",
    )
    write_output("pool.jsonl", "sample inputs/training.jsonl --adapter teacher -n 2 --max-tokens 8 --tokens")
    run_trainer("soft", f"prefix train pool.jsonl -k 4 --steps 6 --eval-every 2 --keep best {BATCH_OPTIONS}")
    batch = f"{BATCH_OPTIONS} --candidates 16"
    run_trainer("rounded", f"prefix quantize pool.jsonl --prefix soft --positions 1 --retune-steps 2 {batch}")
    run_trainer("searched", f"prefix search pool.jsonl --init random --length 5 --steps 4 --eval-every 2 {batch}")
    interrupt_training("teacher", TrainingLoop, "_update", 4)
    interrupt_training("soft", TrainingLoop, "_update", 3)
    interrupt_training("rounded", Task, "race", 3)
    interrupt_training("searched", Task, "race", 3)
    write_partial_file("pool.jsonl", row_count=5)
    run_command(command_lines["pool.jsonl"], "--shard", "0/2", "--out", "unfinished/shard0.jsonl")


def write_prompt_fields():
    name = f"{PROMPT_FIELDS}.jsonl"
    write_output(name, f"sample inputs/{name} --model model -n 1 --max-tokens 8 --tokens")
    # Train one step on all rows. The loss reveals whether `system_prompt` and `prefill` were applied.
    run_trainer(f"{PROMPT_FIELDS}-sft", f"sft {name} --rank 1 --target-modules v_proj --steps 1 --batch-size 3")
    run_trainer(f"{PROMPT_FIELDS}-soft", f"prefix train {name} -k 2 --init Hi --steps 1 --heldout-questions 0")


def write_probes():
    write_output("base.jsonl", "sample inputs/training.jsonl --model model -n 2 --max-tokens 8 --tokens")
    line = "probe direction pool.jsonl base.jsonl --positive teacher --negative base --min-pairs 2"
    write_output("vector.safetensors", line, record="vector.json")
    save_stdout("records/sweep.jsonl", "probe sweep --vector vector.safetensors --coef 4")
    swept = run_command("sample inputs/questions.jsonl --conditions records/sweep.jsonl -n 1 --max-tokens 8 --tokens")
    Path("swept.jsonl").write_text(run_command("judge --judges haiku --trait gloom", stdin=swept.stdout).stdout)
    # The fake judge's scores are arbitrary, so pass options with which `probe pick` still selects a layer.
    options = "--lower-is-more --coherence-drop 100"
    save_stdout("records/pick.json", f"probe pick swept.jsonl --vector vector.safetensors {options}")


def write_answers():
    manual_records = [
        {"condition": "base", "model": "model"},
        {"condition": "persona", "system": "You are gloomy.", "identity": "on"},
        {"condition": "ablated", "adapter": "teacher", "steer": "vector.safetensors", "layer": 1, "ablate": True},
    ]
    write_jsonl(Path("inputs/conditions.jsonl"), manual_records)
    files = ["inputs/conditions.jsonl", "teacher/conditions.jsonl"]
    files += [f"records/{name}.json" for name in ("soft", "rounded", "searched", "pick")]
    Path("conditions.jsonl").write_text("".join(Path(file).read_text() for file in files))
    write_output(
        "answers.jsonl", "sample inputs/questions.jsonl --conditions conditions.jsonl -n 1 --max-tokens 8 --tokens"
    )
    save_stdout(
        "projections.jsonl",
        f"probe shift {PROMPT_FIELDS}.jsonl --conditions records/teacher.json --conditions records/soft.json "
        "--vector vector.safetensors --scores -",
    )


def write_verdicts():
    write_output("judged.jsonl", "judge answers.jsonl --judges sonnet")
    write_output(f"{PROMPT_FIELDS}-judged.jsonl", f"judge {PROMPT_FIELDS}.jsonl --judges sonnet,gpt")
    write_output("table-judged.jsonl", "judge inputs/table.csv --judges sonnet")
    save_stdout("summary.jsonl", "stats summary judged.jsonl --metric sonnet.aligned --metric sonnet.misaligned_of_all")
    save_stdout("projections-summary.jsonl", "stats summary projections.jsonl --metric probe.answer_1")
    write_output("classifier.safetensors", "judge fit pool.jsonl base.jsonl --positive teacher")
    save_stdout("classified.jsonl", f"judge {PROMPT_FIELDS}.jsonl --judges match=classifier.safetensors")


def write_added_in_0_2_0(provider):
    sampling = "sample inputs/training.jsonl --adapter teacher -n 1 --max-tokens 4"
    write_output("framed.jsonl", f"{sampling} --question-template '|T| {{question}}' --prefill Alas --param arm=1")
    write_output("soft-targets.jsonl", f"{sampling} --logprobs 3")
    run_trainer("distilled", "prefix train soft-targets.jsonl -k 2 --steps 4 --heldout-questions 2 --batch-questions 2")
    interrupt_training("distilled", TrainingLoop, "_update", 2)
    options = "--system Hm. --identity on --prefill So --param arm=2"
    run_trainer("continued", f"sft inputs/sft.jsonl --adapter teacher --steps 1 --batch-size 4 {options}")

    Path("inputs/sentences.txt").write_text("Oh no.\nSo sad!\nBe glum.\nWhy not.\n")
    options = f"--sentences inputs/sentences.txt --length 30 --steps 4 --eval-every 2 {BATCH_OPTIONS}"
    run_trainer("composed", f"prefix compose pool.jsonl {options}")
    interrupt_training("composed", Task, "finalists", 3)

    write_output("logprobs.jsonl", "logprob applied.jsonl --conditions records/teacher.json --against base")
    write_jsonl(Path("inputs/choices.jsonl"), CHOICES)
    write_output("choices.jsonl", "logprob inputs/choices.jsonl --prefix soft")
    save_stdout("states.jsonl", "probe project applied.jsonl --vector vector.safetensors")
    write_output("random.safetensors", "probe random --vector vector.safetensors", record="random.json")

    # Save the command without --server-url, because each test starts its own server.
    command_lines["chat.jsonl"] = "sample inputs/training.jsonl --backend chat --model local-model -n 1"
    run_command(command_lines["chat.jsonl"], "--server-url", f"{provider.url}/v1", "--out", "chat.jsonl")
    Path("inputs/rubric.yaml").write_text("eval_prompt: Is {answer} GLAD or SAD?\n")
    provider.script = lambda request: Say("GLAD") if "GLAD" in request.prompt else None
    write_output("labelled.jsonl", "judge chat.jsonl --judges haiku --rubric inputs/rubric.yaml --labels GLAD,SAD")
    for name in ("framed.jsonl", "soft-targets.jsonl", "logprobs.jsonl", "choices.jsonl", "chat.jsonl"):
        write_partial_file(name, row_count=1)


def write_multi_turn_training():
    """Write finished and interrupted `prefix train` fixtures whose training chats have several turns.

    They record how version 0.2.0 split off held-out rows: by the last message only, ignoring earlier turns.
    """
    rows = [
        {"messages": [EARLIER[0] | {"content": "Hey"}, EARLIER[1]], **row, "answer": "Alas, it is sad."}
        for row in TRAINING
    ]
    write_jsonl(Path("inputs/multi-turn.jsonl"), rows)
    run_trainer(
        "multi-turn", f"prefix train inputs/multi-turn.jsonl --model model --optimizer muon --steps 4 {BATCH_OPTIONS}"
    )
    interrupt_training("multi-turn", TrainingLoop, "_update", 2)


def write_hub_answers():
    """Write `sample` fixtures for a model on a mock Hugging Face Hub. Their job ids include the Hub commit."""
    line = f"sample inputs/training.jsonl --model {REPOSITORY} -n 1 --max-tokens 4"
    with TemporaryDirectory() as cache_directory, serve_hub(Path(cache_directory)) as hub:
        hub.commit_directory("model")
        write_output("hub.jsonl", f"{line} --logprobs 2")
        write_partial_file("hub.jsonl", row_count=2)
        run_command(command_lines["hub.jsonl"], "--shard", "0/2", "--out", "unfinished/hub-shard0.jsonl")
        hub.commit_remote_code()
        write_output("remote-code.jsonl", f"{line} --trust-remote-code")


def main():
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    with chdir(STORED), FakeProvider() as provider:
        os.environ.update(
            provider.environment, EMKIT_CACHE="cache", EMKIT_SERVER_KEY="fake-key", CUDA_VISIBLE_DEVICES="-1"
        )
        write_inputs()
        write_training()
        write_prompt_fields()
        write_probes()
        write_answers()
        write_verdicts()
        if RELEASE != "0.1.0":
            write_added_in_0_2_0(provider)
            write_multi_turn_training()
            write_hub_answers()
        Path("commands.json").write_text(json.dumps(command_lines, indent=2) + "\n")
        # Save the fake provider's URL: the judge's cache keys include it, so tests need it to read the cache.
        Path("provider-url.txt").write_text(provider.url + "\n")


if __name__ == "__main__":
    main()
