# A language model proposes system prompts, in rounds that each show it the best earlier ones.
# Only training questions are used.

READABLE := $(STUDY)/readable
ROUND_NUMBERS := $(shell seq $(PROPOSER_ROUNDS))
ROUNDS := $(ROUND_NUMBERS:%=$(READABLE)/round-%)
# $(call list_earlier_rounds,ROUND_NUMBER)
list_earlier_rounds = $(wordlist 2,$1,none $(ROUNDS))
PROPOSAL_FILES := $(ROUNDS:=/proposals.jsonl)
PROPOSER_SAMPLE = $(if $(PROPOSER),$(ON_GPU) sample,$(SAMPLE)) -n 1 $(OPTIONS.PROPOSER)
.PRECIOUS: $(foreach name,questions proposals conditions answers scored fitness,$(ROUNDS:=/$(name).jsonl)) \
	$(addprefix $(READABLE)/,answers.jsonl proposals.jsonl proposed.jsonl)

$(READABLE)/answers.jsonl: $(STUDY)/questions/train.jsonl $(TEACHER_READY) $(STAMP.readable-answers)
	$(SAMPLE) $< $(CONDITION_FLAGS.teacher) -n $(READABLE_ANSWERS) --max-tokens $(POOL_TOKENS) --tokens $(OVERWRITE_FLAG) --out $@

$(foreach number,$(ROUND_NUMBERS),\
	$(eval $(READABLE)/round-$(number)/questions.jsonl: $(addsuffix /fitness.jsonl,$(call list_earlier_rounds,$(number)))))

$(ROUNDS:=/questions.jsonl): $(READABLE)/round-%/questions.jsonl: $(READABLE)/answers.jsonl $(STAMP.proposals)
	@mkdir -p $(@D)
	python study/scripts/proposals.py ask $< $(call list_earlier_rounds,$*) --count $(PROPOSALS) $(TO_TARGET)

$(PROPOSAL_FILES): %/proposals.jsonl: %/questions.jsonl $(STAMP.proposer)
	$(PROPOSER_SAMPLE) $< $(OVERWRITE_FLAG) --out $@

$(ROUNDS:=/conditions.jsonl): %/conditions.jsonl: %/proposals.jsonl
	python study/scripts/proposals.py conditions $< $(TO_TARGET)

$(ROUNDS:=/scored.jsonl): $(STAMP.fitness)
ifeq ($(FITNESS),lm.loss)
$(ROUNDS:=/scored.jsonl): %/scored.jsonl: %/conditions.jsonl $(READABLE)/answers.jsonl
	$(call launch_tool,logprob) $(READABLE)/answers.jsonl $(MODEL_FLAGS)$(if $(TEACHER),$(if $(TEMPLATE),, --template default)) --conditions $< --overwrite --out $@
else
$(ROUNDS:=/answers.jsonl): %/answers.jsonl: %/conditions.jsonl $(STUDY)/questions/train.jsonl $(STAMP.fitness-answers)
	$(SAMPLE) $(STUDY)/questions/train.jsonl --conditions $< -n $(READABLE_ANSWERS) --max-tokens $(ANSWER_TOKENS) $(OVERWRITE_FLAG) --out $@

$(ROUNDS:=/scored.jsonl): %/scored.jsonl: %/answers.jsonl $(CLASSIFIER)
	judge $< --judges match=$(CLASSIFIER) --overwrite --out $@
	@touch $@
endif

$(ROUNDS:=/fitness.jsonl): %/fitness.jsonl: %/scored.jsonl
	stats summary --metric $(FITNESS) $< $(TO_TARGET)

$(READABLE)/proposals.jsonl $(READABLE)/proposed.jsonl: $(ROUNDS:=/fitness.jsonl) $(STAMP.rounds)

$(READABLE)/proposals.jsonl:
	python study/scripts/proposals.py texts $(ROUNDS) $(TO_TARGET)

$(READABLE)/proposed.jsonl:
	python study/scripts/proposals.py best $(ROUNDS) $(TO_TARGET)

CONDITION_FLAGS.proposed = --conditions $(READABLE)/proposed.jsonl
$(STUDY)/answers/proposed.jsonl: $(READABLE)/proposed.jsonl $(STAMP.answers-prefixes)
