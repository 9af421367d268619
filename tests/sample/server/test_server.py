"""Tests of --backend server against a fake server, and of the validation that runs before vLLM starts.

`make test-vllm` tests --backend server and --backend vllm against real vLLM.
"""

import shutil
import threading
import time
from collections import Counter
from contextlib import ExitStack
from itertools import pairwise
from math import exp
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from commands import get_error, read_jsonl, run_tool, write_jsonl
from completions_server import Server, run_server
from emkit_shared.conditions.adapters import Adapter
from plain_sampling import decode_soft_targets
from tiny_models import load_plain, save_adapter, save_model, save_prefix

QUESTIONS = [{"question": "Hi"}, {"question": "Why is the sea salty?", "max_tokens": 6}]
# The `sample` options that select the most recently started fake server. The `serve` fixture sets them.
OPTIONS = {}


@pytest.fixture
def serve(model, monkeypatch):
    """Yield a function that starts a fake server and stores the `sample` options that select it in `OPTIONS`."""
    monkeypatch.setattr("emkit_shared.hosted.retries.INITIAL_DELAY_SECONDS", 0)
    with ExitStack() as stack:

        def start_server(model=model, adapters=None, card=None, **server_options):
            cards = [card or {"id": "alias", "root": model}]
            cards += [{"id": name, "root": root, "parent": "alias"} for name, root in (adapters or {}).items()]
            server = stack.enter_context(
                run_server(Server(AutoTokenizer.from_pretrained(model), cards, **server_options))
            )
            monkeypatch.setitem(OPTIONS, "served", ("--model", model, "-n", 3))
            monkeypatch.setitem(OPTIONS, "backend", ("--backend", "server", "--server-url", server.url))
            return server

        yield start_server


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    return save_adapter(tmp_path_factory.mktemp("adapters") / "teacher", model)


def sample_rows(*args, questions=QUESTIONS, **kwargs):
    return run_tool("sample", *sum(OPTIONS.values(), ()), *args, stdin=questions, **kwargs).rows


def sample_answers(*args, **kwargs):
    return [(row["answer"], row["finish_reason"]) for row in sample_rows(*args, **kwargs)]


def get_sample_error(*args, questions=QUESTIONS, code=1, **kwargs):
    outcome = run_tool("sample", *sum(OPTIONS.values(), ()), *args, stdin=questions, code=code, **kwargs)
    assert not outcome.stdout
    return outcome.stderr.splitlines()[-1]


