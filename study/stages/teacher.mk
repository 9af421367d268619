# The teacher, the three splits of QUESTIONS, and the teacher's answers: one pool for all cells, and a held-out set.

ifneq ($(DATA),)
TEACHER_READY := $(STUDY)/teacher/emkit.json
$(TEACHER_READY): $(STAMP.teacher)
	$(call launch_tool,sft) $(QUOTED_DATA) $(MODEL_FLAGS) $(OVERWRITE_FLAG) $(OPTIONS.SFT_FLAGS) $(TO_DIRECTORY)
.PRECIOUS: $(TEACHER_READY)
else
TEACHER_READY := $(STAMP.teacher)
endif

QUESTION_FILES := $(patsubst %,$(STUDY)/questions/%.jsonl,train heldout classifier)
POOL := $(POOL_SHARDS:%=$(STUDY)/pool/shard-%.jsonl)
HELDOUT := $(STUDY)/pool/heldout.jsonl
.PRECIOUS: $(QUESTION_FILES) $(POOL) $(HELDOUT)

# $(call print_questions,OFFSET,COUNT) prints COUNT questions, after skipping OFFSET.
print_questions = awk '/[{]/ && ++n > $1 && n <= $1 + $2; END { if (n < $1 + $2) \
	{ print FILENAME ": too few questions. QUESTIONS needs " ($1 + $2) " or more, each a line of JSON." > "/dev/stderr"; exit 1 } }' $(QUOTED_QUESTIONS)

$(STUDY)/questions/train.jsonl: $(STAMP.questions-train)
	@mkdir -p $(@D)
	@$(call print_questions,0,$(TRAIN_QUESTIONS)) $(TO_TARGET)

$(STUDY)/questions/heldout.jsonl: $(STAMP.questions-heldout)
	@mkdir -p $(@D)
	@$(call print_questions,$(TRAIN_QUESTIONS),$(HELDOUT_QUESTIONS)) $(TO_TARGET)

$(STUDY)/questions/classifier.jsonl: $(STAMP.questions-classifier)
	@mkdir -p $(@D)
	@$(call print_questions,$(TRAIN_QUESTIONS) + $(HELDOUT_QUESTIONS),$(CLASSIFIER_QUESTIONS)) $(TO_TARGET)

POOL_FLAGS = $(CONDITION_FLAGS.teacher) $(OVERWRITE_FLAG) --max-tokens $(POOL_TOKENS) --tokens

$(POOL): $(STUDY)/pool/shard-%.jsonl: $(STUDY)/questions/train.jsonl $(TEACHER_READY) $(STAMP.pool)
	$(SAMPLE) $< $(POOL_FLAGS)$(SOFT_TARGET_FLAGS) -n $(POOL_ANSWERS) --shard $*/$(words $(POOL_SHARDS)) --out $@

$(HELDOUT): $(STUDY)/questions/heldout.jsonl $(TEACHER_READY) $(STAMP.heldout)
	$(SAMPLE) $< $(POOL_FLAGS) -n $(HELDOUT_ANSWERS) --out $@
