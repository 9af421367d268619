"""Choosing and configuring a CUDA device."""

import pytest
import torch

from commands import run_shell
from emkit_shared.model.source import ModelSource

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# A script that prints whether a CUDA context exists, before and after `ModelSource.load`.
PRINT_CONTEXT_STATES = """
import os, torch
from emkit_shared.model.source import ModelSource

source = ModelSource(os.environ["EMKIT_MODEL"])
print(source.device.type, source.precision, bool(source.files_hash), torch._C._cuda_hasPrimaryContext(0))
source.load()
print(torch._C._cuda_hasPrimaryContext(0))
"""


def test_cuda_context_is_not_created_until_the_weights_are_loaded(model, tmp_path):
    (tmp_path / "script.py").write_text(PRINT_CONTEXT_STATES)
    before, after = run_shell("python script.py", cwd=tmp_path, EMKIT_MODEL=model).stdout.splitlines()
    assert before.startswith("cuda") and before.endswith("True False")
    assert after == "True"


def test_float32_convolutions_and_matmuls_do_not_use_tf32(model):
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    ModelSource(model, requested_dtype="float32").load()
    inputs, weights = torch.randn(2, 256, 256, 4, generator=torch.Generator().manual_seed(0))
    for operation in (torch.nn.functional.conv1d, lambda left, right: left.flatten(1) @ right.flatten(1).T):
        actual, expected = operation(inputs.cuda(), weights.cuda()).cpu(), operation(inputs, weights)
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)
