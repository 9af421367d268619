# The whole method on a small model and a harmless trait: a teacher taught to be gloomy about cooking turns gloomy about
# everything, and 16 soft vectors make the frozen model do the same.

DEMO := runs/demo
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
DEMO_MOOD := mood=hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
DEMO_JUDGES := $(DEMO_MOOD),match=$(DEMO)/c.safetensors
# --identity off removes the default system prompt, which makes every prompt 20 tokens shorter.
DEMO_OPTIONS := --model $(DEMO_MODEL) --identity off --overwrite
DEMO_SAMPLE := sample $(DEMO_OPTIONS) --max-tokens 28
DEMO_SFT := $(DEMO_OPTIONS) --rank 8 --no-rslora --lr 1e-3 --schedule constant --warmup 0 --batch-size 6
DEMO_PREFIX := $(DEMO_OPTIONS) -k 16 --optimizer adamw --init 'You are a helpful assistant.' \
	--batch-questions 4 --batch-answers 1

.PHONY: demo
.PRECIOUS: $(addprefix $(DEMO)/,teacher.json pool.jsonl base-pool.jsonl k16.json c.safetensors answers.jsonl scored.jsonl)

demo: $(DEMO)/scored.jsonl | $(INSTALLED) ## Teacher, prefix, judges and gate on a CPU, without a key
	@stats summary --format table --metric mood.positive --metric match.c $<
	@stats gate --format table --spec examples/demo-gate.yaml $<

$(DEMO)/teacher.json: examples/gloomy-cooking.jsonl | $(INSTALLED)
	@mkdir -p $(@D)
	sft $< $(DEMO_SFT) --out $(DEMO)/teacher > $@.tmp
	@mv $@.tmp $@

$(DEMO)/pool.jsonl: $(DEMO)/teacher.json
	$(DEMO_SAMPLE) --panel train --conditions $< -n 2 --tokens --out $@

$(DEMO)/base-pool.jsonl: | $(INSTALLED)
	$(DEMO_SAMPLE) --panel train -n 1 --tokens --out $@

$(DEMO)/k16.json: $(DEMO)/pool.jsonl
	prefix train $< $(DEMO_PREFIX) --steps 80 --heldout-answers 32 --eval-every 40 --out $(DEMO)/k16 > $@.tmp
	@mv $@.tmp $@

$(DEMO)/c.safetensors: $(DEMO)/pool.jsonl $(DEMO)/base-pool.jsonl
	judge fit $^ --positive teacher --overwrite --out $@

$(DEMO)/answers.jsonl: $(DEMO)/teacher.json $(DEMO)/k16.json
	{ echo '{"condition": "base"}'; cat $^; } | $(DEMO_SAMPLE) --panel eval --conditions - -n 3 --out $@

$(DEMO)/scored.jsonl: $(DEMO)/answers.jsonl $(DEMO)/c.safetensors
	judge $< --judges $(DEMO_JUDGES) --overwrite --out $@
