# The tests of judge against llama.cpp's server.

LLAMA_PREFIX := .venv-llama
MICROMAMBA ?= micromamba

.PHONY: test-llama

test-llama: $(VENV_INSTALLED) $(LLAMA_PREFIX)/bin/llama-server ## Test judge against llama.cpp's server (needs micromamba)
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python gguf
	LLAMA_SERVER=$(LLAMA_PREFIX)/bin/llama-server $(VENV)/bin/pytest tests/judge/test_llama_server.py

$(LLAMA_PREFIX)/bin/llama-server:
	$(MICROMAMBA) create --quiet --yes --prefix ./$(LLAMA_PREFIX) --channel conda-forge 'llama.cpp=*=cpu*'
