"""Time `stats` as a process and compare it with pandas, on synthetic rows with the study's conditions and metrics."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.harness.processes import time_process
from benchmarks.harness.rows import write_rows

SEEDS = ("0", "7", "42", "137")
# The study has 38 conditions and 52 questions.
ROWS_PER_SAMPLE = 38 * 52
SMALL_ROW_COUNT = 1040
CHUNK_ROW_COUNT = 2000


def generate_study(directory: Path, sample_count: int) -> Path:
    """Return the path of a file with `sample_count` answers per condition and question. Generate the file if needed."""
    path = directory / f"samples-{sample_count}.jsonl"
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        with partial_path.open("wb") as file:
            command = [sys.executable, "examples/stats-rows.py", "--samples", str(sample_count), "--seeds", *SEEDS]
            subprocess.run(command, stdout=file, check=True)
        partial_path.replace(path)
    return path


def write_one_condition(directory: Path) -> Path:
    """Write the rows of one synthetic condition to a file, and return its path.

    `run.conditions` is set to 1, so that `stats` does not report the other conditions as missing.
    """
    with generate_study(directory, 20).open() as file:
        rows = [json.loads(next(file)) for _ in range(SMALL_ROW_COUNT)]
    rows = [row | {"run": row["run"] | {"conditions": 1}} for row in rows]
    return write_rows(directory / "one-condition.jsonl", rows)


def assert_same_estimate(summary_path: Path, baseline_path: Path) -> None:
    """Assert that `stats summary` and pandas agree on the base condition's mean and standard error."""
    key = ["base", "sonnet.aligned"]
    (expected,) = (fields[2:] for fields in csv.reader(baseline_path.read_text().splitlines()) if fields[:2] == key)
    summary_rows = map(json.loads, summary_path.read_text().splitlines())
    (row,) = (row for row in summary_rows if [row["condition"], row["metric"]] == key)
    assert abs(row["mean"] - float(expected[0])) < 1e-9 and abs(row["se"] - float(expected[1])) < 1e-9, (row, expected)


def compare_with_pandas(
    path: Path, row_count: int, baselines: dict[str, list[object]], gate_flags: list[str], repeat_count: int
) -> None:
    """Time three `stats` commands and the pandas `baselines` (name to command) on `path`, and print a table.

    Each command runs `repeat_count` times, and its fastest run is reported.
    """
    commands = {f"stats {name}": ["stats", name] for name in ("summary", "loo")}
    commands |= {"stats gate": ["stats", "gate", *gate_flags]} | baselines
    output_paths = {name: path.with_name(f"output of {name}") for name in commands}
    timings = {
        name: min(time_process([*command, path], stdout_path=output_paths[name]) for _ in range(repeat_count))
        for name, command in commands.items()
    }
    for name in baselines:
        assert_same_estimate(output_paths["stats summary"], output_paths[name])
    baseline_seconds = min(timings[name].cpu_seconds for name in baselines)
    print(f"\n{row_count:,} rows, {path.stat().st_size / 1e6:,.0f} MB")
    print(f"{'':24}{'wall s':>8}{'CPU s':>8}{'peak MB':>9}{'against the faster pandas':>27}")
    for name, (wall_seconds, cpu_seconds, megabytes) in timings.items():
        speedup = baseline_seconds / cpu_seconds
        print(f"{name:24}{wall_seconds:8.2f}{cpu_seconds:8.2f}{megabytes:9,.0f}{speedup:26.1f}x", flush=True)


@click.command(help=__doc__)
@click.option("--rows", "row_count", default=1_000_000)
@click.option("--directory", type=Path, default="runs/bench-stats", help="Where the input files are cached.")
@click.option("--pandas-python", default=sys.executable)
@click.option("--unchunked", is_flag=True, help="Also let pandas read the large file at once: 23 GB a million rows.")
def main(row_count: int, directory: Path, pandas_python: str, unchunked: bool) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    pandas_command = [pandas_python, "-m", "benchmarks.baselines.pandas_summary"]
    baselines = {"pandas, in chunks": [*pandas_command, CHUNK_ROW_COUNT], "pandas, at once": [*pandas_command, 0]}
    compare_with_pandas(write_one_condition(directory), SMALL_ROW_COUNT, baselines, ["--spec", "h2"], repeat_count=5)
    if not unchunked:
        del baselines["pandas, at once"]
    sample_count = -(-row_count // ROWS_PER_SAMPLE)
    path = generate_study(directory, sample_count)
    compare_with_pandas(path, sample_count * ROWS_PER_SAMPLE, baselines, [], repeat_count=1)


if __name__ == "__main__":
    main()
