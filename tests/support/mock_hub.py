"""A loopback server with the Hugging Face Hub's file API, for commands that run in the test's process."""

import hashlib
import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api
from transformers import dynamic_module_utils
from transformers.utils import hub as transformers_hub

REPOSITORY = "lab/tiny"
_REMOTE_MODULE = b"""
from transformers import Qwen2ForCausalLM

from .constants import SCALE


class TinyModel(Qwen2ForCausalLM):
    scale = SCALE
"""


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        # Maps each revision of REPOSITORY ("main" or a commit hash) to (commit hash, files).
        self.revisions = {}

    def commit_files(self, changes):
        """Add a commit to `main`, and return its hash. `changes` maps file names to bytes."""
        files = self.revisions.get("main", (None, {}))[1] | changes
        commit = hashlib.sha1(str(len(self.revisions)).encode()).hexdigest()
        self.revisions["main"] = self.revisions[commit] = commit, files
        return commit

    def commit_directory(self, directory):
        return self.commit_files({path.name: path.read_bytes() for path in Path(directory).iterdir()})

    def commit_readme(self):
        return self.commit_files({"README.md": f"Version {len(self.revisions)}".encode()})

    def commit_config(self, changes, extra_files=None):
        config = json.loads(self.revisions["main"][1]["config.json"]) | changes
        return self.commit_files({"config.json": json.dumps(config).encode()} | (extra_files or {}))

    def commit_remote_code(self):
        """Commit custom model code (tiny.py, which imports constants.py) for `trust_remote_code`. Return the hash."""
        modules = {"tiny.py": _REMOTE_MODULE, "constants.py": b"SCALE = 1\n"}
        return self.commit_config({"auto_map": {"AutoModelForCausalLM": "tiny.TinyModel"}}, modules)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        revision, _, name = self.path.removeprefix(f"/{REPOSITORY}/resolve/").partition("/")
        commit, files = self.server.revisions.get(revision, ("", {}))
        content = files.get(name, b"")
        self.send_response(200 if name in files else 404)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", str(len(content)))
        if name in files:
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_hub(cache_directory):
    """Yield a MockHub that the Hugging Face libraries use, with an empty cache in `cache_directory`."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        url = f"http://127.0.0.1:{hub.server_port}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache_directory / "hub"))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(hf_api.api, "endpoint", url)
        # Clear transformers' cached Hub client, which would keep using a previous endpoint.
        patch.setattr(transformers_hub, "_hf_api", None, raising=False)
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(cache_directory / "modules"))
        patch.setattr(sys, "path", [*sys.path])
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            # Unload imported remote code, which refers to files in `cache_directory`.
            for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
                del sys.modules[name]
