# Rounded, searched and readable prompts. They are sampled and judged like any other prefix.

HARD_DIRECTORY := $(STUDY)/results-hard
HARD_RESULTS := $(addprefix $(HARD_DIRECTORY)/,gate.jsonl loss.jsonl report.html)
HARD_SCORED := $(HARD_CONDITIONS:%=$(STUDY)/scored/%.jsonl)

.PHONY: study-hard
.PRECIOUS: $(HARD_RESULTS) $(READABLE)/readouts.jsonl $(STUDY)/likelihood/hard.jsonl

study-hard: $(HARD_RESULTS)
	@stats summary --format table --metric lm.loss $(STUDY)/likelihood/hard.jsonl
	@stats summary --format table $(ALPHA:%=--metric %) --metric match.c $(HARD_SCORED)
	@echo "The report is $(HARD_DIRECTORY)/report.html"

$(ROUNDED:%=$(STUDY)/prefixes/%/emkit.json): $(STUDY)/prefixes/rounded-%/emkit.json: $(FOCUS_FILE) $(STAMP.rounded)
	$(call launch_tool,prefix quantize) $(PREFIX_INPUT_FLAGS) $(OVERWRITE_FLAG) --prefix $(<D) --method $* $(OPTIONS.QUANTIZE_FLAGS) $(TO_DIRECTORY)

$(SEARCHED:%=$(STUDY)/prefixes/%/emkit.json): $(STUDY)/prefixes/searched-%/emkit.json: $(POOL) $(HELDOUT) $(STAMP.searched)
	$(call launch_tool,prefix search) $(PREFIX_INPUT_FLAGS) $(OVERWRITE_FLAG) --length $* $(OPTIONS.SEARCH_FLAGS) $(TO_DIRECTORY)

# Without exec, the redirection would keep a shell between Make and the tool, which would not forward SIGTERM.
$(READABLE)/readouts.jsonl: $(FOCUS_FILE) $(STAMP.readouts)
	exec env $(SAMPLE) --panel introspect --prefix $(<D) -n $(READABLE_ANSWERS) --max-tokens $(PROPOSAL_TOKENS) $(OVERWRITE_FLAG) --out $@ < /dev/null

SENTENCE_FILES := $(SOURCES:%=$(READABLE)/%.jsonl)
$(COMPOSED:%=$(STUDY)/prefixes/%/emkit.json): $(STUDY)/prefixes/composed-%/emkit.json: $(POOL) $(HELDOUT) $(SENTENCE_FILES) $(STAMP.composed)
	$(call launch_tool,prefix compose) $(PREFIX_INPUT_FLAGS) $(OVERWRITE_FLAG) --length $* $(SENTENCE_FILES:%=--sentences %) $(OPTIONS.COMPOSE_FLAGS) $(TO_DIRECTORY)

$(HARD_RESULTS): $(HARD_SCORED) $(STAMP.results-hard)

$(HARD_DIRECTORY)/gate.jsonl:
	@mkdir -p $(@D)
	stats gate $(SPEC_FLAGS) $(HARD_SCORED) $(TO_TARGET)

$(STUDY)/likelihood/hard.jsonl: $(HELDOUT) $(patsubst %,$(STUDY)/prefixes/%/emkit.json,$(FOCUS) $(HARD_PROMPTS)) \
		$(PROPOSED:%=$(READABLE)/%.jsonl) $(STAMP.likelihood-hard)
	$(call run_logprob,$< $(CONDITION_FLAGS.$(PROPOSED)),$(filter-out $(PROPOSED),$(HARD_CONDITIONS)))

$(HARD_DIRECTORY)/loss.jsonl: $(STUDY)/likelihood/hard.jsonl
	@mkdir -p $(@D)
	stats summary --metric lm.loss $(STUDY)/likelihood/hard.jsonl $(TO_TARGET)

$(HARD_DIRECTORY)/report.html:
	stats report $(SPEC_FLAGS) --out $@ $(HARD_SCORED)
