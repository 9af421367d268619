# The entry point of `make study` and `make plan`: locks STUDY, configures it once, lists the remaining targets of GOAL,
# and runs study.mk.

include study/common.mk
# run-with-lock leaves this to its sub-make, so that remembered.mk is read only while the lock is held.
ifneq ($(MAKECMDGOALS),run-with-lock)
include study/configure.mk
endif

.PHONY: run-with-lock run prepare plan

STUDY_MAKEFILE := --no-print-directory -f study/study.mk
# Appended to a Make command, prints the targets that it would remake.
LIST_TARGETS := -n --debug=b | sed -n "s/^ *Must remake target .\(.*\)'\.$$/\1/p" | tr '\n' ' '

run-with-lock:
	@python study/scripts/lock.py $(or $(shell $(CONFIGURE) directory),$(error Cannot configure the study)) \
		$(MAKE) --no-print-directory -f study/start.mk run

prepare plan:
	@remaining=$$(LC_ALL=C $(MAKE) $(STUDY_MAKEFILE) $(GOAL) $(LIST_TARGETS)) && \
		outdated=$$(LC_ALL=C $(MAKE) $(STUDY_MAKEFILE) all-results $(LIST_TARGETS)) && \
		exec $(MAKE) $(STUDY_MAKEFILE) $@ REMAINING="$$remaining" OUTDATED="$$outdated"

run: prepare
	@$(MAKE) $(STUDY_MAKEFILE) $(GOAL)
