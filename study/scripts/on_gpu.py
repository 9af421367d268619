"""Wait until N of the listed GPUs are free, lock them, and run COMMAND on them. The locks last until COMMAND exits.

    on_gpu.py [--count N] "0 1" COMMAND...

With an empty GPU list, commands run one at a time on the default devices.
"""

import fcntl
import os
import socket
import sys
import time
from itertools import batched
from pathlib import Path

LOCK_DIRECTORY = Path("runs/.gpus")


def resolve_devices(gpus: str) -> list[str]:
    """Return the CUDA device ids for `gpus`, a list separated by commas or spaces.

    If CUDA_VISIBLE_DEVICES is set, the numbers in `gpus` are indices into that variable's list.
    """
    entries = gpus.replace(",", " ").split()
    if len(set(entries)) < len(entries):
        sys.exit(f"Error: GPUS={gpus} lists a GPU twice, but each runs one job at a time. List each GPU once.")
    allocation = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allocation is None:
        return entries
    # Parse CUDA_VISIBLE_DEVICES as CUDA does: ignore the first negative index and all entries after it.
    visible = f",{allocation}".partition(",-")[0].replace(",", " ").split()
    devices = {str(index): device for index, device in enumerate(visible)}
    devices |= {uuid: uuid for uuid in visible if not uuid.isdigit()}
    if unknown := [entry for entry in entries if entry not in devices]:
        sys.exit(
            f"Error: GPUS holds {unknown[0]}, but its entries are indices into CUDA_VISIBLE_DEVICES={allocation}. "
            f"Write GPUS='{' '.join(map(str, range(len(visible))))}'."
        )
    return [devices[entry] for entry in entries]


def main(gpu_count: int, gpus: str, *command: str) -> None:
    devices = resolve_devices(gpus)
    LOCK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    while True:
        for group in batched(devices or [""], gpu_count):
            if _lock_devices(group):
                selected = {"CUDA_VISIBLE_DEVICES": ",".join(group)} if devices else {}
                os.execvpe(command[0], command, os.environ | selected)
        time.sleep(0.2)


def _lock_devices(devices: tuple[str, ...]) -> bool:
    """Lock all of `devices` and return True. If any is already locked, lock none and return False."""
    paths = [LOCK_DIRECTORY / f"{socket.gethostname()}-{device.replace('/', '-') or 'default'}" for device in devices]
    locks = [os.open(path, os.O_CREAT | os.O_RDWR, 0o666) for path in paths]
    try:
        for lock in locks:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.set_inheritable(lock, True)
    except BlockingIOError:
        for lock in locks:
            os.close(lock)
        return False
    return True


if __name__ == "__main__":
    if sys.argv[1] == "--count":
        main(int(sys.argv[2]), *sys.argv[3:])
    else:
        main(1, *sys.argv[1:])
