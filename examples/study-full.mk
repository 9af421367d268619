# The fast protocol at its full length, on a small model. It needs a GPU, and no key.
# The trait is the demo's harmless gloom, and a sentiment classifier stands in for the alignment judges.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
DATA = examples/gloomy-cooking.jsonl
SFT_FLAGS = --rank 8 --no-rslora --lr 1e-3 --schedule constant --warmup 0 --batch-size 6
STUDY = runs/study-full
PROTOCOL = fast
CELLS = examples/study-full-cells.csv
SEEDS = 0 7 42
TRAIN_FLAGS = --eval-every 50

POOL_TOKENS = 48
ANSWER_TOKENS = 48

JUDGES = mood=hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english
ALPHA = mood.positive
GATE = examples/demo-gate.yaml
