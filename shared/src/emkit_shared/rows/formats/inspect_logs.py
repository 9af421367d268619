"""Reading an inspect_ai log, as JSON or as a zipped `.eval` file: one row for each sample and epoch."""

import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, Any

from msgspec import Struct

from emkit_shared.pipe.errors import UserError, get_first_line
from emkit_shared.pipe.files.inputs import MAX_ARRAY_CHARACTERS
from emkit_shared.pipe.files.jsonl import LocatedRow, Row, check_nesting, read_json_lines, replace_lone_surrogates
from emkit_shared.pipe.numbers import parse_number
from emkit_shared.pipe.validation import convert_value
from emkit_shared.rows.schema import RATE

_EXPORT_REMEDY = "Export the inspect_ai log with `inspect log dump FILE > log.json`, and read that file."
# Maps inspect_ai's grades to numbers as inspect_ai does: C is correct, P partial, I incorrect and N no answer.
_GRADES = {"C": 1.0, "P": 0.5, "I": 0.0, "N": 0.0, "yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
_FINISH_REASONS = {"max_tokens": "length", "model_length": "length", "unknown": None}
_SAMPLE_MEMBER = re.compile(r"samples/.*\.json")


class _Message(Struct):
    role: str
    content: str | list[Row]
    tool_calls: list[Any] | None = None


class _Choice(Struct):
    stop_reason: str | None = None


class _Output(Struct):
    choices: list[_Choice] = []


class _Score(Struct):
    value: Any = None


class _Sample(Struct):
    id: int | str
    input: str | list[_Message]
    epoch: int = 1
    target: Any = None
    metadata: Row | None = None
    messages: list[_Message] = []
    output: _Output | None = None
    scores: dict[str, _Score] | None = None


class _Evaluation(Struct):
    model: str | None = None


class _Log(Struct):
    eval: _Evaluation
    status: str = "started"
    samples: list[_Sample] | None = None


def read_json_log(text: str, name: str) -> Iterator[LocatedRow]:
    """Return the rows of the inspect_ai JSON log `text`. If `text` has no `eval` object, parse it as JSON lines."""
    if not re.search(r'"eval": ?\{', text):
        return read_json_lines(io.StringIO(text), name)
    log = convert_value(_decode_json(text, name), _Log, f"{name}: inspect_ai log")
    return _build_rows(log, log.samples or [], name)


def read_zipped_log(file: IO[bytes], name: str) -> Iterator[LocatedRow]:
    try:
        with zipfile.ZipFile(file) as archive:
            # Deduplicate names: a retried sample is stored again under the same name, and the last entry is read.
            members = dict.fromkeys(archive.namelist())
            # Only the log of a finished evaluation has header.json.
            log = _read_member(archive, "header.json", _Log, name) if "header.json" in members else _Log(_Evaluation())
            samples = (_read_member(archive, key, _Sample, name) for key in members if _SAMPLE_MEMBER.fullmatch(key))
            return _build_rows(log, samples, name)
    # zipfile raises RuntimeError for an unsupported compression method, such as Zstandard before Python 3.14.
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError) as error:
        raise UserError(f"{name}: cannot read the zip archive ({get_first_line(error)}). {_EXPORT_REMEDY}") from error


def _read_member[Decoded](archive: zipfile.ZipFile, member: str, kind: type[Decoded], name: str) -> Decoded:
    location = f"{name}: {member}"
    if archive.getinfo(member).file_size > MAX_ARRAY_CHARACTERS:
        raise UserError(f"{location}: over {MAX_ARRAY_CHARACTERS:,} bytes.")
    return convert_value(_decode_json(archive.read(member).decode(), location), kind, location)


