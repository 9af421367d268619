# The steps before the first job, and `make plan`. start.mk passes GOAL, the files that GOAL would remake as REMAINING,
# and those that any goal would remake as OUTDATED.

.PHONY: prepare plan print-plan all-results check-overwrite

IS_PLAN := $(filter plan,$(MAKECMDGOALS))

ALL_RESULTS := $(MAIN_RESULTS) $(LIKELIHOOD_RESULTS) $(HARD_RESULTS) $(PROBE_RESULTS)
all-results: $(ALL_RESULTS)

# Every output of training, sampling or a hosted judge.
PROTECTED_OUTPUTS := $(if $(DATA),$(TEACHER_READY)) $(POOL) $(HELDOUT) $(PREFIX_FILES) $(PROPOSAL_FILES) $(CLASSIFIER_INPUT) \
	$(ANSWER_FILES) $(SCORED_FILES) $(TRAIT_ANSWER_FILES) $(TRAIT_SCORED_FILES) \
	$(READABLE)/answers.jsonl $(READABLE)/readouts.jsonl $(ROUNDS:=/answers.jsonl)
# A new teacher or pool also outdates the outputs of the other goals.
OUTDATED_UPSTREAM = $(filter $(TEACHER_READY) $(POOL) $(HELDOUT) $(FOCUS_FILE),$(REMAINING))
OUTDATED_OUTPUTS = $(patsubst %/emkit.json,%,$(wildcard $(filter $(REMAINING) $(if $(OUTDATED_UPSTREAM),$(OUTDATED)),$(PROTECTED_OUTPUTS))))

LIST_OUTDATED_OUTPUTS = echo "Finished work is out of date with its settings or input, and would be replaced:"; \
	printf '  %s\n' $(OUTDATED_OUTPUTS)
define OVERWRITE_ERROR
{ $(LIST_OUTDATED_OUTPUTS); \
$(if $(NEW_SETTING_LINES),printf 'New setting: %s\n' $(NEW_SETTING_LINES);) \
$(if $(LACKS_SETTINGS),echo "This directory has no remembered.mk. Pass the settings that it was created with.";) \
echo "Add REPLACE=yes to replace it, or name another STUDY to keep both."; \
echo "If no result changes, as with another --max-cost, REPLACE=never has the tools verify each output and keep it."; }
endef

# A tool rejects a checkpoint from other settings by suggesting --overwrite, so this notice points to REPLACE=yes.
UNFINISHED_OUTPUTS = $(wildcard $(patsubst %/emkit.json.partial,%/.unfinished/checkpoint.safetensors,\
	$(addsuffix .partial,$(filter $(REMAINING),$(PROTECTED_OUTPUTS)))))
UNFINISHED_NOTICE = Unfinished jobs continue. If one stops and asks for --overwrite, restore the setting that it names, \
	or add REPLACE=yes to restart it.

# The plan and its cost are printed before the checks, which need the model.
check-overwrite: $(if $(IS_PLAN),print-plan)
	@$(if $(REPLACE),,$(if $(OUTDATED_OUTPUTS),$(OVERWRITE_ERROR) >&2; exit 1))

# Outdated results are deleted, so that none is mistaken for a result of the new settings. They are cheap to recompute.
STALE_RESULTS = $(filter $(OUTDATED),$(ALL_RESULTS)) $(UNUSED_TABLES) $(if $(CAPABILITY),,$(CAPABILITY_RESULTS)) \
	$(if $(filter $(PROBE)/shift.jsonl,$(OUTDATED)),$(PROBE)/projections.jsonl)

prepare: check-overwrite checks
	@$(if $(OVERWRITE_FLAG),,$(if $(UNFINISHED_OUTPUTS),echo "$(UNFINISHED_NOTICE)" >&2))
	@rm -f $(wildcard $(STALE_RESULTS))
	@$(COPY_STAMPS) mkdir -p $(STUDY)
	@printf '%s\n' '$(hash) The settings of this study. Every later run starts from them.' $(SETTING_LINES) \
		> $(STUDY)/remembered.mk.tmp && mv $(STUDY)/remembered.mk.tmp $(STUDY)/remembered.mk
	@$(if $(GROUP_NUMBERS),exec $(MAKE) --no-print-directory -f study/study.mk grouped)

# Appended to a Make command, prints the tool commands that GOAL would run. Each command must be one line of its recipe.
LIST_JOBS = --no-print-directory -n -f study/study.mk ON_GPU= $(GOAL) | sed -E 's/^(exec env)? +//' \
	| awk '/^(sft|sample|prefix|judge|stats|probe|logprob) / && !/--format table|^probe table/'
UNJUDGED = $(basename $(notdir $(filter $(REMAINING),$(SCORED_FILES))))

plan: check-overwrite checks

print-plan:
	@$(MAKE) $(LIST_JOBS) | python study/scripts/plan.py stages $(STUDY) $(if $(filter yes,$(COMMANDS)),--commands)
	@$(if $(UNJUDGED),python study/scripts/plan.py questions $(PANEL_FLAGS) | judge --judges $(QUOTED_JUDGES) $(OPTIONS.JUDGE_FLAGS) \
		--dry-run --assume-answers $$((0 $(foreach name,$(UNJUDGED),+ $(call get_answer_count,$(name))))) \
		| python study/scripts/plan.py cost $(words $(UNJUDGED)))
	@$(if $(and $(filter yes,$(REPLACE)),$(OUTDATED_OUTPUTS)),echo; $(LIST_OUTDATED_OUTPUTS))
