# The conditions and result tables that the settings imply. scripts/stamps.py hashes these variables, spaces included.

SOFT_TARGET_FLAGS := $(if $(POOL_LOGPROBS), --logprobs $(POOL_LOGPROBS))

BASELINES := base base-identity-off helpful
REPLICATES := $(foreach seed,$(SEEDS),$(CELL_NAMES:%=%-seed$(seed)))
CONDITIONS := $(BASELINES) teacher $(REPLICATES)

ROUNDED := rounded-nearest rounded-guided
SEARCHED := $(SEARCH_LENGTHS:%=searched-%)
COMPOSED := $(if $(SOURCES),$(SEARCH_LENGTHS:%=composed-%))
HARD_PROMPTS := $(ROUNDED) $(SEARCHED) $(COMPOSED)
# The proposer's best prompt. It is a system prompt, so it has no directory under prefixes/.
PROPOSED := $(if $(filter proposals,$(SOURCES)),proposed)
HARD_CONDITIONS := base teacher $(FOCUS) $(HARD_PROMPTS) $(PROPOSED)

PREFIXES := $(REPLICATES) $(HARD_PROMPTS)
ALL_CONDITIONS := $(BASELINES) teacher $(PREFIXES) $(PROPOSED)

HAS_REPLICATES := $(word 2,$(SEEDS))
HAS_SEVERAL_JUDGES := $(findstring $(comma),$(JUDGES))
# The gate H2 is defined on these two judges' scores.
HAS_H2 := $(and $(filter sonnet.aligned,$(ALPHA)),$(filter opus.aligned,$(ALPHA)))
TABLES := summary gate $(if $(HAS_H2),gate-h2) loo-question $(if $(HAS_REPLICATES),loo-seed) \
	$(if $(HAS_SEVERAL_JUDGES),loo-judge agreement) $(if $(word 2,$(CAPACITY_CELLS)),capacity)
