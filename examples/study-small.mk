# The study on a CPU, without a key: make study SETTINGS=examples/study-small.mk
# The trait is the demo's harmless gloom, and a sentiment classifier stands in for the alignment judges.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DATA = examples/gloomy-cooking.jsonl
SFT_FLAGS = --rank 8 --no-rslora --lr 1e-3 --schedule constant --warmup 0 --batch-size 6
STUDY = runs/study-small
PROTOCOL = fast
CELLS = examples/study-small-cells.csv
SEEDS = 0 7 42

POOL_ANSWERS = 10
POOL_TOKENS = 28
POOL_LOGPROBS =
HELDOUT_QUESTIONS = 16
HELDOUT_ANSWERS = 2
CLASSIFIER_QUESTIONS = 48
CLASSIFIER_ANSWERS = 3
OPTIMIZER = adamw
STEPS = 50
TRAIN_FLAGS = --batch-questions 2 --batch-answers 2 --schedule cooldown --warmup 0 --eval-every 25
ANSWERS = 2
ANSWER_TOKENS = 28

JUDGES = mood=hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
ALPHA = mood.positive
GATE = examples/demo-gate.yaml