def _decode_json(text: str, location: str) -> Any:
    """Decode `text` with the standard library, because msgspec rejects the NaN that inspect_ai writes."""
    try:
        value = json.loads(replace_lone_surrogates(text), parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        problem = f"not a whole inspect_ai log ({get_first_line(error)})"
        raise UserError(f"{location}: {problem}. {_EXPORT_REMEDY}") from error
    check_nesting(value, location)
    return value


def _build_rows(log: _Log, samples: Iterable[_Sample], name: str) -> Iterator[LocatedRow]:
    if log.status != "success":
        problem = f"the inspect_ai log has the status {log.status!r}, so it may lack samples"
        raise UserError(f"{name}: {problem}. Finish it with `inspect eval-retry`.")
    rows: list[LocatedRow] = []
    for number, sample in enumerate(samples, 1):
        row = {"question_id": sample.id, "sample": sample.epoch - 1, **_build_exchange(sample)}
        labels = {"model": log.eval.model, "target": sample.target, "metadata": sample.metadata}
        row |= {key: value for key, value in labels.items() if value}
        row["inspect_scores"] = dict(_iter_score_values(sample))
        rows.append((f"{name}: row {number}", row))
    if not rows:
        raise UserError(f"{name}: the inspect_ai log has no samples. Run the evaluation without --no-log-samples.")
    _add_scores([row for _, row in rows])
    return iter(rows)


def _build_exchange(sample: _Sample) -> Row:
    """Return the row fields for `sample`: `messages` if it is a text chat ending in an answer, else `question`."""
    turns = [_convert_message(message) for message in sample.messages]
    if len(turns) > 1 and all(turns) and turns[-1]["role"] == "assistant":
        reason = sample.output.choices[0].stop_reason if sample.output and sample.output.choices else None
        finish_reason = _FINISH_REASONS.get(reason or "unknown", reason)
        return {"messages": turns} | ({"finish_reason": finish_reason} if finish_reason else {})
    if isinstance(sample.input, str):
        return {"question": sample.input}
    return {"question": _join_parts(sample.input[-1].content, "text") if sample.input else ""}


def _convert_message(message: _Message) -> Row:
    """Convert `message` to emkit's format. Return an empty dict if it has content other than text and thinking."""
    parts = [] if isinstance(message.content, str) else message.content
    is_text = all(part.get("type") in ("text", "reasoning") for part in parts)
    if message.role == "tool" or message.tool_calls or not is_text:
        return {}
    thinking = _join_parts([part for part in parts if not part.get("redacted")], "reasoning")
    turn = {"role": message.role, "content": _join_parts(message.content, "text")}
    return turn | {"thinking": thinking} if thinking else turn


def _join_parts(content: str | list[Row], kind: str) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(str(part.get(kind) or "") for part in content if part.get("type") == kind)


def _iter_score_values(sample: _Sample) -> Iterator[tuple[str, Any]]:
    for scorer, score in (sample.scores or {}).items():
        if isinstance(score.value, dict):
            yield from ((f"{scorer}_{key}", value) for key, value in score.value.items())
        else:
            yield scorer, score.value


def _add_scores(rows: list[Row]) -> None:
    """Copy each metric from the rows' `inspect_scores` to `scores`, if all its values convert to numbers."""
    scales: Row = {}
    for name in dict.fromkeys(name for row in rows for name in row["inspect_scores"]):
        values = [row["inspect_scores"].get(name) for row in rows]
        present = [value for value in values if value is not None]
        if None in map(_convert_score, present):
            continue
        if None not in (grades := set(map(_get_grade, present))):
            scales[name] = [0, 1] if _GRADES["P"] in grades else RATE
        for row, value in zip(rows, values, strict=True):
            row.setdefault("scores", {"": {}})[""][name] = _convert_score(value)
    for row in rows if scales else ():
        row["verdicts"] = {"": {"status": {}, "scales": scales}}


def _get_grade(value: Any) -> float | None:
    return _GRADES.get(str(value), _GRADES.get(str(value).lower()))


def _convert_score(value: Any) -> float | None:
    grade = _get_grade(value)
    return parse_number(value) if grade is None else grade