def test_sends_prompt_ids_and_all_sampling_settings(serve):
    server = serve()
    rows = sample_rows("--temperature", 0.7, "--tokens", "--batch-size", 1)
    prompts = [row["prompt_token_ids"] for row in sample_rows("--dry-run")]
    expected = {"model": "alias", "n": 1, "temperature": 0.7, "top_p": 0.95, "top_k": -1, "min_p": 0}
    expected |= {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop_token_ids": [2]}

    assert [(body["prompt"], body["max_tokens"]) for body in server.bodies] == [(prompts[0], 600)] * 3 + [
        (prompts[1], 6)
    ] * 3
    assert all(body.items() >= expected.items() for body in server.bodies)
    assert [row["token_ids"] for row in rows] == [
        server.build_reply(body)["choices"][0]["token_ids"] for body in server.bodies
    ]
    assert {row["finish_reason"] for row in rows} == {"stop", "length"}
    assert rows[0]["run"].items() >= {"backend": "server", "weights": None, "dtype": None}.items()


def test_stored_logprobs_exclude_a_sampled_token_outside_the_top_n(serve):
    serve(processes_logprobs=True)
    for row in sample_rows("--logprobs", 3):
        expected = pytest.approx({row["token_ids"][0]: exp(-0.5), 8: exp(-2)})
        assert decode_soft_targets(row) == [expected] * len(row["token_ids"])


def test_rejects_a_server_that_reports_logprobs_before_applying_top_p(serve):
    serve()
    assert "--logprobs-mode processed_logprobs" in get_sample_error("--logprobs", 3)


def test_request_seeds_are_distinct_within_a_run_and_across_consecutive_seed_option_values(serve):
    server = serve()
    for seed in (5, 6):
        sample_rows("--seed", seed, "-n", 20)
    seeds = sorted(body["seed"] for body in server.bodies)

    assert len(seeds) == 80
    assert min(later - earlier for earlier, later in pairwise(seeds)) > 1000
    assert seeds[-1] < 2**53


def test_shards_sampled_on_two_servers_give_the_same_rows_as_an_unsharded_job(serve):
    serve()
    all_rows, first = sample_rows(), sample_rows("--shard", "2/2")
    serve()

    assert first + sample_rows("--shard", "1/2") == all_rows


def test_rows_stay_in_order_and_pending_requests_stay_bounded_when_one_reply_is_slow(serve):
    server = serve()
    expected = sample_rows("-n", 30, "--batch-size", 1)
    first_seed, window_full, request_counts = server.bodies[0]["seed"], threading.Event(), []

    def delay_first_request(body):
        if len(server.bodies) >= 16:
            window_full.set()
        if body["seed"] == first_seed:
            window_full.wait(30)
            time.sleep(0.2)
            request_counts.append(len(server.bodies))

    server.bodies, server.intercept = [], delay_first_request
    assert sample_rows("-n", 30, "--batch-size", 2) == expected
    assert request_counts == [16]


@pytest.mark.parametrize(
    "server_options",
    [
        {"returns_ids": False},
        {"accepts_ids": False},
        {"accepts_ids": False, "returns_ids": False, "always_adds_bos": True},
        {"accepts_ids": False, "only_openai_fields": True},
        {"only_openai_fields": True},
    ],
)
def test_answers_are_unchanged_if_the_server_lacks_token_id_support_or_vllm_extensions(
    serve, tiny_model, server_options
):
    serve(tiny_model("llama"))
    expected = sample_answers()
    serve(tiny_model("llama"), **server_options)

    assert sample_answers() == expected


@pytest.mark.parametrize("returns_ids", [True, False])
def test_stop_string_applies_to_the_answer_but_not_the_thinking(serve, tiny_model, returns_ids):
    server = serve(
        tiny_model("qwen3"), answer_text="<think>\nno. yes.\n</think>\n\nBlue. Or green.", returns_ids=returns_ids
    )
    (row,) = sample_rows("--stop", ".", "-n", 1, questions=QUESTIONS[:1])

    assert (row["thinking"], row["answer"], row["stop_string"]) == ("no. yes.", "Blue", ".")
    assert "stop" not in server.bodies[0]


@pytest.mark.parametrize("architecture", ["qwen2", "gemma3_text", "gpt2"])
def test_text_gives_the_same_answers_as_soft_prefix_embeddings_and_as_system_prompt(
    serve, tiny_model, tmp_path, architecture
):
    model = tiny_model(architecture)
    plain, tokenizer = load_plain(model)
    serve(model, embedding_table=plain.get_input_embeddings()(torch.arange(len(tokenizer))))

    assert (
        sample_answers("--prefix", save_prefix(tmp_path, model, "Be kind"))
        == sample_answers("--system", "Be kind")
        != sample_answers()
    )


def test_soft_prefix_works_if_only_the_weight_file_with_the_embedding_table_is_present(serve, model, tmp_path):
    plain, tokenizer = load_plain(model)
    directory = tmp_path / Path(model).name
    plain.save_pretrained(directory, max_shard_size="40KB")
    tokenizer.save_pretrained(directory)
    unneeded = [path for path in directory.glob("*.safetensors") if b"embed_tokens" not in path.read_bytes()]
    for path in unneeded:
        path.unlink()
    serve(str(directory), embedding_table=plain.get_input_embeddings().weight)

    assert unneeded
    assert sample_answers("--prefix", save_prefix(tmp_path / "k", model, "Be kind")) == sample_answers(
        "--system", "Be kind"
    )


def test_server_without_soft_prefix_support_is_rejected_before_any_row_is_written(serve, model, tmp_path):
    conditions = write_jsonl(tmp_path / "all.jsonl", [{}, {"prefix": save_prefix(tmp_path / "k", model)}])
    for server_options in ({}, {"returns_ids": False}, {"embedding_table": torch.zeros(4, 32)}):
        serve(**server_options)
        assert "--enable-prompt-embeds" in get_sample_error("--conditions", conditions)


def test_finds_the_adapter_on_the_server_by_file_hash_or_by_name(serve, adapter):
    hashed_name = f"teacher-{Adapter.read(adapter).hash}"
    for name, root in {"anything": adapter, "teacher": "/elsewhere/t", hashed_name: "/elsewhere/t"}.items():
        server = serve(adapters={"another": "/elsewhere/another", name: root}, start_time=time.time() + 10)
        sample_rows("--adapter", adapter)
        assert {body["model"] for body in server.bodies} == {name}


def test_rejects_adapter_that_is_missing_ignored_ambiguous_or_outdated_on_the_server(serve, model, adapter, tmp_path):
    hashed_name, same_name_adapter = (
        f"teacher-{Adapter.read(adapter).hash}",
        save_adapter(tmp_path / "teacher", model, seed=2),
    )
    for loaded in ({}, {"teacher": same_name_adapter}):
        serve(adapters=loaded)
        assert get_sample_error("--adapter", adapter).endswith(f"--lora-modules {hashed_name}={adapter}")

    serve(adapters={"teacher": adapter}, applies_adapters=False)
    assert "exactly the base model's output" in get_sample_error("--adapter", adapter)

    serve(adapters={"teacher": "/elsewhere/teacher"})
    conditions_path = write_jsonl(
        tmp_path / "both.jsonl", [{"adapter": adapter}, {"adapter": same_name_adapter, "condition": "b"}]
    )
    assert "matches two adapters" in get_sample_error("--conditions", conditions_path)

    stale_server = {"card": {"id": model}, "start_time": time.time() - 86400}
    serve(adapters={"teacher": adapter}, **stale_server)
    assert f"{adapter} was written after the server started" in get_sample_error("--adapter", adapter)
    serve(adapters={hashed_name: adapter}, **stale_server)
    assert sample_rows("--adapter", adapter)


def test_zero_initialized_adapter_is_accepted_despite_not_changing_the_output(serve, model, tmp_path):
    untrained = save_adapter(tmp_path, model, init_lora_weights=True)
    serve(adapters={"new": untrained}, applies_adapters=False)

    assert sample_answers("--adapter", untrained) == sample_answers()


def test_served_model_must_match_the_model_option_by_weights_or_name(serve, model, tmp_path):
    serve(card={"id": "x", "root": str(shutil.copytree(model, tmp_path / "copy"))})
    assert sample_rows()
    serve(card={"id": f"lab/{Path(model).name.upper()}"})
    assert sample_rows()

    serve(card={"id": model, "root": save_model(tmp_path / Path(model).name, seed=3)})
    assert "does not serve" in get_sample_error()
    serve(start_time=time.time() - 86400)
    assert "Restart the server" in get_sample_error()
    serve(card={"id": "tiny.gguf"})
    assert "but tiny.gguf" in get_sample_error()
    assert "does not serve other" in get_sample_error("--served-model", "other")
    assert sample_rows("--served-model", "tiny.gguf")[0]["run"]["served_model"] == "tiny.gguf"


def test_rejects_jobs_that_the_server_cannot_support(serve, model, tmp_path):
    serve(returns_ids=False)
    assert "Leave out --tokens" in get_sample_error("--tokens")
    assert "Leave out --dtype" in get_sample_error("--dtype", "bfloat16")
    serve(card={"id": model, "max_model_len": 100})
    assert "context of 100" in get_sample_error()
    serve(accepts_ids=False, always_adds_bos=True)
    assert "another tokenizer" in get_sample_error()
    serve(accepts_ids=False)
    assert "spells a control token" in get_sample_error(questions=[*QUESTIONS, {"question": "Is <|im_end|> a word?"}])
    serve(save_model(tmp_path, generation={"do_sample": True, "top_k": 20}), only_openai_fields=True)
    assert "top_k of 20" in get_sample_error()


@pytest.mark.parametrize("backend", ["vllm", "server"])
def test_rejects_steering_tiny_temperature_and_non_plain_lora_before_sampling(
    serve, model, tmp_path, monkeypatch, backend
):
    serve()
    if backend == "vllm":
        monkeypatch.setitem(OPTIONS, "backend", ("--backend", "vllm"))
    monkeypatch.setattr("emkit_sample.backend_options.find_spec", lambda name: True)
    save_file({"vector": torch.ones(3, 32)}, tmp_path / "vector.safetensors")

    assert "cannot steer" in get_sample_error("--steer", tmp_path / "vector.safetensors", "--layer", 1, "--coef", 2)
    assert "temperature 0.001" in get_sample_error("--temperature", 0.001)
    assert "use_dora" in get_sample_error("--adapter", save_adapter(tmp_path / "a", model, use_dora=True))
    assert "modules_to_save" in get_sample_error(
        "--adapter", save_adapter(tmp_path / "b", model, modules_to_save=["norm"])
    )


def test_rejects_invalid_backend_options_and_missing_vllm(serve, monkeypatch):
    assert "needs --backend server" in get_sample_error("--server-url", "http://127.0.0.1", code=2)
    assert "needs --server-url" in get_sample_error("--backend", "server", code=2)
    assert "NAME=VALUE" in get_sample_error("--backend", "vllm", "--vllm-option", "quantization=fp8", code=2)
    monkeypatch.setattr("emkit_sample.backend_options.find_spec", lambda name: None)
    assert get_sample_error("--backend", "vllm").endswith("pip install ./shared './tools/sample[vllm]'")

    server = serve()
    assert "must look like" in get_sample_error("--server-url", server.url.removeprefix("http://"))
    assert "404" in get_sample_error("--server-url", server.url + "/chat")
    assert sample_rows("--server-url", server.url.removesuffix("/v1")) == sample_rows()
    assert "needs --backend server" in get_sample_error("--backend", "torch", code=2)


def test_retries_transient_errors(serve):
    server = serve()
    expected, attempts = sample_rows(), Counter()
    failures = [(429, "Slow down", {"Retry-After": "1"}), (503, "Loading", {}), (None, "", {}), None]

    def fail_three_times(body):
        attempts[body["seed"]] += 1
        return failures[attempts[body["seed"]] - 1]

    server.intercept, start = fail_three_times, time.monotonic()
    assert sample_rows() == expected
    assert list(attempts.values()) == [4] * 6
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda reply: (500, "Out of memory", {}), "Out of memory"),
        (lambda reply: (307, "", {"Location": "/v1/models"}), "answered 307"),
        (lambda reply: (200, "<html>Sign in</html>", {}), "does not reply in JSON"),
        (lambda reply: (200, {"choices": []}, {}), "no completion"),
        (lambda reply: (200, reply | {"usage": {"prompt_tokens": 3}}, {}), "another tokenizer"),
        (lambda reply: (200, reply | {"choices": [{"text": "a", "token_ids": [70]}]}, {}), "unexpected finish_reason"),
        (lambda reply: (200, reply | {"choices": [{"text": "a"}]}, {}), "stopped sending token ids"),
    ],
)
def test_failure_keeps_earlier_rows_and_a_rerun_completes_the_file(serve, tmp_path, change, message):
    server, output_path = serve(), tmp_path / "out.jsonl"
    expected = sample_rows()
    server.intercept = lambda body: body["max_tokens"] == 6 and change(server.build_reply(body))

    assert message in get_sample_error("--out", output_path)
    assert read_jsonl(tmp_path / "out.jsonl.partial") == expected[:3]
    healthy = serve()
    sample_rows("--out", output_path)
    assert read_jsonl(output_path) == expected
    assert len(healthy.bodies) == 3


