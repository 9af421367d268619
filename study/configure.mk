# Runs configure.py. Its output is Make assignments separated by #, which sub-makes inherit through the environment.

export STUDY_ASSIGNMENTS := $(shell $(CONFIGURE) assignments)
ifndef STUDY_ASSIGNMENTS
$(error Cannot configure the study)
endif
