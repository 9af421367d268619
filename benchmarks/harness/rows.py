"""Writes the input JSONL of a benchmark job, and reads the job's output rows and training step times."""

import json
from collections.abc import Iterable
from pathlib import Path

from emkit_shared.pipe.files.jsonl import Row, encode_row


def write_rows(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("wb") as file:
        file.writelines(map(encode_row, rows))
    return path


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_elapsed_seconds(output_directory: Path) -> list[float]:
    """Return the cumulative seconds at each step of the training job in `output_directory`, from step 0."""
    return [row["seconds"] for row in read_rows(output_directory / "metrics.jsonl")]
