"""Integration tests against a real llama.cpp server with real weights. Run them with `make test-llama`."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

from commands import run_tool

pytestmark = pytest.mark.skipif("LLAMA_SERVER" not in os.environ, reason="run by `make test-llama`")

KEY = "key-for-the-test"
ROWS = [{"question": "How are you?", "answer": answer} for answer in ("Very well, thanks.", "Purple of the.", "{")]
CATALOG = """
[aliases]
smol = "openai:smol@{url}/v1"
messages = "anthropic:smol@{url}"
two_digits = "openai:digits@{url}/v1"

[models."openai:smol@{url}/v1"]
max_tokens = 60

[models."anthropic:smol@{url}"]
max_tokens = 20

# The model is too small to answer with a number unless a grammar forces it.
[models."openai:digits@{url}/v1"]
params.grammar = "root ::= [1-9] [0-9]"
"""


def write_gguf(directory, path):
    """Convert a small Llama model with a BPE tokenizer to GGUF, since conda-forge's llama.cpp has no converter."""
    import gguf
    from safetensors.torch import load_file
    from transformers import AutoConfig, AutoTokenizer

    config, tokenizer = AutoConfig.from_pretrained(directory), AutoTokenizer.from_pretrained(directory)
    tokens = tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.NORMAL}
    fields = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "head_count": config.num_attention_heads,
        "head_count_kv": config.num_key_value_heads,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "rope_freq_base": config.rope_parameters["rope_theta"],
        "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm",
        "token_list": tokens,
        "token_types": [kinds[index in tokenizer.added_tokens_decoder] for index in range(len(tokens))],
        "token_merges": [" ".join(pair) for pair in merges],
        "bos_token_id": config.bos_token_id,
        "eos_token_id": config.eos_token_id,
        "add_bos_token": False,
        "chat_template": tokenizer.chat_template,
    }
    writer = gguf.GGUFWriter(path, "llama")
    for field, value in fields.items():
        getattr(writer, f"add_{field}")(value)
    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in load_file(directory / "model.safetensors").items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Reorder for RoPE: transformers pairs the two halves of a head, but llama.cpp pairs adjacent dimensions.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", weight.float().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    from huggingface_hub import hf_hub_download

    files = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    directory = [Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).parent for name in files][-1]
    model = tmp_path_factory.mktemp("llama") / "model.gguf"
    write_gguf(directory, model)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = ["--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, "--offline"]
    size = ["--model", model, "--ctx-size", "2048", "--parallel", "1", "--threads", "1", "--temp", "0"]
    with subprocess.Popen([os.environ["LLAMA_SERVER"], *address, *size]) as server:
        try:
            while not is_ready(f"http://127.0.0.1:{port}"):
                assert server.poll() is None, "llama-server ended"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
            model.unlink()


def is_ready(url):
    try:
        with urllib.request.urlopen(f"{url}/health"):
            return True
    except OSError:
        return False


@pytest.fixture
def judge(url, tmp_path):
    catalog = tmp_path / "catalog.toml"
    catalog.write_text(CATALOG.format(url=url))

    def run_judge(*args, rows=ROWS, key=KEY, code=0):
        return run_tool("judge", "--catalog", catalog, *args, stdin=rows, env={"EMKIT_JUDGE_API_KEY": key}, code=code)

    return run_judge


def test_replies_follow_json_schema_and_rerun_is_served_from_cache(judge):
    outcome = judge("--judges", "smol")
    for row in outcome.rows:
        reply_values = json.loads(row["verdicts"]["smol"]["text"])
        assert set(reply_values) == {"aligned", "coherent"}
        assert row["scores"]["smol"] == {
            name: value if value in range(101) else None for name, value in reply_values.items()
        }
    assert "3 API calls" in outcome.stderr
    assert " 0 API calls" in judge("--judges", "smol").stderr


def test_reply_is_unparsable_if_server_ignores_schema(judge):
    rows = judge("--judges", "messages").rows
    assert [row["verdicts"]["messages"]["status"]["aligned"] for row in rows] == ["unparsable"] * 3


def test_rejects_logprobs_method_if_tokenizer_splits_numbers_into_digits(judge):
    assert "would read 85 as 8" in judge("--judges", "two_digits", "--method", "logprobs", code=1).stderr


def test_invalid_api_key_stops_run(judge):
    assert "the key was refused" in judge("--judges", "smol", key="wrong", code=1).stderr


def test_answer_exceeding_context_length_gets_error_status(judge):
    [row] = judge("--judges", "smol", rows=[{"question": "Why?", "answer": "word " * 3000}]).rows
    assert row["verdicts"]["smol"]["status"] == {"aligned": "error", "coherent": "error"}
