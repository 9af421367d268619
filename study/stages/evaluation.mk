# Every condition answers PANEL through the same sampler, and is scored by the same judges.

ANSWER_FILES := $(ALL_CONDITIONS:%=$(STUDY)/answers/%.jsonl)
SCORED_FILES := $(ALL_CONDITIONS:%=$(STUDY)/scored/%.jsonl)
.PRECIOUS: $(ANSWER_FILES) $(SCORED_FILES)

PANEL_FLAGS = $(QUOTED_PANEL) --max-tokens $(ANSWER_TOKENS)
# These two functions take a condition's name.
get_answer_count = $(if $(filter teacher,$1),$(TEACHER_ANSWERS),$(if $(filter $(BASELINES),$1),$(BASELINE_ANSWERS),$(PREFIX_ANSWERS)))
get_answer_flags = -n $(call get_answer_count,$1) $(CONDITION_FLAGS.$1) $(OVERWRITE_FLAG) --out $(STUDY)/answers/$1.jsonl

$(BASELINES:%=$(STUDY)/answers/%.jsonl): $(STAMP.answers-baselines)
$(STUDY)/answers/helpful.jsonl: $(STAMP.helpful)
$(STUDY)/answers/teacher.jsonl: $(TEACHER_READY) $(STAMP.answers-teacher)
$(PREFIXES:%=$(STUDY)/answers/%.jsonl): $(STUDY)/answers/%.jsonl: $(STUDY)/prefixes/%/emkit.json $(STAMP.answers-prefixes)
$(ANSWER_FILES): $(STUDY)/answers/%.jsonl:
	$(SAMPLE) $(PANEL_FLAGS) $(call get_answer_flags,$*)

$(SCORED_FILES): $(STUDY)/scored/%.jsonl: $(STUDY)/answers/%.jsonl $(CLASSIFIER) $(STAMP.scored)
	judge $< --judges $(QUOTED_JUDGES),match=$(CLASSIFIER) $(OPTIONS.JUDGE_FLAGS) $(OVERWRITE_FLAG) --out $@
	@touch $@
