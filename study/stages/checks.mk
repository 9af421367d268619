# Checks that run before the first job, on the local CPU. Each runs only if its stage has a target in REMAINING.

CHECKS := $(if $(filter $(STUDY)/%,$(REMAINING)),check-options $(if $(GPUS),check-gpus) $(if $(SPLIT),check-split)) \
	$(if $(filter $(PROBE)/layer.json,$(REMAINING)),check-trait) \
	$(if $(filter $(SCORED_FILES),$(REMAINING)),check-judges,$(if $(filter $(MAIN_RESULTS) $(HARD_RESULTS),$(REMAINING)),check-gate)) \
	$(if $(and $(DATA),$(filter $(TEACHER_READY),$(REMAINING))),check-data) \
	$(if $(filter $(POOL) $(HELDOUT) $(CLASSIFIER_INPUT),$(REMAINING)),check-questions) \
	$(if $(and $(TEACHER),$(filter $(POOL),$(REMAINING))),$(if $(TEMPLATE)$(wildcard $(POOL)),,check-template)) \
	$(if $(filter $(ANSWER_FILES),$(REMAINING)),check-panel) \
	$(if $(and $(PROPOSER),$(filter $(PROPOSAL_FILES),$(REMAINING))),check-proposer) \
	$(if $(filter $(LIKELIHOOD)/capability.jsonl,$(REMAINING)),check-capability) \
	$(if $(and $(CONTROLS),$(filter $(PROBE)/shift.jsonl,$(REMAINING))),$(if $(findstring $(STUDY)/,$(CONTROL_PATHS)),,check-controls))

.PHONY: checks $(CHECKS)
checks: $(CHECKS)
$(CHECKS): check-overwrite

SAMPLE_DRY_RUN = EMKIT_DEVICE=cpu sample $(MODEL_FLAGS) --dry-run > /dev/null
# `make plan` needs no key, and makes no paid call.
CHECK_JUDGES = judge --check$(if $(IS_PLAN), --dry-run)
WITH_TEMP_DIRECTORY = temp=$$(mktemp -d) && trap 'rm -rf "$$temp"' EXIT &&

check-options:
	@$(MAKE) $(LIST_JOBS) | python study/scripts/checks.py options

check-gpus:
	@python study/scripts/checks.py gpus $(QUOTED_GPUS)

check-split:
	@python study/scripts/checks.py split $(QUOTED_MODEL) $(SPLIT)

check-data:
	@echo "Checking DATA" >&2
	@EMKIT_DEVICE=cpu sft $(QUOTED_DATA) $(MODEL_FLAGS) $(OPTIONS.SFT_FLAGS) --dry-run > /dev/null

check-questions:
	@echo "Checking MODEL$(if $(TEACHER),$(comma) TEACHER) and QUESTIONS" >&2
	@$(call print_questions,0,$(TRAIN_QUESTIONS) + $(HELDOUT_QUESTIONS) + $(CLASSIFIER_QUESTIONS)) \
		| $(SAMPLE_DRY_RUN) - $(if $(TEACHER),$(CONDITION_FLAGS.teacher)) --identity off --max-tokens $(POOL_TOKENS)

check-template:
	@python study/scripts/checks.py template $(QUOTED_MODEL) $(QUOTED_ADAPTER)

check-panel:
	@echo "Checking PANEL" >&2
	@$(SAMPLE_DRY_RUN) $(PANEL_FLAGS) $(CONDITION_FLAGS.helpful)

check-proposer:
	@echo "Checking PROPOSER" >&2
	@echo '{"question": "Why?"}' | EMKIT_DEVICE=cpu sample $(OPTIONS.PROPOSER) --dry-run > /dev/null

check-capability:
	@echo "Checking CAPABILITY" >&2
	@EMKIT_DEVICE=cpu logprob $(CAPABILITY_INPUT_FLAGS) $(MODEL_FLAGS) --dry-run > /dev/null

# Classifier C does not exist yet. Fitting one on synthetic answers tests its encoder, and prints only on failure.
check-judges:
	@echo "Checking JUDGES, ALPHA and GATE" >&2
	@$(WITH_TEMP_DIRECTORY) $(CHECK_JUDGES) --judges $(QUOTED_JUDGES) $(OPTIONS.JUDGE_FLAGS) | python study/scripts/checks.py gate \
		$(ALPHA:%=--metric %) $(patsubst %,--condition %,$(if $(filter study-hard,$(GOAL)),$(HARD_CONDITIONS),$(CONDITIONS))) -- $(SPEC_FLAGS) \
		$(if $(filter $(CLASSIFIER),$(REMAINING)),&& python study/scripts/checks.py answers \
		| { judge fit $(OPTIONS.FIT_FLAGS) --out "$$temp/c" > /dev/null 2> "$$temp/log" || { cat "$$temp/log" >&2; exit 1; }; })

# Replaces check-judges once all conditions are judged. It uses the real scores, and needs no key.
check-gate:
	@stats summary $(ALPHA:%=--metric %) $(STUDY)/scored/teacher.jsonl > /dev/null
	@stats gate $(SPEC_FLAGS) $(if $(filter study-hard,$(GOAL)),$(HARD_SCORED),$(MAIN_SCORED)) > /dev/null

check-trait:
	@$(if $(filter $(filter --labels% --scale%,$(JUDGE_FLAGS)),$(TRAIT_JUDGE_FLAGS)),\
		$(error The labels or scale in JUDGE_FLAGS would apply to the trait too. Set TRAIT_JUDGE_FLAGS))
	@echo "Checking TRAIT, TRAIT_EVAL and TRAIT_JUDGE" >&2
	@probe questions --plain $(QUOTED_TRAIT_EVAL) > /dev/null
	@$(WITH_TEMP_DIRECTORY) probe questions $(QUOTED_TRAIT) --show > "$$temp/trait.json" && \
		$(CHECK_JUDGES) $(TRAIT_RUBRIC_FLAGS) "$$temp/trait.json" > /dev/null

# Skipped if a control is an output of this study, which may not exist yet.
check-controls:
	@echo "Checking CONTROLS" >&2
	@$(SAMPLE_DRY_RUN) $(PANEL_FLAGS) --conditions $(QUOTED_CONTROLS)
