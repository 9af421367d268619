include make/common.mk

.PHONY: help install test test-gpu test-kernels test-slow test-install test-oldest test-newest lint dist

help: ## List the targets
	@grep -hE '^[a-z-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 24

PACKAGES := -e 'shared[model,parquet,quantize]' -e tools/sft -e tools/prefix -e tools/sample -e 'tools/judge[local]' \
	-e 'tools/stats[plot]' -e tools/probe -e tools/logprob

install: $(VENV_INSTALLED) ## Build .venv with every tool

$(VENV_INSTALLED): constraints.txt pyproject.toml shared/pyproject.toml $(wildcard tools/*/pyproject.toml)
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet 'pip>=25.1'
	$(VENV)/bin/python -m pip install --quiet --constraint constraints.txt --group dev $(PACKAGES)
	touch $@

test: $(VENV_INSTALLED) ## Run the tests
	pytest -n 2 -m 'not slow and not install'

KERNEL_TESTS = $(shell find tests -name 'test_kernel*.py')
GPU_TESTS = $(shell find tests -name test_gpu.py) tests/shared/model/test_dequantize.py \
	$(addprefix tests/sample/,engine/test_engine.py engine/test_logprobs.py test_conditions.py) \
	tests/probe/test_shift.py::test_compiled_layers_change_nothing tests/logprob/test_answers.py::test_compiled_layers_change_nothing

test-gpu: $(INSTALLED) ## Test the kernels, CUDA graphs and compiled layers (needs a GPU)
	python -c 'import torch; assert torch.cuda.is_available(), "torch finds no GPU"'
	TEST_GPU=1 python -m pytest -n 8 $(KERNEL_TESTS) $(GPU_TESTS)

test-kernels: $(VENV_INSTALLED) ## Test the Triton kernels on the CPU, in Triton's interpreter (Linux)
	TRITON_INTERPRET=1 pytest -n 2 $(KERNEL_TESTS)

test-slow: $(VENV_INSTALLED) ## Run the docs' commands, and the study and the benchmarks at a tiny size
	pytest -n 2 -m slow

test-install: $(VENV_INSTALLED) dist ## Install each tool alone, from wheels and from git, with uv and with pip
	pytest -n 2 -m install

MODEL_TESTS := -n 2 -m 'not slow' $(addprefix tests/,sft prefix sample probe logprob judge/local) \
	$(addprefix tests/shared/,chat model conditions forward train)

OLDEST_PYTHON ?= 3.12
test-oldest: $(VENV_INSTALLED) ## Run the model-side tests on the oldest supported Python, torch, transformers and peft
	uv venv --quiet --clear --python $(OLDEST_PYTHON) .venv-oldest
	uv pip install --quiet --python .venv-oldest --constraint constraints-oldest.txt --group dev $(PACKAGES)
	.venv-oldest/bin/python -m pytest $(MODEL_TESTS)

NEWEST_PYTHON ?= 3.15
test-newest: $(VENV_INSTALLED) ## Run the model-side tests on the newest Python, and the newest libraries that the ranges allow
	uv venv --quiet --clear --python $(NEWEST_PYTHON) .venv-newest
	uv pip install --quiet --python .venv-newest --upgrade --group dev mistral-common $(PACKAGES)
	.venv-newest/bin/python -m pytest $(MODEL_TESTS)

dist: ## Build a wheel of each package in dist/
	rm -rf dist
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist ./shared ./tools/*

lint: $(VENV_INSTALLED) ## Run ruff on all code and mypy on the source
	ruff check .
	ruff format --check .
	mypy shared/src tools/*/src study smoke

include $(filter-out make/common.mk,$(wildcard make/*.mk))
