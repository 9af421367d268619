# With PROTOCOL=fast, starting a job takes about as long as running it. So `prepare` divides the REMAINING conditions into
# one group per GPU, and runs one process to train each group's prefixes and another to sample its answers.

UNTRAINED := $(patsubst $(STUDY)/prefixes/%/emkit.json,%,$(filter $(PREFIX_FILES),$(REMAINING)))
UNSAMPLED := $(patsubst $(STUDY)/answers/%.jsonl,%,$(filter $(ANSWER_FILES),$(REMAINING)))

# A launcher's queue balances single jobs better, and torchrun does not support --each.
GROUPED := $(if $(filter fast,$(PROTOCOL)),$(if $(LAUNCHER)$(SPLIT),,$(filter $(UNTRAINED) $(UNSAMPLED),$(REPLICATES) teacher $(BASELINES))))
GROUP_NUMBERS := $(if $(GROUPED),$(shell seq $(words $(or $(subst $(comma), ,$(GPUS)),default))))
# The conditions of the target group-N, assigned round-robin.
GROUP_CONDITIONS = $(shell printf '%s\n' $(GROUPED) | awk '(NR - 1) % $(words $(GROUP_NUMBERS)) + 1 == $*')

# $(call run_group,COMMAND,FUNCTION,NAMES) runs COMMAND with one --each for each name, whose flags FUNCTION returns.
run_group = $(if $3,$1 $(foreach name,$3,--each $(call quote,$(call $2,$(name)))))
get_group_train_flags = $(OVERWRITE_FLAG) $(call get_train_flags,$1,$(STEPS)) --out $(STUDY)/prefixes/$1

.PHONY: grouped $(GROUP_NUMBERS:%=group-%)
grouped: $(GROUP_NUMBERS:%=group-%) $(filter $(CLASSIFIER),$(REMAINING))

# The stamps are prerequisites so that the groups' outputs are newer.
$(GROUP_NUMBERS:%=group-%): group-%: $(filter $(REMAINING),$(TEACHER_READY) $(POOL) $(HELDOUT) \
		$(foreach name,$(filter STAMP.cell-% STAMP.answers-% STAMP.helpful,$(.VARIABLES)),$($(name))))
	$(call run_group,$(ON_GPU) prefix train $(PREFIX_INPUT_FLAGS),get_group_train_flags,$(filter $(UNTRAINED),$(GROUP_CONDITIONS)))
	$(call run_group,$(SAMPLE) $(PANEL_FLAGS),get_answer_flags,$(filter $(UNSAMPLED),$(GROUP_CONDITIONS)))
