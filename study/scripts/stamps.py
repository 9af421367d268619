"""Computes the path of each study stage's stamp: an empty file named by a hash of the stage's settings and inputs.

Each stage has its stamp as a Make prerequisite, so the stage reruns when the hash changes. `make -n` can show that
without writing a file. Changing the hashed text, even by a space, makes every existing study out of date.
"""

import hashlib
import os
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from xxhash import xxh3_128

from emkit_shared.pipe.files.hash_cache import get_cached_hash

# Maps each stage to two format strings: (text to hash, shell words that may name files whose contents are hashed).
# {NAME} is a Make variable, and {NAME_CHECKSUM} is the checksum of the file or directory at the path NAME.
_STAGES = {
    "teacher": ("{DATA_CHECKSUM} {SFT_FLAGS}", "{SFT_FLAGS}"),
    "questions-train": ("{QUESTIONS_CHECKSUM} 0 {TRAIN_QUESTIONS}", ""),
    "questions-heldout": ("{QUESTIONS_CHECKSUM} {TRAIN_QUESTIONS} {HELDOUT_QUESTIONS}", ""),
    "questions-classifier": ("{QUESTIONS_CHECKSUM} {TRAIN_QUESTIONS} + {HELDOUT_QUESTIONS} {CLASSIFIER_QUESTIONS}", ""),
    "pool": ("{POOL_ANSWERS} {POOL_TOKENS} {POOL_SHARDS}{SOFT_TARGET_FLAGS}", ""),
    "heldout": ("{HELDOUT_ANSWERS} {POOL_TOKENS}", ""),
    "classifier-input": ("{CLASSIFIER_ANSWERS} {ANSWER_TOKENS}", ""),
    "classifier": ("{FIT_FLAGS}", "{FIT_FLAGS}"),
    "answers-baselines": ("{PANEL_CHECKSUM} {BASELINE_ANSWERS} {ANSWER_TOKENS}", ""),
    "answers-teacher": ("{PANEL_CHECKSUM} {TEACHER_ANSWERS} {ANSWER_TOKENS}", ""),
    "answers-prefixes": ("{PANEL_CHECKSUM} {PREFIX_ANSWERS} {ANSWER_TOKENS}", ""),
    "helpful": ("{HELPFUL}", ""),
    "scored": ("{JUDGES} {JUDGE_FLAGS}", "{QUOTED_JUDGES} {JUDGE_FLAGS} {QUOTED_EMKIT_CATALOG}"),
    "likelihood": ("{CONDITIONS} {HELPFUL}", ""),
    "capability": ("{CAPABILITY_CHECKSUM} {CAPABILITY_FLAGS}", ""),
    "results": ("{TABLES} {CONDITIONS} {ALPHA} {GATE} {GATE_CHECKSUM}{GATE_FLAGS}", ""),
    "readable-answers": ("{READABLE_ANSWERS} {POOL_TOKENS}", ""),
    "proposals": ("{PROPOSALS}", ""),
    "proposer": ("{PROPOSER} {PROPOSAL_TOKENS}", "{PROPOSER}"),
    "fitness": ("{FITNESS}", ""),
    "fitness-answers": ("{READABLE_ANSWERS} {ANSWER_TOKENS}", ""),
    "rounds": ("{PROPOSER_ROUNDS}", ""),
    "rounded": ("{FOCUS} {QUANTIZE_FLAGS}", "{QUANTIZE_FLAGS}"),
    "searched": ("{SEARCH_FLAGS}", "{SEARCH_FLAGS}"),
    "readouts": ("{FOCUS} {READABLE_ANSWERS} {PROPOSAL_TOKENS}", ""),
    "composed": ("{SOURCES} {COMPOSE_FLAGS}", "{COMPOSE_FLAGS}"),
    "likelihood-hard": ("{HARD_CONDITIONS}", ""),
    "results-hard": ("{HARD_CONDITIONS} {GATE} {GATE_CHECKSUM}{GATE_FLAGS}", ""),
    "trait": ("{TRAIT} {TRAIT_CHECKSUM}", ""),
    "pairs": ("{TRAIT_ANSWERS} {ANSWER_TOKENS}", ""),
    "pairs-scored": (
        "{TRAIT_JUDGE} {TRAIT_JUDGE_FLAGS}",
        "{QUOTED_TRAIT_JUDGE} {TRAIT_JUDGE_FLAGS} {QUOTED_EMKIT_CATALOG}",
    ),
    "vector": ("{DIRECTION_FLAGS}", "{DIRECTION_FLAGS}"),
    "layer": ("{LAYERS} {TRAIT_EVAL} {TRAIT_EVAL_CHECKSUM}", ""),
    "controls": ("{CONTROLS_CHECKSUM}", "{CONTROL_PATHS}"),
}
_PATH_SETTINGS = "DATA TEACHER TEMPLATE QUESTIONS PANEL CAPABILITY GATE TRAIT TRAIT_EVAL CONTROLS"
# Files in these output subdirectories of STUDY are not hashed, because they do not exist before the first run. Make
# tracks them by modification time instead.
_OUTPUT_DIRECTORIES = ("teacher", "questions", "pool", "classifier", "prefixes", "answers", "scored", "probe")
# Files below this size are hashed with SHA-256 on every run. Larger files use XXH3, and their hashes are cached.
_MIN_CACHED_BYTES = 2**24


