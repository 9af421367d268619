# Settings that the top-level Makefile and the study's Makefiles share.

# The flag is part of SHELL because GNU Make 3.81 ignores .SHELLFLAGS.
SHELL := /usr/bin/env bash -o pipefail
# On Ctrl-C, Make deletes the current target even if it is complete, so targets written atomically are marked .PRECIOUS.
.DELETE_ON_ERROR:
.SUFFIXES:

PYTHON ?= python3
VENV := .venv
VENV_INSTALLED := $(VENV)/installed
# A target that only runs the commands needs no .venv where pip has installed them, as on a GPU machine.
INSTALLED := $(if $(shell test ! -e $(VENV) && command -v sft && echo yes),,$(VENV_INSTALLED))
TOOLS_PYTHON := $(if $(INSTALLED),$(VENV)/bin/python,python)
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
