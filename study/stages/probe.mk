# The trait's persona vector, the layer at which it steers best, and how each condition shifts the hidden states.

PROBE := $(STUDY)/probe
TRAIT_RUBRIC_FLAGS = --judges $(QUOTED_TRAIT_JUDGE) $(OPTIONS.TRAIT_JUDGE_FLAGS) --rubric
TRAIT_SAMPLE_FLAGS = -n $(TRAIT_ANSWERS) --max-tokens $(ANSWER_TOKENS)
TRAIT_ANSWER_FILES := $(PROBE)/pairs.jsonl $(PROBE)/steered.jsonl
TRAIT_SCORED_FILES := $(TRAIT_ANSWER_FILES:.jsonl=-scored.jsonl)
PROBE_RESULTS := $(addprefix $(PROBE)/,layer.json shift.jsonl projections-summary.jsonl)

.PHONY: study-probe
.PRECIOUS: $(PROBE_RESULTS) $(TRAIT_ANSWER_FILES) $(TRAIT_SCORED_FILES) \
	$(addprefix $(PROBE)/,trait.json questions.jsonl vector.safetensors untrained/emkit.json conditions.jsonl)

study-probe: $(PROBE)/layer.json $(PROBE)/projections-summary.jsonl
	@probe table --layer $$(sed -E 's/.*"steer":"[^"]*","layer":([0-9]+).*/\1/' $<) $(PROBE)/shift.jsonl

$(PROBE)/trait.json: $(STAMP.trait)
	@mkdir -p $(@D)
	probe questions $(QUOTED_TRAIT) --show $(TO_TARGET)

$(PROBE)/questions.jsonl: $(PROBE)/trait.json
	probe questions $< $(TO_TARGET)

$(PROBE)/pairs.jsonl: $(PROBE)/questions.jsonl $(STAMP.pairs)
	$(SAMPLE) $< $(TRAIT_SAMPLE_FLAGS) --tokens $(OVERWRITE_FLAG) --out $@

$(TRAIT_SCORED_FILES): %-scored.jsonl: %.jsonl $(STAMP.pairs-scored)
	judge $< $(TRAIT_RUBRIC_FLAGS) $(PROBE)/trait.json $(OVERWRITE_FLAG) --out $@
	@touch $@

$(PROBE)/vector.safetensors: $(PROBE)/pairs-scored.jsonl $(STAMP.vector) $(call force_if_missing,$(PROBE)/vector.json)
	$(call run_with_report,$(PROBE)/vector.json,$(call launch_tool,probe direction) $< $(MODEL_FLAGS) $(OPTIONS.DIRECTION_FLAGS))

$(PROBE)/steered.jsonl: $(PROBE)/vector.safetensors $(STAMP.layer)
	probe sweep --vector $< $(if $(LAYERS),--layers $(QUOTED_LAYERS)) --coef 1.5 > $(PROBE)/sweep.jsonl
	probe questions --plain $(QUOTED_TRAIT_EVAL) > $(PROBE)/steered-questions.jsonl
	$(SAMPLE) $(PROBE)/steered-questions.jsonl --conditions $(PROBE)/sweep.jsonl $(TRAIT_SAMPLE_FLAGS) $(OVERWRITE_FLAG) --out $@

$(PROBE)/layer.json: $(PROBE)/steered-scored.jsonl
	probe pick $< --vector $(PROBE)/vector.safetensors $(TO_TARGET)

# The initial vectors of FOCUS, from a training run of zero steps.
$(PROBE)/untrained/emkit.json: $(FOCUS_FILE) $(STAMP.untrained)
	$(call launch_tool,prefix train) $(PREFIX_INPUT_FLAGS) --overwrite $(call get_train_flags,$(FOCUS),0) $(TO_DIRECTORY)

CONTROL_PREFIX_FILES := $(foreach name,$(PREFIXES),$(if $(findstring '$(STUDY)/prefixes/$(name)',$(CONTROL_PATHS)),$(STUDY)/prefixes/$(name)/emkit.json))
$(PROBE)/conditions.jsonl: $(PROBE)/untrained/emkit.json $(CONTROL_PREFIX_FILES) $(STAMP.controls)
	@{ $(call print_records,teacher $(STUDY)/prefixes/$(FOCUS) $(<D))$(if $(CONTROLS), && cat $(QUOTED_CONTROLS)); } $(TO_TARGET)

SHIFT_FLAGS = --conditions $(PROBE)/conditions.jsonl --vector $(PROBE)/vector.safetensors --scores $(PROBE)/projections.jsonl --overwrite
$(PROBE)/shift.jsonl: $(STUDY)/answers/base.jsonl $(PROBE)/conditions.jsonl $(PROBE)/vector.safetensors
	$(call launch_tool,probe shift) $< $(MODEL_FLAGS) $(SHIFT_FLAGS) $(TO_TARGET)

$(PROBE)/projections-summary.jsonl: $(PROBE)/shift.jsonl
	stats summary $(PROBE)/projections.jsonl $(TO_TARGET)