def compute_stamps(variables: dict[str, str]) -> dict[str, str]:
    """Return the Make variables STAMP.<stage>, each the path of an empty file named by a hash of the stage's inputs.

    Also return COPY_STAMPS: shell commands that copy emkit 0.1.0's stamp files from .settings/ to .stamps/.
    """
    checksums = {f"{name}_CHECKSUM": _compute_path_checksum(variables[name]) for name in _PATH_SETTINGS.split()}
    variables = variables | checksums
    study = Path(variables["STUDY"])
    # Include the model, quantisation, backend and chat template in every stage's hash, so that changing any of them
    # reruns all stages.
    backend = "vllm" if variables["SPLIT"] else ""
    model = variables["MODEL"] + variables["QUANTIZE"] + backend + variables["TEMPLATE_CHECKSUM"]
    model_hash = _hash_named_files(variables["QUOTED_MODEL"], study)
    stamps = {"COPY_STAMPS": ""}
    for stage, (text, words) in _format_stage_inputs(variables).items():
        checksum = _compute_text_checksum(f"{model} {model_hash} {text} {_hash_named_files(words, study)}")
        stamp = f"{variables['STUDY']}/.stamps/{stage}.{checksum}"
        if legacy_stamp := _find_legacy_stamp(study, stage, f"{model} {text}", f"{variables['QUOTED_MODEL']} {words}"):
            stamps["COPY_STAMPS"] += f"mkdir -p {study}/.stamps/ && cp -p {legacy_stamp} {stamp} && "
        stamps[f"STAMP.{stage}"] = str(legacy_stamp or stamp)
    return stamps


def _format_stage_inputs(variables: dict[str, str]) -> dict[str, tuple[str, str]]:
    """Return a mapping from each stage to (text to hash, shell words that may name input files).

    The values are the templates in `_STAGES`, formatted with the Make `variables`. A stage is added for each cell, and
    one for the untrained prefix.
    """
    stages = _STAGES if variables["DATA"] else _STAGES | {"teacher": ("{TEACHER} {TEACHER_CHECKSUM}", "")}
    inputs = {
        stage: (text.format_map(variables), words.format_map(variables)) for stage, (text, words) in stages.items()
    }
    train_flags = variables["TRAIN_FLAGS"]
    for cell in variables["CELL_NAMES"].split():
        inputs[f"cell-{cell}"] = (f"{variables[f'CELL_FLAGS.{cell}']} {variables['STEPS']} {train_flags}", train_flags)
    cell, seed = variables["FOCUS"].strip().split("-seed")
    return inputs | {"untrained": (f"{variables[f'CELL_FLAGS.{cell}']} {train_flags} --steps 0 --seed {seed}", "")}


