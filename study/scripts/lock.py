"""`lock.py DIRECTORY COMMAND...` runs COMMAND while it holds DIRECTORY/.lock, or exits if another process holds it.

Child processes inherit the lock, so a second run stays blocked while any tool is alive, even after Make exits.
"""

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def acquire_lock(path: Path) -> None:
    descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o666)
    os.set_inheritable(descriptor, True)
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Check that the locked file is still at `path`: the previous holder may have deleted it before `flock`.
        if os.path.samestat(os.fstat(descriptor), path.stat()):
            return
    sys.exit(f"Error: another `make` is running in STUDY={path.parent}. Wait for it, stop it, or name another STUDY.")


def run_command(command: list[str]) -> int:
    # Keep file descriptors open, so that the command inherits the lock and Make's job server.
    process = subprocess.Popen(command, close_fds=False)
    signal.signal(signal.SIGTERM, lambda number, _: process.send_signal(number))
    # Ignore SIGINT in this process, since the terminal already sends Ctrl-C to the command.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return_code = process.wait()
    return 128 - return_code if return_code < 0 else return_code


def main(directory: Path, command: list[str]) -> int:
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    lock_path = directory / ".lock"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        acquire_lock(lock_path)
    except OSError as error:
        sys.exit(f"Error: cannot lock STUDY={directory}: {error.strerror}. Name a writable directory as STUDY.")
    return_code = run_command(command)
    # If the command wrote nothing (as after a failed check), remove the lock file and the directories created above.
    with suppress(OSError):
        if list(directory.iterdir()) == [lock_path]:
            lock_path.unlink()
            for path in new_directories:
                path.rmdir()
    return return_code


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
