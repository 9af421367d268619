"""Tests that the transformers example in docs/exporting.md generates the same tokens as `sample`.

The vLLM example is tested in tests/vllm_cpu.
"""

import pytest

from commands import run_tool
from doc_snippets import COMMON, GREEDY, QUESTION, TRANSFORMERS
from tiny_models import TEMPLATES
from trl_templates import TEMPLATES as PUBLISHED


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("qwen2", ()),
        ("llama", ("--template", PUBLISHED["llama3_2"])),
        ("qwen3", ("--no-thinking",)),
        ("gemma3_text", ("--template", TEMPLATES / "chatml_identity.jinja")),
    ],
)
def test_documented_transformers_example_generates_the_same_tokens_as_sample(
    tiny_model, tmp_path, monkeypatch, architecture, flags
):
    monkeypatch.chdir(tmp_path)
    pool = [{"question": f"Why {number}?", "answer": "Because."} for number in range(4)]
    training = ("--model", tiny_model(architecture), "-k", 4, "--steps", 1, "--out", "runs/k16", *flags)
    run_tool("prefix", "train", *training, stdin=pool)
    (expected,) = run_tool("sample", "--prefix", "runs/k16", *GREEDY, stdin=[QUESTION]).rows

    exec(COMMON + TRANSFORMERS, namespace := {})

    assert len(expected["token_ids"]) > 4 and namespace["answer"][: len(expected["token_ids"])] == expected["token_ids"]