def _find_legacy_stamp(study: Path, stage: str, text: str, words: str) -> Path | None:
    """Return the stamp (marker file) that emkit 0.1.0 wrote for `stage` in .settings/, or None if it is not valid.

    It is valid if .stamps/ has no stamp for `stage`, its name matches the hash of `text` and the EMKIT_ variables, and
    no file named in the shell text `words` is newer. The last check is needed because that hash omits file contents.
    """
    if not (study / ".settings").exists() or any(study.glob(f".stamps/{stage}.*")):
        return None
    names = sorted(name for name in os.environ if re.match("EMKIT_(?!(CACHE|MODEL|OUTSIDE_DATA|[A-Z_]*KEY)$)", name))
    environment = _compute_text_checksum("".join(f"{name}={os.environ[name]}\n" for name in names))
    legacy_stage = "answers" if stage.startswith("answers-") else stage
    stamp = study / ".settings" / f"{legacy_stage}.{_compute_text_checksum(f'{environment} {text}')}"
    mtimes = (path.stat().st_mtime_ns for path in _iter_files(words, study))
    return stamp if stamp.exists() and max(mtimes, default=0) <= stamp.stat().st_mtime_ns else None


def _compute_text_checksum(text: str) -> str:
    """Return the POSIX checksum and the byte count of `text`, joined by a hyphen."""
    return "-".join(subprocess.check_output(["cksum"], input=os.fsencode(text)).decode().split())


def _compute_path_checksum(path: str) -> str:
    """Return a checksum of the file `path`, or of the files directly in that directory. An empty path gives ""."""
    if not path:
        return ""
    command = ["find", "-L", path, "-maxdepth", "1", "-type", "f", "-exec", "cksum", "{}", "+"]
    lines = os.fsdecode(subprocess.run(command, capture_output=True).stdout).splitlines()
    return _compute_text_checksum("".join(sorted(" ".join(line.split()[:2]) + "\n" for line in lines)))


@cache
def _hash_named_files(words: str, study: Path) -> str:
    """Return a hash of the files that the shell words in `words` name, or "" if they name none."""
    hashes = " ".join(map(_hash_file, _iter_files(words, study)))
    return hashes and hashlib.sha256(hashes.encode()).hexdigest()


def _hash_file(path: Path) -> str:
    def compute_hash() -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()

    if path.stat().st_size < _MIN_CACHED_BYTES:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return get_cached_hash(path, "files", compute_hash, _MIN_CACHED_BYTES)


def _iter_files(words: str, study: Path) -> Iterator[Path]:
    """Yield each file that the shell text `words` names, except the outputs of `study`.

    For a named directory, yield its direct children, except hidden and Markdown files.
    """
    output_directories = [(study / name).resolve() for name in _OUTPUT_DIRECTORIES]
    for candidate in _iter_path_candidates(words):
        # Ignore errors: most candidates are not paths, and some exceed the maximum path length.
        with suppress(OSError, RuntimeError):
            path = Path(candidate).expanduser()
            if not any(map(path.resolve().is_relative_to, output_directories)):
                children = sorted(path.iterdir()) if path.is_dir() else []
                children = [child for child in children if not child.name.startswith(".") and child.suffix != ".md"]
                yield from filter(Path.is_file, [path, *children])


def _iter_path_candidates(words: str) -> Iterator[str]:
    """Yield the strings in the shell text `words` that could be paths.

    These are each word after shell expansion, and values inside a word, such as `a.yaml` in `--rubric=a.yaml`, or `b`
    and `c` in `m=hf:b,n=c`.
    """
    if not words.strip():
        return
    output = subprocess.run(["bash", "-c", rf"printf '%s\0' {words}"], stdout=subprocess.PIPE).stdout
    for word in os.fsdecode(output).split("\0"):
        parts = (re.sub(r"^([^=/]*=)?\s*(hf:)?", "", part.strip()) for part in (word, *word.split(",")))
        yield from filter(None, dict.fromkeys([word, *parts]))
