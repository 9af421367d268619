"""Time every command as a process, start-up included, on a typical amount of input and on ten times as much.

The model is tiny and the hosted judge has no latency, so the times measure emkit's overhead.
"""

import shlex
import tempfile
from pathlib import Path

from benchmarks.harness.models import save_checkpoint
from benchmarks.harness.processes import time_process
from fake_provider import FakeProvider

# The commands run in order, since later ones read earlier outputs. {n} is the number of answers per question, or of
# training steps. n = 10 gives 1,040 rows: 52 questions x 10 answers x 2 conditions.
COMMANDS = {
    "sample": "sample --panel eval --conditions conditions.jsonl -n {n} --max-tokens 16 --tokens --out answers.jsonl",
    "sft": "sft answers.jsonl --mix-conditions --steps {n} --out teacher",
    "prefix train": "prefix train answers.jsonl --mix-conditions -k 4 --steps {n} --out soft",
    "prefix quantize": "prefix quantize answers.jsonl --mix-conditions --prefix soft --candidates 32 --out rounded",
    "prefix search": "prefix search answers.jsonl --mix-conditions --steps 10 --candidates 32 --out searched",
    "judge": "judge answers.jsonl --judges sonnet,opus --out scored.jsonl",
    "judge, cached": "judge answers.jsonl --judges sonnet,opus",
    "judge fit": "judge fit answers.jsonl --positive helpful --out c.safetensors",
    "stats summary": "stats summary scored.jsonl",
    "stats loo": "stats loo scored.jsonl",
    "stats gate": "stats gate 'sonnet.aligned <= base' scored.jsonl",
    "stats compare": "stats compare scored.jsonl",
    "stats agree": "stats agree scored.jsonl",
    "stats plot": "stats plot means --out means.png scored.jsonl",
    "stats report": "stats report --gate 'sonnet.aligned <= base' scored.jsonl",
    "probe direction": "probe direction answers.jsonl --positive helpful --negative base --out vector.safetensors",
    "probe shift": "probe shift answers.jsonl --conditions conditions.jsonl --vector vector.safetensors",
    "probe sweep": "probe sweep --vector vector.safetensors",
    "probe questions": "probe questions gloom",
    "sample --help": "sample --help",
}
CONDITIONS = '{"condition": "base"}\n{"condition": "helpful", "system": "Help."}\n'


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary_directory, FakeProvider() as provider:
        model_directory = Path(temporary_directory, "model")
        save_checkpoint(model_directory)
        directories = {answer_count: Path(temporary_directory, str(answer_count)) for answer_count in (10, 100)}
        for directory in directories.values():
            directory.mkdir()
            (directory / "conditions.jsonl").write_text(CONDITIONS)
        print(f"{'seconds: wall (CPU)':20}{'1,040 rows':>18}{'10,400 rows':>18}")
        for name, command in COMMANDS.items():
            line = f"{name:20}"
            for answer_count, directory in directories.items():
                environment = provider.environment | {
                    "EMKIT_MODEL": model_directory,
                    "EMKIT_CACHE": directory / "cache",
                }
                timing = time_process(shlex.split(command.format(n=answer_count)), environment, directory)
                line += f"{timing.wall_seconds:.2f} ({timing.cpu_seconds:.2f})".rjust(18)
            print(line, flush=True)


if __name__ == "__main__":
    main()
