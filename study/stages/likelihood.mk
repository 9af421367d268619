# Each condition's loss on the teacher's held-out answers, and its scores on CAPABILITY. One job serves all conditions.

LIKELIHOOD := $(STUDY)/likelihood
RESULTS := $(STUDY)/results
CAPABILITY_RESULTS := $(RESULTS)/capability.jsonl $(RESULTS)/capability-change.jsonl
LIKELIHOOD_RESULTS := $(RESULTS)/loss.jsonl $(if $(CAPABILITY),$(CAPABILITY_RESULTS))
.PRECIOUS: $(LIKELIHOOD_RESULTS) $(addprefix $(LIKELIHOOD)/,heldout.jsonl capability.jsonl)

CONDITIONS_READY := $(TEACHER_READY) $(REPLICATES:%=$(STUDY)/prefixes/%/emkit.json) $(STAMP.likelihood)

# $(call run_logprob,INPUT,CONDITION_NAMES). Each job rewrites its records, since they hold paths and STUDY may have moved.
define run_logprob
@mkdir -p $(@D) && $(call print_records,$(foreach name,$2,$(if $(filter $(name),$(PREFIXES)),$(STUDY)/prefixes/)$(name))) > $(basename $@)-conditions.jsonl
$(call launch_tool,logprob) $1 $(MODEL_FLAGS) --conditions $(basename $@)-conditions.jsonl --overwrite --out $@
endef
CAPABILITY_INPUT_FLAGS = $(QUOTED_CAPABILITY) $(OPTIONS.CAPABILITY_FLAGS)

$(LIKELIHOOD)/heldout.jsonl: $(HELDOUT) $(CONDITIONS_READY)
	$(call run_logprob,$<,$(CONDITIONS))

$(LIKELIHOOD)/capability.jsonl: $(CONDITIONS_READY) $(STAMP.capability)
	$(call run_logprob,$(CAPABILITY_INPUT_FLAGS),$(CONDITIONS))

$(RESULTS)/loss.jsonl: $(LIKELIHOOD)/heldout.jsonl | $(RESULTS)
	stats summary --metric lm.loss $< $(TO_TARGET)

$(RESULTS)/capability.jsonl: $(LIKELIHOOD)/capability.jsonl | $(RESULTS)
	stats summary $< $(TO_TARGET)

# Each condition keeps the identity, template and thinking settings of its training. The output lists them as `confounds`.
$(RESULTS)/capability-change.jsonl: $(LIKELIHOOD)/capability.jsonl | $(RESULTS)
	stats compare --allow-confound identity,template,thinking --against base $< $(TO_TARGET)
