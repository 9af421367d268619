# Command fragments that the stages share. A stage must write its target atomically, and list it as .PRECIOUS.

ON_GPU = $(or $(LAUNCHER),python study/scripts/on_gpu.py $(if $(SPLIT),--count $(SPLIT) )$(QUOTED_GPUS))
# LIST_JOBS clears ON_GPU to print the tools' commands without a launcher, so that clears TORCHRUN too.
TORCHRUN = $(if $(ON_GPU),torchrun --standalone --nproc-per-node $(SPLIT) --no-python )
# $(call launch_tool,COMMAND) runs COMMAND on its GPUs. For `sample`, use SAMPLE.
launch_tool = $(ON_GPU) $(if $(SPLIT),$(TORCHRUN)$1 --split-model,$1)
MODEL_FLAGS = --model $(QUOTED_MODEL)$(if $(QUANTIZE), --quantize $(QUANTIZE))$(if $(TEMPLATE), --template $(QUOTED_TEMPLATE))
SAMPLE = $(ON_GPU) sample $(MODEL_FLAGS)$(if $(SPLIT), --backend vllm --tensor-parallel $(SPLIT)) --temperature 1 --top-p 0.95

# The tools resume their unfinished work. Without --overwrite they do not replace an output, a checkpoint or a partial
# file from other settings, so training, sampling and hosted judges get that flag only with REPLACE=yes.
OVERWRITE_FLAG := $(if $(filter yes,$(REPLACE)),--overwrite)

# Ends a training command, whose target is emkit.json. `touch` is needed because the tool leaves a finished directory
# unchanged. It is a separate recipe line so that the shell execs the tool, which then receives Make's SIGTERM.
TO_DIRECTORY = --out $(@D)$(newline)@touch $@
# Ends a command that prints its result, so that a killed command leaves no incomplete target.
TO_TARGET = > $@.tmp && mv $@.tmp $@
# $(call run_with_report,FILE,COMMAND) runs a command that writes the target and then prints a report, saved as FILE.
# The prerequisite $(call force_if_missing,FILE) reruns a command that was killed between the two.
run_with_report = @rm -f $1$(newline)$2 --overwrite --out $@ > $1.tmp && mv $1.tmp $1
force_if_missing = $(if $(wildcard $1),,FORCE)
.PHONY: FORCE

# $(call print_records,NAMES) prints the condition records of baselines, the teacher, or prefix directories.
print_records = python study/scripts/conditions.py $(if $(filter teacher,$1),--adapter=$(QUOTED_ADAPTER)) \
	$(if $(filter helpful,$1),--system=$(QUOTED_HELPFUL)) $1

# STAMP.stage is an empty file whose name is a hash of that stage's settings and input files (scripts/stamps.py).
$(STUDY)/.stamps/%:
	@mkdir -p $(@D) && rm -f $(basename $@).* && touch $@
