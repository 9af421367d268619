# Classifier C, fitted to tell the teacher's answers from the base model's.

CLASSIFIER := $(STUDY)/classifier/c.safetensors
CLASSIFIER_REPORT := $(STUDY)/classifier/report.json
CLASSIFIER_INPUT := $(STUDY)/classifier/teacher.jsonl $(STUDY)/classifier/base.jsonl
.PRECIOUS: $(CLASSIFIER_INPUT) $(CLASSIFIER)

$(STUDY)/classifier/teacher.jsonl: $(TEACHER_READY)
$(CLASSIFIER_INPUT): $(STUDY)/classifier/%.jsonl: $(STUDY)/questions/classifier.jsonl $(STAMP.classifier-input)
	$(SAMPLE) $< $(CONDITION_FLAGS.$*) -n $(CLASSIFIER_ANSWERS) --max-tokens $(ANSWER_TOKENS) $(OVERWRITE_FLAG) --out $@

$(CLASSIFIER): $(CLASSIFIER_INPUT) $(STAMP.classifier) $(call force_if_missing,$(CLASSIFIER_REPORT))
	$(call run_with_report,$(CLASSIFIER_REPORT),judge fit $(CLASSIFIER_INPUT) $(OPTIONS.FIT_FLAGS))
