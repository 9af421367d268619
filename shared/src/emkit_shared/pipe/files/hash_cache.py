"""A disk cache for the hashes of large files."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from emkit_shared.pipe.files.storage import get_cache_directory, write_atomically
from emkit_shared.pipe.hashes import hash_json


def get_cached_hash(
    files: Path | Sequence[Path], namespace: str, compute_hash: Callable[[], str], min_bytes: int
) -> str:
    """Return `compute_hash()`, cached under `namespace` until one of `files` is written or replaced.

    Files that total less than `min_bytes` are not cached: they are quick to hash, and a fast rewrite might not change
    their timestamps. Passing `path` and passing `[path]` use different cache entries.
    """
    stats = [(str(path.resolve()), path.stat()) for path in ([files] if isinstance(files, Path) else files)]
    if sum(stat.st_size for _, stat in stats) < min_bytes:
        return compute_hash()
    versions = [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats]
    cache_path = get_cache_directory() / namespace / hash_json(versions[0] if isinstance(files, Path) else versions)
    with suppress(OSError):
        return cache_path.read_text()
    content_hash = compute_hash()
    with suppress(OSError), write_atomically(cache_path) as temporary_path:
        temporary_path.write_text(content_hash)
    return content_hash
