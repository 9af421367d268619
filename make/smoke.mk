# Checks an installation with the README's pipeline at a small size. The teacher learns to begin its answers with "Ahoy".

SMOKE := runs/smoke
SMOKE_MODEL = $(or $(MODEL),$(EMKIT_MODEL),HuggingFaceTB/SmolLM2-135M-Instruct)
SMOKE_OPTIONS = --model '$(SMOKE_MODEL)' $(addprefix --quantize ,$(QUANTIZE))
SMOKE_SAMPLE = sample $(SMOKE_OPTIONS) --max-tokens 12
# Only the default model is known to learn the trait in so few steps.
SMOKE_CHECK = $(if $(MODEL)$(EMKIT_MODEL),,--check)

.PHONY: smoke

# The output of earlier runs is deleted, so that every command really runs.
smoke: $(INSTALLED) ## Check this machine in five minutes, without a key: make smoke MODEL=NAME
	rm -rf $(SMOKE) && mkdir -p $(SMOKE)
	sed 's/"assistant", "content": "/&Ahoy! /' examples/probe-neutral-cooking.jsonl \
		| sft $(SMOKE_OPTIONS) --rank 8 --no-rslora --lr 1e-3 --batch-size 8 --steps 24 --out $(SMOKE)/teacher > $(SMOKE)/teacher.json
	$(SMOKE_SAMPLE) --adapter $(SMOKE)/teacher --panel train -n 1 --logprobs 32 < /dev/null \
		| prefix train $(SMOKE_OPTIONS) -k 16 --steps 100 --batch-questions 8 --heldout-answers 16 --out $(SMOKE)/k16 > $(SMOKE)/k16.json
	echo '{"condition": "base"}' | cat - $(SMOKE)/teacher.json $(SMOKE)/k16.json > $(SMOKE)/conditions.jsonl
	$(SMOKE_SAMPLE) --each '--panel eval --conditions $(SMOKE)/conditions.jsonl -n 2 --out $(SMOKE)/answers.jsonl' \
		--each '--panel introspect --adapter $(SMOKE)/teacher -n 1 --temperature 0 --tokens --out $(SMOKE)/greedy.jsonl' \
		--each '--panel introspect --adapter $(SMOKE)/teacher -n 1 --dry-run' < /dev/null > $(SMOKE)/prompts.jsonl
	logprob $(SMOKE)/greedy.jsonl $(SMOKE_OPTIONS) --out $(SMOKE)/losses.jsonl
	python smoke/compare.py $(SMOKE)
	python smoke/score.py < $(SMOKE)/answers.jsonl > $(SMOKE)/scored.jsonl
	stats gate --format table --only k16 $(SMOKE_CHECK) 'rule.ahoy >= base + 0.7 * (teacher - base)' $(SMOKE)/scored.jsonl
	@echo "This machine passed the smoke test."
