# Definitions that start.mk, study.mk and SETTINGS files can use.

include make/common.mk

comma := ,
hash := \#
define newline


endef

# $(call quote,TEXT) is TEXT as one shell word.
quote = '$(subst ','\'',$1)'

# configure.py runs Make to evaluate the settings. It gets the command line's variables, but not flags such as -n.
# Use CONFIGURE in $(shell), never as a recipe: `make -n` would print those variables before they are checked for keys.
CONFIGURE = MAKE=$(call quote,$(MAKE)) MAKEFLAGS=$(call quote,-- $(MAKEOVERRIDES)) $(TOOLS_PYTHON) study/scripts/configure.py
