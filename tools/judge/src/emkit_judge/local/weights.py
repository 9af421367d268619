"""Locate a Hugging Face model and identify its exact weights, without importing torch."""

import filecmp
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json
from emkit_shared.pipe.files.storage import get_cache_directory, write_json
from emkit_shared.pipe.hashes import hash_file, hash_json
from emkit_shared.pipe.hub import configure_hub, describe_hub_error
from emkit_shared.pipe.startup import pause_gc

_MODEL_FILES = (".safetensors", ".json", ".txt", ".model")


@dataclass(frozen=True)
class Weights:
    # A Hub model name, or the absolute path of a model directory. `revision` is the commit, or a hash of the files.
    source: str
    revision: str
    config: Path

    @property
    def id(self) -> str:
        return f"{self.source if self.hub_revision else Path(self.source).name}@{self.revision}"

    @property
    def hub_revision(self) -> str | None:
        return None if Path(self.source).is_absolute() else self.revision


def require_local_extra() -> None:
    if importlib.util.find_spec("sentence_transformers") is None:
        raise UserError(
            "Local judges and `judge fit` need the extra `local`. In emkit's directory, run: "
            "pip install ./shared './tools/judge[local]'"
        )
    configure_hub()


def find_weights(source: str, revision: str | None = None) -> Weights:
    require_local_extra()
    directory = Path(source).expanduser().absolute()
    if source and directory.is_dir():
        files_hash = hash_json([(name, hash_file(directory / name)) for name in _list_model_files(directory)])
        return Weights(str(directory), files_hash, directory / "config.json")
    from huggingface_hub import hf_hub_download

    with translate_load_errors(source):
        config = Path(hf_hub_download(source, "config.json", revision=revision))
        snapshot = config.parent if revision else _select_snapshot(source, config.parent)
    return Weights(source, snapshot.name, snapshot / config.name)


def _list_model_files(directory: Path) -> list[str]:
    paths = sorted((*directory.glob("*"), *directory.glob("[0-9]_*/*")))
    return [str(path.relative_to(directory)) for path in paths if path.suffix in _MODEL_FILES]


def _select_snapshot(source: str, latest: Path) -> Path:
    """Return a downloaded Hub snapshot with the same model files as `latest`, preferring one that emkit used before.

    Cache keys and verdicts include the snapshot's commit, so this keeps them valid after, say, a README edit.
    """
    history_path = get_cache_directory() / "commits" / f"{hash_json(source)}.json"
    history = read_json(history_path) if history_path.exists() else []
    newest_first = sorted(latest.parent.iterdir(), key=lambda path: path.stat().st_mtime, reverse=True)
    candidates = [*(latest.with_name(commit) for commit in history), latest, *newest_first]
    downloaded = [snapshot for snapshot in dict.fromkeys(candidates) if any(snapshot.glob("*.safetensors"))]
    selected = next((snapshot for snapshot in downloaded if _has_same_files(source, snapshot, latest)), latest)
    if selected.name not in history:
        with suppress(OSError):  # The cache may be read-only.
            write_json(history_path, [*history, selected.name])
    return selected


def _has_same_files(source: str, snapshot: Path, latest: Path) -> bool:
    """Return whether each model file that was requested from the Hub `snapshot` is the same in `latest`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def get_latest_file(name: str) -> str | None:
        if not (missing_files / latest.name / name).exists():
            with suppress(EntryNotFoundError):
                # This downloads nothing if the Hub's local cache already has the file's content.
                return hf_hub_download(source, name, revision=latest.name)
        return None

    if snapshot == latest:
        return True
    missing_files = latest.parents[1] / ".no_exist"
    # Compare the weights last, so that changed weights are downloaded only if no other file differs.
    for name in sorted(_list_model_files(snapshot), key=lambda name: name.endswith(".safetensors")):
        path = get_latest_file(name)
        if not path or not ((snapshot / name).samefile(path) or filecmp.cmp(snapshot / name, path, shallow=False)):
            return False
    return not any(map(get_latest_file, _list_model_files(missing_files / snapshot.name)))


@contextmanager
def translate_load_errors(source: str) -> Iterator[None]:
    """Convert any exception raised while loading the model `source` to UserError. Hugging Face raises many types."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{source}: cannot load this model ({describe_hub_error(source, error)}).") from error


@contextmanager
def suppress_load_logs(source: str) -> Iterator[None]:
    with translate_load_errors(source), pause_gc():
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()
        yield
