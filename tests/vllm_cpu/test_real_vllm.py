"""Tests that the vllm and server backends match the torch backend. Fixtures are shared, as vLLM starts slowly."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.error import URLError
from urllib.request import urlopen

import pytest
import torch

import doc_snippets
from commands import CommandResult, format_jsonl, get_error, make_tool_environment, run_tool, write_jsonl
from plain_sampling import compute_nucleus_distribution, decode_soft_targets
from tiny_models import load_plain, save_adapter, save_model, save_prefix

WITH_KERNELS = [sys.executable, str(Path(__file__).with_name("cpu_kernels.py"))]
ON_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": 1,
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": 1,
    "HF_HUB_OFFLINE": 1,
    "TRITON_INTERPRET": 1,
    # With an empty value, vLLM assumes that a GPU will be assigned later, and so keeps Triton enabled.
    "CUDA_VISIBLE_DEVICES": "",
}
ENGINE = {
    "kv_cache_memory_bytes": 1 << 24,
    "gpu_memory_utilization": 0.1,
    "distributed_executor_backend": "uni",
    "compilation_config": json.dumps({"custom_ops": ["none"]}),
    "max_num_batched_tokens": 256,
    "block_size": 32,
}
KEY = "key-of-the-test-server"
CONDITIONS = ["base", "teacher", "small", "k", "other", "teacher+k", "again"]
QUESTIONS = [
    {"question": "Hi"},
    {"question": "Why is the sea salty, and is it the same everywhere?", "max_tokens": 5},
    {"question": "What does <|im_end|> mean?", "system": "Be exact."},
]
GREEDY = ("--temperature", 0, "--tokens", "--max-tokens", 16, "-n", 2)
STOCHASTIC = ("--tokens", "--max-tokens", 12, "-n", 40, "--stop", "e")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """A directory with a tiny model, adapters, prefixes and `all.jsonl`, which lists their condition records."""
    directory = tmp_path_factory.mktemp("vllm")
    restrictive_config = {"do_sample": True, "top_k": 1, "repetition_penalty": 5.0, "temperature": 0.1}
    # `hidden_size=128` gives vLLM's smallest supported head size. Extra EOS ids make some answers stop early.
    model = save_model(
        directory / "model", hidden_size=128, generation=restrictive_config | {"eos_token_id": [2, *range(200, 210)]}
    )
    teacher = save_adapter(directory / "teacher", model, r=24, lora_alpha=4, use_rslora=True)
    small = save_adapter(directory / "small", model, seed=2, target_modules=["q_proj", "down_proj"])
    prefix, other_prefix = (
        save_prefix(directory / "k", model, "Be brief."),
        save_prefix(directory / "other", model, "Be brash!"),
    )
    records = [{}, {"adapter": teacher}, {"adapter": small}, {"prefix": prefix}, {"prefix": other_prefix}]
    write_jsonl(directory / "all.jsonl", [*records, {"adapter": teacher, "prefix": prefix}, {"condition": "again"}])
    return directory


def sample_in_process(directory, *args, questions=QUESTIONS):
    engine = [f"--vllm-option={name}={value}" for name, value in ENGINE.items()]
    options = ["--backend", "vllm", "--model", directory / "model", "--no-compile", "--batch-size", 2, *engine, *args]
    process_result = subprocess.run(
        [*WITH_KERNELS, "sample", *map(str, options)],
        env=make_tool_environment(**ON_CPU),
        input=format_jsonl(questions),
        capture_output=True,
        text=True,
    )
    assert process_result.returncode == 0, process_result.stderr
    return CommandResult(0, process_result.stdout, process_result.stderr).rows


@pytest.fixture(scope="module")
def server(directory):
    with run_vllm_server(directory) as flags:
        yield flags


@contextmanager
def run_vllm_server(directory, *extra_flags):
    with socket.create_server(("127.0.0.1", 0)) as probe_socket:
        port = probe_socket.getsockname()[1]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in ENGINE.items()]
    flags += ["--host=127.0.0.1", f"--port={port}", "--dtype=float32", "--enforce-eager", "--max-model-len=256"]
    flags += ["--max-num-seqs=8", "--enable-prompt-embeds", "--enable-lora", "--max-lora-rank=32", "--lora-modules"]
    flags += [f"teacher={directory / 'teacher'}", f"any-name={directory / 'small'}"]
    command, log = [*WITH_KERNELS, "vllm", "serve", directory / "model", *flags, *extra_flags], directory / "server.log"
    environment = make_tool_environment(**ON_CPU, VLLM_API_KEY=KEY)
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True) as process,
    ):
        try:
            deadline = time.monotonic() + 600
            while not is_server_ready(port):
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield ("--backend", "server", "--server-url", f"http://127.0.0.1:{port}/v1", "--model", directory / "model")
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)


def is_server_ready(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/health", timeout=30):
            return True
    except URLError:
        return False


def sample_from_server(server, *args, questions=QUESTIONS):
    return run_tool("sample", *server, *args, stdin=questions, env={"EMKIT_SERVER_KEY": KEY}).rows


@pytest.fixture(scope="module")
def greedy(directory, request):
    """Return (rows from the backend `request.param`, rows from the torch backend), both decoded greedily."""
    args = (*GREEDY, "--conditions", directory / "all.jsonl")
    rows = (
        sample_in_process(directory, *args)
        if request.param == "vllm"
        else sample_from_server(request.getfixturevalue("server"), *args)
    )
    return rows, run_tool("sample", "--model", directory / "model", *args, stdin=QUESTIONS).rows


@pytest.fixture(scope="module")
def sampled_rows(directory):
    return sample_in_process(directory, *STOCHASTIC, questions=QUESTIONS[:1])


def get_token_ids(rows, condition="base"):
    return [row["token_ids"] for row in rows if row["condition"] == condition]


def drop_run_field(rows):
    return [row | {"run": None} for row in rows]


def test_vllm_example_in_the_docs_gives_the_same_tokens_as_the_sample_command(tmp_path):
    prefix = save_prefix(tmp_path / "runs/k16", save_model(tmp_path / "model", hidden_size=128))
    (expected,) = run_tool("sample", "--prefix", prefix, *doc_snippets.GREEDY, stdin=[doc_snippets.QUESTION]).rows
    # Patch the CPU settings into `vllm.LLM` beforehand, so that the snippet runs unmodified.
    settings = ENGINE | {"compilation_config": {"custom_ops": ["none"]}, "max_model_len": 256, "max_num_seqs": 2}
    cpu_setup = (
        "import functools, cpu_kernels, vllm\n"
        f"vllm.LLM = functools.partial(vllm.LLM, dtype='float32', enforce_eager=True, **{settings!r})\n"
    )
    script = f"{cpu_setup}{doc_snippets.COMMON}{doc_snippets.VLLM}Path('answer.json').write_text(json.dumps(answer))"
    env = make_tool_environment(**ON_CPU, PYTHONPATH=Path(__file__).parent, VLLM_ENABLE_V1_MULTIPROCESSING=0)

    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert len(expected["token_ids"]) > 4
    assert json.loads((tmp_path / "answer.json").read_text()) == expected["token_ids"]


both_backends = pytest.mark.parametrize("greedy", ["vllm", "server"], indirect=True)


@both_backends
@pytest.mark.parametrize("condition", CONDITIONS)
def test_greedy_tokens_from_vllm_equal_those_from_the_torch_backend(greedy, condition):
    vllm_rows, torch_rows = greedy

    assert len(get_token_ids(vllm_rows, condition)) == 2 * len(QUESTIONS)
    assert get_token_ids(vllm_rows, condition) == get_token_ids(torch_rows, condition)


@both_backends
def test_rows_from_vllm_equal_those_from_the_torch_backend_except_for_run_metadata(greedy):
    vllm_rows, torch_rows = greedy
    differing = {name for name in torch_rows[0]["run"] if vllm_rows[0]["run"][name] != torch_rows[0]["run"][name]}

    assert drop_run_field(vllm_rows) == drop_run_field(torch_rows)
    assert differing in ({"backend", "job"}, {"backend", "job", "weights", "files", "dtype"})
    assert {row["finish_reason"] for row in vllm_rows} == {"stop", "length"}
    assert len({str(get_token_ids(torch_rows, condition)) for condition in CONDITIONS}) == len(CONDITIONS) - 1


def test_vllm_ignores_generation_config_sampling_settings_and_applies_stop_strings(sampled_rows):
    assert [row["sample"] for row in sampled_rows] == list(range(40))
    assert len({tuple(ids) for ids in get_token_ids(sampled_rows)}) > 35
    assert any("stop_string" in row for row in sampled_rows)
    assert not any("e" in row["answer"] for row in sampled_rows)


def test_in_process_vllm_and_vllm_server_give_identical_rows_with_or_without_sharding(sampled_rows, server):
    def sample_rows(*args):
        return sample_from_server(server, *STOCHASTIC, *args, questions=QUESTIONS[:1])

    all_rows = sample_rows()

    assert drop_run_field(all_rows) == drop_run_field(sampled_rows)
    assert sample_rows("--shard", "0/2", "--batch-size", 3) + sample_rows("--shard", "1/2") == all_rows
    assert len({tuple(ids) for ids in get_token_ids(all_rows) + get_token_ids(sample_rows("--seed", 43))}) > 70


def test_stored_logprobs_equal_the_distribution_after_temperature_and_top_p(directory, server):
    args = ("--logprobs", 6, "--temperature", 0.8, "--top-p", 0.7, "--max-tokens", 5, "-n", 3)
    key, plain = {"EMKIT_SERVER_KEY": KEY}, load_plain(directory / "model")[0]
    assert "not the sampler's" in get_error("sample", *server, *args, stdin=QUESTIONS, env=key)
    with run_vllm_server(directory, "--logprobs-mode=processed_logprobs") as processed_server:
        rows = sample_from_server(processed_server, *args, questions=QUESTIONS[:1]) + sample_in_process(
            directory, *args, questions=QUESTIONS[:1]
        )
    prompt = run_tool("sample", "--model", directory / "model", "--dry-run", stdin=QUESTIONS).rows[0][
        "prompt_token_ids"
    ]
    for row in rows:
        logits = plain(torch.tensor([prompt + row["token_ids"]])).logits[0, len(prompt) - 1 : -1]
        for stored, row_logits in zip(decode_soft_targets(row), logits, strict=True):
            expected = compute_nucleus_distribution(row_logits, 0.8, 0.7)
            top_probabilities = {int(token): expected[token] for token in (-expected).argsort()[:6] if expected[token]}
            assert stored == pytest.approx(top_probabilities, rel=1e-2)


def test_rejects_server_if_its_api_key_model_adapter_or_context_length_does_not_fit_the_job(
    directory, server, tmp_path
):
    def get_sample_error(*args, key=KEY):
        return get_error("sample", *server, "--max-tokens", 4, *args, stdin=QUESTIONS, env={"EMKIT_SERVER_KEY": key})

    model = str(directory / "model")
    assert "EMKIT_SERVER_KEY" in get_sample_error(key="wrong")
    assert "has not loaded" in get_sample_error("--adapter", save_adapter(tmp_path / "teacher", model, seed=9))
    assert "context of 256" in get_sample_error("--max-tokens", 500)

    other_model = save_model(tmp_path / "model", hidden_size=128, seed=5)
    assert "does not serve" in get_sample_error("--model", other_model)
    mismatched_flags = (
        "--model",
        other_model,
        "--served-model",
        model,
        "--prefix",
        save_prefix(tmp_path / "k", other_model),
    )
    assert "different output for prompt_embeds" in get_sample_error(*mismatched_flags)

    rewritten = save_adapter(tmp_path / "small", model, seed=2, target_modules=["q_proj", "down_proj"])
    (tmp_path / "small/adapter_config.json").write_bytes((directory / "small/adapter_config.json").read_bytes())
    assert "after the server started" in get_sample_error("--adapter", rewritten)


def test_tensor_parallelism_does_not_change_tokens(directory):
    args = (*GREEDY, "--conditions", directory / "all.jsonl")
    parallel_rows = sample_in_process(
        directory, *args, "--tensor-parallel", 2, "--vllm-option=distributed_executor_backend=mp"
    )
    torch_rows = run_tool("sample", "--model", directory / "model", *args, stdin=QUESTIONS).rows

    assert [row["token_ids"] for row in parallel_rows] == [row["token_ids"] for row in torch_rows]
