# The speed benchmarks. docs/speed.md has their results.

.PHONY: bench bench-draw bench-logprob bench-probe bench-search-gpu bench-sample-cpu bench-training bench-commands \
	bench-judge bench-stats bench-study

DRAW ?= 0
STATS_ROWS ?= 1000000
INSPECT_VENV := .venv-inspect
PANDAS_VENV := .venv-stats

bench: $(INSTALLED) ## Time named jobs at seven models' shapes, beside their baselines (GPU)
	python -m benchmarks.named_jobs

bench-draw: $(INSTALLED) ## Time jobs with random settings from the seed DRAW, beside their baselines (GPU)
	python -m benchmarks.random_jobs $(DRAW)

bench-logprob: $(INSTALLED) ## Time only the named jobs of logprob (GPU)
	python -m benchmarks.named_jobs 'qwen2.5-7b logprob'

bench-probe: $(INSTALLED) ## Time only the named jobs of probe (GPU)
	python -m benchmarks.named_jobs 'qwen2.5-7b probe'

bench-search-gpu: $(INSTALLED) ## Time only the named jobs of prefix search and prefix quantize (GPU)
	python -m benchmarks.named_jobs 'qwen2.5-7b (search|quantize)'

bench-sample-cpu: $(INSTALLED) ## Time sample on a CPU beside generate, and measure its memory on a million answers
	python -m benchmarks.sample_cpu

bench-training: $(INSTALLED) ## Time sft and prefix train as processes, with a pool of a million answers
	python -m benchmarks.train_commands

bench-commands: $(INSTALLED) ## Time every command, start-up included, on 1,040 and 10,400 rows
	OMP_NUM_THREADS=1 PYTHONPATH=tests/support python -m benchmarks.every_command

bench-judge: $(INSPECT_VENV)/installed ## Time judge beside inspect_ai, under a rate limit, by batch, and with local models
	PYTHONPATH=tests/support python -m benchmarks.judge_speed

bench-stats: $(INSTALLED) $(PANDAS_VENV)/installed ## Time stats beside pandas on 1,040 and a million rows (1.6 GB of disk)
	python -m benchmarks.stats_speed --rows $(STATS_ROWS) --pandas-python $(PANDAS_VENV)/bin/python

bench-study: $(INSTALLED) ## Time a slice of the fast study at the 7B shape, in a new runs/study-slice (GPU)
	python -m benchmarks.study_slice runs/study-slice

$(INSPECT_VENV)/installed: | $(VENV_INSTALLED)
	test -x $(INSPECT_VENV)/bin/python || $(PYTHON) -m venv $(INSPECT_VENV)
	$(VENV)/bin/uv pip install --quiet --compile-bytecode --python $(INSPECT_VENV)/bin/python inspect-ai anthropic
	touch $@

$(PANDAS_VENV)/installed:
	$(PYTHON) -m venv $(PANDAS_VENV)
	$(PANDAS_VENV)/bin/python -m pip install --quiet pandas
	touch $@
