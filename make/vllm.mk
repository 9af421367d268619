# Tests against real vLLM on a CPU, in a separate environment. Their CPU kernels match VLLM_VERSION only.

VLLM_VERSION := 0.36.0
VLLM_VENV := .venv-vllm
VLLM_INSTALL := uv pip install --quiet --python $(VLLM_VENV)/bin/python --constraint <(grep -v ^torch== constraints.txt)
# The dependencies that vLLM needs only for a GPU, audio or video.
VLLM_UNNEEDED := torch[a-z]|triton|PyNv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming

.PHONY: test-vllm

test-vllm: $(VLLM_VENV)/installed ## Test the vllm and server backends against real vLLM, on the CPU
	TEST_VLLM=1 $(VLLM_VENV)/bin/python -m pytest tests/vllm_cpu

$(VLLM_VENV)/installed: constraints.txt make/vllm.mk shared/pyproject.toml tools/sample/pyproject.toml | $(VENV_INSTALLED)
	uv venv --quiet --clear $(VLLM_VENV)
	$(VLLM_INSTALL) --no-deps vllm==$(VLLM_VERSION)
	sed -n 's/^Requires-Dist: //p' $(VLLM_VENV)/lib/python*/site-packages/vllm-$(VLLM_VERSION).dist-info/METADATA \
		| grep -Ev '^($(VLLM_UNNEEDED))|extra ==' \
		| $(VLLM_INSTALL) --requirements - -e 'shared[model]' -e tools/sample hypothesis pytest
	touch $@
