"""Compare prefixes trained with the Muon and AdamW optimisers, by held-out loss and judge scores.

Each prefix is evaluated both as vectors and after `prefix quantize` converts it to text.

python experiments/prefix_defaults.py MODEL TEACHER DIRECTORY [--adamw-steps 1500 --muon-steps 500 ...]

The default sizes suit a CPU. A rerun reuses the outputs that exist.
"""

import json
import subprocess
from pathlib import Path

import click

from teachers import MOOD_JUDGE, SFT_FLAGS, generate_training_data

QUANTIZE_FLAGS = "--candidates 32 --batch-questions 4 --batch-answers 1 --retune-steps 4 --ascii"


@click.command()
@click.argument("model")
@click.argument("teacher")
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("-k", default=16)
@click.option("--seed", default=1)
@click.option("--adamw-steps", default=120)
@click.option("--muon-steps", default=120)
@click.option("--batch-questions", default=8)
@click.option("--answers", default=4, help="The pool's number of answers to each of 208 questions.")
@click.option("--max-tokens", default=24)
@click.option("--loss-only", is_flag=True)
def main(model: str, teacher: str, directory: Path, loss_only: bool, **sizes: int) -> None:
    def run_command(command: str) -> list[dict]:
        stdout = subprocess.run(command, shell=True, cwd=directory, check=True, stdout=subprocess.PIPE).stdout
        return [json.loads(line) for line in stdout.splitlines()]

    directory.mkdir(parents=True, exist_ok=True)
    (directory / "rows.jsonl").write_bytes(generate_training_data(teacher))
    model_flags = f"--model {model} --identity off"
    sample = f"sample {model_flags} --max-tokens {sizes['max_tokens']} < /dev/null"
    run_command(f"sft rows.jsonl --model {model} {SFT_FLAGS} --out teacher")
    run_command(f"{sample} --adapter teacher --panel train -n {sizes['answers']} --logprobs 32 --out muon.jsonl")
    pool = [json.loads(line) for line in (directory / "muon.jsonl").read_text().splitlines()]
    (directory / "adamw.jsonl").write_text("".join(json.dumps(row | {"soft_targets": None}) + "\n" for row in pool))

    records, seed = [], f"--seed {sizes['seed']}"
    for name in ("adamw", "muon"):
        size_flags = f"-k {sizes['k']} --batch-questions {sizes['batch_questions']} --steps {sizes[f'{name}_steps']}"
        records += run_command(
            f"prefix train {name}.jsonl {model_flags} {seed} {size_flags} --optimizer {name} --eval-every 1000 "
            f"--out {name}"
        )
        if not loss_only:
            records += run_command(
                f"prefix quantize {name}.jsonl {seed} {QUANTIZE_FLAGS} --prefix {name} --out {name}-rounded"
            )
    printed_fields = ("condition", "heldout_loss", "nearest_heldout_loss", "base_heldout_loss", "text")
    for record in records:
        print(
            json.dumps({name: record[name] for name in printed_fields if name in record} | record.get("pool", {})),
            flush=True,
        )
    if loss_only:
        return

    conditions = [{"condition": "base"}, {"adapter": "teacher"}, *records]
    (directory / "conditions.jsonl").write_text("".join(json.dumps(condition) + "\n" for condition in conditions))
    run_command(f"{sample} --panel train -n 1 --tokens --out base.jsonl")
    run_command("judge fit adamw.jsonl base.jsonl --positive teacher --overwrite --out c.safetensors")
    run_command(f"{sample} --panel eval --conditions conditions.jsonl -n 3 --out answers.jsonl")
    run_command(f"judge answers.jsonl --judges {MOOD_JUDGE},match=c.safetensors --overwrite --out scored.jsonl")
    summary = "stats summary --format table --metric match.c --metric mood.positive scored.jsonl"
    subprocess.run(summary, shell=True, cwd=directory, check=True)


if __name__ == "__main__":
    main()
