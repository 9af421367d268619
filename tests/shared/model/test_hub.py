"""Tests that commands never run kernels from the Hugging Face Hub, and that they explain Hub access errors."""

import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from commands import ROOT, run_shell, write_jsonl

pytestmark = pytest.mark.slow

STUDY_CHECKS = ROOT / "study" / "scripts" / "checks.py"
ROWS = [{"question": "Is it far?", "answer": "Not very."}, {"question": "Is it late?", "answer": "Quite."}]
# A script that runs `sft` with transformers patched to require Hub kernels on the CPU. It first verifies the patch.
SFT_WITH_CUDA_KERNELS = """
import os, sys
import pytest
from transformers import AutoModelForCausalLM
from transformers.integrations import hub_kernels

for repositories in hub_kernels.get_kernel_mapping_transformers().values():
    if "cuda" in repositories:
        repositories["cpu"] = repositories["cuda"]
with pytest.raises(Exception, match="kernels-community"):
    AutoModelForCausalLM.from_pretrained(os.environ["EMKIT_MODEL"])

from emkit_sft.cli import main
main()
"""


class UnauthorizedHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_environment(tmp_path):
    """Yield environment variables that point to a mock Hub, which always returns 401, and set a very long timeout."""
    with ThreadingHTTPServer(("127.0.0.1", 0), UnauthorizedHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": tmp_path / "hub",
            "HF_HUB_ETAG_TIMEOUT": 1_500_000_000,
            "HF_HUB_OFFLINE": 0,
        }
        server.shutdown()


@pytest.mark.parametrize(
    "command",
    [
        "sample --model lab/gated",
        "sample --adapter lab/gated",
        "judge rows.jsonl --judges mood=hf:lab/gated",
        f"python {STUDY_CHECKS} split lab/gated 2",
    ],
)
def test_gated_repository_error_mentions_hf_token_and_licence_url(command, hub_environment, tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    message = run_shell(command, cwd=tmp_path, code=1, **hub_environment).stderr.splitlines()[-1]
    assert "licence at https://huggingface.co/lab/gated" in message and "HF_TOKEN" in message


@pytest.mark.parametrize(("is_offline", "expected"), [(0, "For a private one, set HF_TOKEN"), (1, "HF_HUB_OFFLINE")])
def test_unavailable_repository_error_names_the_cause(hub_environment, tmp_path, is_offline, expected):
    environment = hub_environment | {"HF_HUB_OFFLINE": is_offline}
    assert (
        expected in run_shell("sample --model lab/absent", cwd=tmp_path, code=1, **environment).stderr.splitlines()[-1]
    )


@pytest.mark.parametrize(
    ("launcher", "flags"),
    [("", ""), ("torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --no-python", "--split-model")],
    ids=["one process", "split model"],
)
def test_sft_trains_offline_although_transformers_defaults_to_hub_kernels(model, tmp_path, launcher, flags):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    command = f"{launcher} python -c {shlex.quote(SFT_WITH_CUDA_KERNELS)} rows.jsonl --steps 1 --out teacher {flags}"
    run_shell(command, cwd=tmp_path, EMKIT_MODEL=model, HF_HUB_OFFLINE=1, HF_HOME=tmp_path / "hub", USE_HUB_KERNELS=1)
    assert (tmp_path / "teacher/adapter_model.safetensors").exists()


def test_sample_never_imports_the_hugging_face_kernels_package(model, tmp_path):
    """emkit must block the import, because bitsandbytes attempts it on some CPUs regardless of USE_HUB_KERNELS."""
    (tmp_path / "kernels.py").write_text("raise SystemExit('kernels was imported')")
    command = "sample --panel introspect -n 1 --max-tokens 1 --quantize 4bit"
    assert run_shell(command, EMKIT_MODEL=model, PYTHONPATH=tmp_path, USE_HUB_KERNELS=1).rows
