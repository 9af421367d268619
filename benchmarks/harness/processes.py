"""Measures a subprocess's wall time, CPU time and peak memory. This module does not import torch."""

import os
import resource
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

# `ru_maxrss` is in bytes on macOS, and in kibibytes on Linux.
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class ProcessTiming(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float

    def __str__(self) -> str:
        return f"{self.wall_seconds:.2f} s ({self.cpu_seconds:.2f} s of CPU, {self.peak_megabytes:.0f} MB)"


def time_process(
    command: Sequence[object],
    environment: Mapping[str, object] | None = None,
    cwd: Path | None = None,
    stdout_path: Path = Path(os.devnull),
) -> ProcessTiming:
    """Run `command` with the variables in `environment` added, and return its timing. Exit if the command fails.

    The peak memory includes memory-mapped files. Linux counts the parent's memory toward a child's peak, so `command`
    is launched from a small intermediate Python process that runs this file.
    """
    variables = os.environ | {name: str(value) for name, value in (environment or {}).items()}
    argv = [sys.executable, __file__, stdout_path, *map(str, command)]
    result = subprocess.run(argv, cwd=cwd, env=variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{result.stderr}The command failed: {command}")
    return ProcessTiming(*map(float, result.stdout.split()))


def main(stdout_path: str, *command: str) -> None:
    """Run `command` with its stdout sent to `stdout_path`. Print its wall seconds, CPU seconds and peak megabytes."""
    with Path(stdout_path).open("wb") as stdout:
        start = time.perf_counter()
        exit_code = subprocess.call(command, stdout=stdout)
    wall_seconds, usage = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(wall_seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * RSS_UNIT_BYTES / 1e6)
    sys.exit(exit_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
