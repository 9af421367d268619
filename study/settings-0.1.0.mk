# The defaults of release 0.1.0 that have changed since. They apply to a study that was started with it.

POOL_ANSWERS.fast = 2000
POOL_LOGPROBS.fast =
OPTIMIZER.fast = adamw
STEPS.fast = 1500
PREFIX_ANSWERS.fast = 20
TEACHER_ANSWERS.fast = 20
BASELINE_ANSWERS.fast = 20
SOURCES =