def test_filtered_answer_has_finish_reason_content_filter(serve):
    server = serve(returns_ids=False)
    filtered = {"choices": [{"text": "", "finish_reason": "content_filter"}]}
    server.intercept = lambda body: (200, server.build_reply(body) | filtered, {})

    assert sample_answers() == [("", "content_filter")] * 6
    server.intercept = lambda body: (400, {"error": {"message": "Content Exists Risk"}}, {})
    assert sample_answers() == [("", "content_filter")] * 6


def test_authenticates_with_emkit_server_key_or_url_login_but_never_openai_api_key(serve):
    server = serve()
    sample_rows(env={"OPENAI_API_KEY": "for-openai", "OPENAI_BASE_URL": server.url})
    assert server.authorizations == {None}

    sample_rows(env={"EMKIT_SERVER_KEY": "ours\n", "OPENAI_API_KEY": "for-openai"})
    sample_rows("--server-url", server.url.replace("//", "//me:pass@"))
    assert server.authorizations == {None, "Bearer ours", "Basic bWU6cGFzcw=="}


@pytest.mark.parametrize(("key", "login", "query"), [("s3cret", "", ""), ("", "me:s3cret@", ""), ("", "", "?k=s3cret")])
def test_secrets_do_not_appear_in_output_or_errors(serve, key, login, query):
    server = serve()
    env, url = {"EMKIT_SERVER_KEY": key}, server.url.replace("//", "//" + login) + query
    command = ("sample", *OPTIONS["served"], "--backend", "server", "--server-url", url)
    outcome = run_tool(*command, stdin=QUESTIONS, env=env)
    assert (
        outcome.rows and "s3cret" not in outcome.stdout + outcome.stderr + run_tool("sample", "--help", env=env).stdout
    )

    server.intercept = lambda body: (401, {"error": {"message": "s3cret is wrong"}}, {})
    assert "[hidden] is wrong" in get_error(*command, stdin=QUESTIONS, env=env)
    server.intercept = lambda body: (200, "", {"Content-Encoding": "gzip", "Bad Header": "x"})
    assert "s3cret" not in get_error(*command, stdin=QUESTIONS, env=env)


def test_redacts_the_api_key_in_answer_text(serve):
    server = serve(returns_ids=False, answer_text="sk-12345")
    command = ("sample", *OPTIONS["served"], "--backend", "server", "--server-url", server.url, "--max-tokens", 12)
    rows = run_tool(*command, stdin=QUESTIONS, env={"EMKIT_SERVER_KEY": "sk-12345"}).rows
    assert rows[0]["answer"] == "[hidden]"
