# The rules of the study (docs/study.md). start.mk runs this file. Run it directly to skip the lock and the checks.

include study/common.mk
ifndef STUDY_ASSIGNMENTS
include study/configure.mk
endif

# Included for the exports and rules that SETTINGS files may hold.
include study/settings.mk $(SETTINGS)
# Sets each setting to its final value, and defines the derived variables that scripts/configure.py lists.
$(eval $(subst $(hash),$(newline),$(value STUDY_ASSIGNMENTS)))
# Keep the assignments out of the jobs' environment. Only the sub-makes of `prepare` and `plan` need them.
ifeq ($(filter prepare plan,$(MAKECMDGOALS)),)
unexport STUDY_ASSIGNMENTS
endif

include study/design.mk study/commands.mk
# Each file uses the variables of those before it.
include $(patsubst %,study/stages/%.mk,teacher classifier prefixes evaluation likelihood results proposer hard_prompts \
	probe grouped prepare checks)
