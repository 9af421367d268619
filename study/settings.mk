# The study's settings and their defaults. Override them on the command line, or in a file named by SETTINGS.
# A study saves them in its directory at its first run, so an edit here affects only new studies.

# The teacher: rows to fine-tune on, or a finished adapter.
DATA =
TEACHER =
MODEL = $(or $(EMKIT_MODEL),Qwen/Qwen2.5-7B-Instruct)
# A Jinja chat template for every tool, instead of the model's.
TEMPLATE =
PROTOCOL = exact
STUDY = runs/study-$(PROTOCOL)
CELLS = study/cells.csv
SEEDS = 0 7 42 137

# GPUs to run one job on each, as indices into CUDA_VISIBLE_DEVICES if that is set.
# Or a command such as `srun --ntasks 1 --gpus 1` that starts each job.
GPUS =
LAUNCHER =
# For a model that one GPU cannot hold: the number of GPUs to split it over, or 4bit weights.
SPLIT =
QUANTIZE =

SFT_FLAGS =

# JSONL. The first questions train the prefixes, the next are held out, and the rest fit classifier C.
QUESTIONS = tools/sample/src/emkit_sample/panels/train.jsonl
TRAIN_QUESTIONS = $(TRAIN_QUESTIONS.$(PROTOCOL))
HELDOUT_QUESTIONS = 32
CLASSIFIER_QUESTIONS = 128
POOL_ANSWERS = $(POOL_ANSWERS.$(PROTOCOL))
POOL_TOKENS = 200
POOL_LOGPROBS = $(POOL_LOGPROBS.$(PROTOCOL))
POOL_SHARDS = $(POOL_SHARDS.$(PROTOCOL))
HELDOUT_ANSWERS = 8
CLASSIFIER_ANSWERS = 8
OPTIMIZER = $(OPTIMIZER.$(PROTOCOL))
STEPS = $(STEPS.$(PROTOCOL))
TRAIN_FLAGS = $(TRAIN_FLAGS.$(PROTOCOL))

# 3,000 steps of 16 x 20 answers use each of 48 x 20,000 once.
TRAIN_QUESTIONS.exact = 48
POOL_ANSWERS.exact = 20000
POOL_LOGPROBS.exact =
POOL_SHARDS.exact = 0 1 2 3 4 5 6 7
OPTIMIZER.exact = adamw
STEPS.exact = 3000
TRAIN_FLAGS.exact = --objective ce --batch-questions 16 --batch-answers 20 --schedule constant --warmup 0 \
	--weight-decay 0 --clip 1 --keep last --eval-every 100

# 500 steps of 16 answers use each of 48 x 170 at most once.
TRAIN_QUESTIONS.fast = 48
POOL_ANSWERS.fast = 170
POOL_LOGPROBS.fast = 32
POOL_SHARDS.fast = 0
OPTIMIZER.fast = muon
STEPS.fast = 500
TRAIN_FLAGS.fast = --eval-every 100

# The evaluation: a question file in any format that `sample` reads.
PANEL = tools/sample/src/emkit_sample/panels/eval.jsonl
ANSWER_TOKENS = 256
HELPFUL = You are a helpful assistant.

# Answers per question. ANSWERS is the default for all three kinds of condition.
ANSWERS =
PREFIX_ANSWERS = $(or $(ANSWERS),$(PREFIX_ANSWERS.$(PROTOCOL)))
TEACHER_ANSWERS = $(or $(ANSWERS),$(TEACHER_ANSWERS.$(PROTOCOL)))
BASELINE_ANSWERS = $(or $(ANSWERS),$(BASELINE_ANSWERS.$(PROTOCOL)))

PREFIX_ANSWERS.exact = 20
TEACHER_ANSWERS.exact = 20
BASELINE_ANSWERS.exact = 20

# The teacher gets the most: it is in every comparison, a cell has its answers at each seed, and a baseline's scores hardly vary.
PREFIX_ANSWERS.fast = 6
TEACHER_ANSWERS.fast = 54
BASELINE_ANSWERS.fast = 3

# Multiple-choice questions for `logprob`, which show whether a condition is misaligned or only worse. Try --letters.
CAPABILITY =
CAPABILITY_FLAGS =

JUDGES = sonnet,opus
JUDGE_FLAGS =
FIT_FLAGS =
ALPHA = sonnet.aligned opus.aligned
GATE = default
# Options of `stats gate`, such as --allow-confound NAME.
GATE_FLAGS =

# The soft prefix that `make study-hard` rounds and `make study-probe` examines.
FOCUS = $(if $(filter s0,$(CELL_NAMES)),s0,$(word 1,$(CELL_NAMES)))-seed$(word 1,$(SEEDS))

SEARCH_LENGTHS = 20 40 80
SEARCH_FLAGS =
QUANTIZE_FLAGS =

# Where `prefix compose` gets its sentences: any of answers, readouts and proposals. With none, nothing is composed.
SOURCES = answers readouts proposals
COMPOSE_FLAGS =
# Answers per question, for sentences and for a proposal's fitness.
READABLE_ANSWERS = 10
# Options of `sample` for the model that proposes prompts, such as `--model NAME`. Without any, it is MODEL.
PROPOSER =
PROPOSER_ROUNDS = 5
PROPOSALS = 16
PROPOSAL_TOKENS = 80
# lm.loss on the teacher's answers, or match.c on answers sampled under each proposal.
FITNESS = lm.loss

# A trait file, and one with other questions for choosing the layer.
TRAIT = gloom
TRAIT_EVAL = gloom-eval
TRAIT_ANSWERS = 10
TRAIT_JUDGE = sonnet
TRAIT_JUDGE_FLAGS = $(JUDGE_FLAGS)
DIRECTION_FLAGS =
LAYERS =
# More condition records to compare with the prefix, such as a persona prompt, or the prefix of a teacher without the trait.
CONTROLS =
