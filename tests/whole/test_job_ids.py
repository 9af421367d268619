"""Tests that job ids and cell ids stay the same. Both are hashes of settings and of the settings' field names.

If a hash changed, emkit would no longer recognise users' stored outputs.
"""

import shlex
import shutil

import pytest

from commands import ROOT, run_tool
from fake_provider import FakeProvider

SAMPLE = "sample inputs/training.jsonl -n 1 --max-tokens 2"
POOL = "pool.jsonl --heldout-questions 2 --batch-questions 2 --batch-answers 2 --steps 1 --out output"
MODEL_HASH = "bf61cc1b5fa7e37f"
JOB_IDS = {
    f"{SAMPLE} --model model": "52213658e25e6066",
    f"{SAMPLE} --model model --temperature 0.5 --top-p 0.9 --stop x --seed 1 --tokens --logprobs 2": "8889c571358a051d",
    f"{SAMPLE} --conditions conditions.jsonl": "7c67e2a15897f3b7",
    f"{SAMPLE} --adapter teacher --system Hi --prefill So --question-template '{{question}}!' --param arm=1": (
        "e9ab9956cf804d6a"
    ),
    "logprob applied.jsonl --conditions records/teacher.json --against base": "bcec1508567add6d",
    "logprob inputs/choices.jsonl --prefix soft": "bbefb45b43cc3e02",
    "probe project applied.jsonl --vector vector.safetensors": "94987194c982a98c",
    "probe shift applied.jsonl --conditions records/soft.json --vector vector.safetensors --scores -": (
        "883261bd98e006c2"
    ),
}
CELLS = {
    "sft inputs/sft.jsonl --model model --rank 2 --steps 1 --out output": "66fabc63317998e4",
    f"prefix train {POOL} -k 2": "63e605ed7d1062a1",
    f"prefix quantize {POOL.replace('--steps', '--retune-steps')} --prefix soft --candidates 4": "173d5638ae3d46f0",
    f"prefix search {POOL} --init random --length 3 --candidates 4": "a977d6e50f3ded53",
    f"prefix compose {POOL} --sentences inputs/sentences.txt --length 30": "ffb2fb0b74e123f8",
}


@pytest.fixture(autouse=True)
def stored_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format1/stored-0.2.0", tmp_path / "stored"))


@pytest.mark.parametrize("command", JOB_IDS)
def test_job_id_equals_the_hard_coded_expected_hash(command):
    assert run_tool(*shlex.split(command)).rows[0]["run"]["job"] == f"{JOB_IDS[command]}+{MODEL_HASH}"


def test_chat_backend_job_id_equals_the_hard_coded_expected_hash():
    command = "sample inputs/training.jsonl -n 1 --backend chat --model local-model --system Hi"
    with FakeProvider() as provider:
        rows = run_tool(
            *command.split(), "--server-url", f"{provider.url}/v1", env={"EMKIT_SERVER_KEY": "fake-key"}
        ).rows
    # Compare only the part before "+". The rest is a hash of the server's URL, whose port varies.
    assert rows[0]["run"]["job"].partition("+")[0] == "cc7ed175b1f3c910"


@pytest.mark.parametrize("command", CELLS)
def test_training_cell_id_equals_the_hard_coded_expected_hash(command):
    assert run_tool(*shlex.split(command)).rows[0]["cell"] == CELLS[command]
