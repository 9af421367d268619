# Tables, figures and the report.

MAIN_SCORED := $(CONDITIONS:%=$(STUDY)/scored/%.jsonl)
CURVES := $(REPLICATES:%=$(STUDY)/prefixes/%)
SPEC_FLAGS = --spec $(QUOTED_GATE) $(OPTIONS.GATE_FLAGS)

# `stats` calls a cell CELL if it has several seeds, and CELL-seedSEED otherwise.
CAPACITY_NAMES := $(CAPACITY_CELLS:%=%$(if $(HAS_REPLICATES),,-seed$(strip $(SEEDS))))
CAPACITY_PAIRS := $(patsubst %,--pair % $(word 1,$(CAPACITY_NAMES)),$(wordlist 2,$(words $(CAPACITY_NAMES)),$(CAPACITY_NAMES)))

STATS.summary = summary
STATS.gate = gate $(SPEC_FLAGS)
STATS.gate-h2 = gate --spec h2 $(OPTIONS.GATE_FLAGS)
STATS.loo-question = loo --by question $(SPEC_FLAGS)
STATS.loo-seed = loo --by seed $(SPEC_FLAGS)
STATS.loo-judge = loo --by judge
STATS.agreement = agree
# All cells train on one pool, so its overlap with the panel is the same on both sides. The gate reports it.
STATS.capacity = compare --allow-confound seen_in_training $(CAPACITY_PAIRS) $(ALPHA:%=--metric %) --metric match.c

TABLE_FILES := $(TABLES:%=$(RESULTS)/%.jsonl)
FIGURES := $(foreach figure,alpha-c alpha-k,$(RESULTS)/$(figure).pdf $(RESULTS)/$(figure).png)
MAIN_RESULTS := $(TABLE_FILES) $(FIGURES) $(RESULTS)/report.html
# Tables that an earlier run with other settings may have left.
UNUSED_TABLES := $(filter-out $(TABLE_FILES),$(patsubst STATS.%,$(RESULTS)/%.jsonl,$(filter STATS.%,$(.VARIABLES))))

.PHONY: study
.PRECIOUS: $(MAIN_RESULTS)

study: $(MAIN_RESULTS) $(LIKELIHOOD_RESULTS)
	@stats summary --format table --metric lm.loss $(LIKELIHOOD)/heldout.jsonl
	@$(if $(CAPABILITY),stats summary --format table $(LIKELIHOOD)/capability.jsonl)
	@stats gate $(SPEC_FLAGS) --format table $(MAIN_SCORED)
	@echo "The report is $(RESULTS)/report.html"

$(MAIN_RESULTS): $(MAIN_SCORED) $(STAMP.results) | $(RESULTS)

$(RESULTS):
	@mkdir -p $@

$(TABLE_FILES): $(RESULTS)/%.jsonl:
	stats $(STATS.$*) $(MAIN_SCORED) $(TO_TARGET)

$(FIGURES):
	stats plot $(basename $(@F)) $(if $(findstring alpha-c,$(@F)),$(SPEC_FLAGS)) $(ALPHA:%=--metric %) --out $@ $(MAIN_SCORED)

$(RESULTS)/report.html:
	stats report $(SPEC_FLAGS) $(CURVES:%=--curves %) --out $@ $(MAIN_SCORED)
