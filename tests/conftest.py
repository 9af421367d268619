import os
import signal
from functools import cache
from pathlib import Path

import pytest
from hypothesis import settings

from emkit_shared.pipe.hub import configure_hub

# The models are tiny and the tests run in parallel, so more threads would only add contention.
os.environ["OMP_NUM_THREADS"] = "1"
# Hide the GPU, since most tests assume float32 and deterministic results. `make test-gpu` sets TEST_GPU to use it.
if not os.environ.get("TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# Set the Hugging Face Hub's environment variables now, because test modules import transformers, which reads them.
configure_hub()

# Restore the SIGINT handler. If pytest runs as a background job, its subprocesses would otherwise ignore SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Remove the variables inherited from `make test`. They would make a test's `make` subprocess act as a sub-make.
for name in ("MAKEFLAGS", "MAKELEVEL", "MFLAGS"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def no_user_settings():
    """Remove the developer's emkit settings and API keys from the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("EMKIT_", "ANTHROPIC_", "OPENAI_")) and name != "EMKIT_OUTSIDE_DATA":
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EMKIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def outside():
    """The directory of published reference data, from EMKIT_OUTSIDE_DATA. Skips the test if that is unset."""
    directory = os.environ.get("EMKIT_OUTSIDE_DATA")
    if not directory:
        pytest.skip("EMKIT_OUTSIDE_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Return a function that takes an architecture name and returns the directory of a tiny random model.

    All tests share these directories, so do not modify them.
    """
    from tiny_models import save_model

    return cache(lambda architecture="qwen2": save_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def model(tiny_model):
    return tiny_model()
