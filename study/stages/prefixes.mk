# One soft prefix for each cell and seed, named CELL-seedSEED.

PREFIX_FILES := $(PREFIXES:%=$(STUDY)/prefixes/%/emkit.json)
FOCUS_FILE := $(STUDY)/prefixes/$(FOCUS)/emkit.json
.PRECIOUS: $(PREFIX_FILES)

PREFIX_INPUT_FLAGS = $(POOL) $(MODEL_FLAGS)
# $(call get_train_flags,PREFIX_NAME,STEP_COUNT)
get_train_flags = $(if $(filter adamw,$(OPTIMIZER)),--optimizer adamw )$(CELL_FLAGS.$(word 1,$(subst -seed, ,$1))) \
	--steps $2 $(OPTIONS.TRAIN_FLAGS) --seed $(word 2,$(subst -seed, ,$1))

$(foreach cell,$(CELL_NAMES),$(eval $(SEEDS:%=$(STUDY)/prefixes/$(cell)-seed%/emkit.json): $(STAMP.cell-$(cell))))
$(REPLICATES:%=$(STUDY)/prefixes/%/emkit.json): $(STUDY)/prefixes/%/emkit.json: $(POOL) $(HELDOUT)
	$(call launch_tool,prefix train) $(PREFIX_INPUT_FLAGS) $(OVERWRITE_FLAG) $(call get_train_flags,$*,$(STEPS)) $(TO_DIRECTORY)
