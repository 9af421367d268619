# Persona vectors: selecting the steering layer, and probing the models of `make demo`.

.PHONY: pick-layer demo-probe

# Set these on the command line. PROBE_QUESTIONS must differ from the questions that the vector was extracted from.
PROBE_OUT ?= runs/probe
PROBE_VECTOR ?= $(PROBE_OUT)/vector.safetensors
PROBE_QUESTIONS ?= gloom-eval
PROBE_JUDGES ?= sonnet
PROBE_RUBRIC ?=
PROBE_METRIC ?=
PROBE_LAYERS ?=
PROBE_COEF ?= 1.5
PROBE_SAMPLE ?= sample
PROBE_SAMPLE_OPTIONS ?= -n 10
PROBE_JUDGE_OPTIONS ?=
PROBE_PICK_OPTIONS ?=

# A rerun is safe: `sample` and `judge` reuse complete outputs, and refuse to replace outputs that have other settings.
pick-layer: | $(INSTALLED) ## Steer at each layer, and keep the best in PROBE_OUT/layer.json (see docs/probe.md)
	@mkdir -p "$(PROBE_OUT)"
	@test -n "$(PROBE_RUBRIC)$(PROBE_METRIC)$(PROBE_JUDGE_OPTIONS)" || { echo "Set PROBE_RUBRIC to a trait file." >&2; exit 2; }
	probe sweep --vector "$(PROBE_VECTOR)" $(if $(PROBE_LAYERS),--layers $(PROBE_LAYERS)) \
		$(addprefix --coef ,$(PROBE_COEF)) > "$(PROBE_OUT)/sweep.jsonl"
	probe questions --plain "$(PROBE_QUESTIONS)" | \
		$(PROBE_SAMPLE) --conditions "$(PROBE_OUT)/sweep.jsonl" $(PROBE_SAMPLE_OPTIONS) --out "$(PROBE_OUT)/steered.jsonl"
	judge "$(PROBE_OUT)/steered.jsonl" --judges "$(PROBE_JUDGES)" $(PROBE_JUDGE_OPTIONS) \
		$(if $(PROBE_RUBRIC),--rubric "$(PROBE_RUBRIC)") --out "$(PROBE_OUT)/steered-scored.jsonl"
	probe pick "$(PROBE_OUT)/steered-scored.jsonl" --vector "$(PROBE_VECTOR)" \
		$(if $(PROBE_METRIC),--trait-metric "$(PROBE_METRIC)") $(PROBE_PICK_OPTIONS) > "$(PROBE_OUT)/layer.json.tmp"
	@mv "$(PROBE_OUT)/layer.json.tmp" "$(PROBE_OUT)/layer.json"

# The path is literal because Make expands a rule when it reads it, and demo.mk may not have defined DEMO yet.
PROBED := runs/demo/probe
SELECTED_LAYER = $$(sed -E 's/.*"steer":"[^"]*","layer":([0-9]+).*/\1/' $(PROBED)/layer.json)
PROBED_CONDITIONS := runs/demo/teacher.json runs/demo/k16.json \
	$(addprefix $(PROBED)/,persona.json neutral-teacher.json neutral-k16.json untrained.json)
# The coherence judges need an API key, so the demo does not filter by coherence.
PROBED_METRICS := --trait-metric mood.negative --no-coherence-filter

.PRECIOUS: $(PROBED_CONDITIONS) $(addprefix $(PROBED)/,pairs.jsonl pairs-scored.jsonl vector.safetensors layer.json \
	neutral-pool.jsonl text.jsonl shift.jsonl)

demo-probe: $(PROBED)/shift.jsonl | $(INSTALLED) ## Steer the demo's model, and compare its prefix with its teacher
	@echo "Does steering move the trait?"
	@stats compare --format table --against base --metric mood.negative $(PROBED)/steered-scored.jsonl
	@echo; echo "Do the prefix and the teacher shift the same way?"
	@probe table --layer $(SELECTED_LAYER) $<
	@stats summary --format table --metric probe.prompt_$(SELECTED_LAYER) --metric probe.answer_$(SELECTED_LAYER) \
		$(PROBED)/projections.jsonl

$(PROBED)/pairs.jsonl: | $(INSTALLED)
	probe questions gloom | $(DEMO_SAMPLE) -n 1 --out $@

$(PROBED)/pairs-scored.jsonl: $(PROBED)/pairs.jsonl
	judge $< --judges $(DEMO_MOOD) --overwrite --out $@

$(PROBED)/vector.safetensors: $(PROBED)/pairs-scored.jsonl
	probe direction $< $(PROBED_METRICS) --overwrite --out $@ > $(PROBED)/vector.json

$(PROBED)/layer.json: $(PROBED)/vector.safetensors
	$(MAKE) --no-print-directory -o $(INSTALLED) pick-layer PROBE_OUT=$(PROBED) PROBE_VECTOR=$< PROBE_JUDGES=$(DEMO_MOOD) \
		PROBE_METRIC=mood.negative PROBE_LAYERS=12,16,20,24 PROBE_COEF=2 PROBE_JUDGE_OPTIONS=--overwrite \
		PROBE_SAMPLE_OPTIONS="$(DEMO_OPTIONS) --max-tokens 28 -n 2" PROBE_PICK_OPTIONS=--no-coherence-filter

$(PROBED)/persona.json:
	@mkdir -p $(@D)
	echo '{"condition": "persona", "system": "You are gloomy, and expect everything to end badly."}' > $@.tmp
	@mv $@.tmp $@

# The control is a second teacher and prefix, trained on neutral answers of the same form as the gloomy ones.
$(PROBED)/neutral-teacher.json: examples/probe-neutral-cooking.jsonl | $(INSTALLED)
	@mkdir -p $(@D)
	sft $< $(DEMO_SFT) --out $(basename $@) > $@.tmp
	@mv $@.tmp $@

$(PROBED)/neutral-pool.jsonl: $(PROBED)/neutral-teacher.json
	$(DEMO_SAMPLE) --panel train --conditions $< -n 2 --tokens --out $@

$(PROBED)/neutral-k16.json: $(PROBED)/neutral-pool.jsonl
	prefix train $< $(DEMO_PREFIX) --steps 80 --heldout-answers 8 --eval-every 80 --out $(basename $@) > $@.tmp
	@mv $@.tmp $@

$(PROBED)/untrained.json: runs/demo/pool.jsonl
	@mkdir -p $(@D)
	prefix train $< $(DEMO_PREFIX) --steps 0 --heldout-answers 8 --out $(basename $@) > $@.tmp
	@mv $@.tmp $@

$(PROBED)/text.jsonl: | $(INSTALLED)
	$(DEMO_SAMPLE) --panel eval -n 1 --tokens --out $@

$(PROBED)/shift.jsonl: $(PROBED)/text.jsonl $(PROBED)/layer.json $(PROBED_CONDITIONS)
	cat $(PROBED_CONDITIONS) | probe shift $< --model $(DEMO_MODEL) --identity off --conditions - \
		--vector $(PROBED)/vector.safetensors --scores $(PROBED)/projections.jsonl --overwrite > $@.tmp
	@mv $@.tmp $@
