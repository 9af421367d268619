"""Rejecting fields that appear to change the prompt or the loss, but that emkit would ignore."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain
from shlex import quote
from typing import Any, NamedTuple

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.fields import ROW_FIELD_NAMES
from emkit_shared.pipe.files.jsonl import Row, encode_json
from emkit_shared.pipe.files.tables import parse_list_cell
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.formats.datasets import SYNONYMS, find_synonyms, normalize_field_name
from emkit_shared.rows.messages import LOSS_KEYS, SERIALISED_MESSAGES, is_empty, parse_flag, read_messages
from emkit_shared.rows.schema import has_run_metadata, is_legacy_run


class Rename(NamedTuple):
    """The advice to rename an unsupported field to `field`. `verb` starts that sentence of the error message."""

    field: str
    verb: str = "Write"


# Maps the normalised name of each unsupported prompt field to the advice shown in its error.
UNSUPPORTED_PROMPT_FIELDS: dict[str, str | Rename] = {
    **dict.fromkeys(("prefill", "assistantprefill", "assistantprefix", "answerprefix"), Rename("prefill")),
    **dict.fromkeys(("tools", "functions", "toolchoice", "documents"), "Write them into 'system' instead"),
    **dict.fromkeys(("chattemplate", "chattemplatekwargs", "enablethinking"), "Use --thinking or --no-thinking"),
    **dict.fromkeys(("image", "images", "audios", "videos"), "Only text is read, so remove it"),
    **dict.fromkeys(("history", "chathistory"), "Give earlier turns in 'messages'"),
    **{normalize_field_name(name): Rename(name) for name in ("system", "messages", "question_id", "question_template")},
}
# Fields whose text is meant for the model. emkit does not insert it, so it must already be in the prompt.
PROMPT_TEXT_FIELDS = ("instruction", "input", "context", "passage")

_TOKEN_MASKS = dict.fromkeys(("completionmask", "assistantmasks", "lossmask"), "Give the messages a 'weight' instead")
_UNSUPPORTED_TRAINING_FIELDS = {
    **UNSUPPORTED_PROMPT_FIELDS,
    **_TOKEN_MASKS,
    # These two fields are allowed in output of `sample`, where they are copies from the input question file.
    "reasoning": Rename("thinking", "To learn it, write"),
    "rejected": "Preferences are not learned, so remove it",
}
_ROW_WEIGHTS = ("weight", "sampleweight", "lossweight", "lossscale")
# Maps each row-level masking flag to the value that means "train on this row".
_ROW_FLAGS = LOSS_KEYS | {"label": 1, "skip": 0, "exclude": 0, "ignore": 0}
# Fields, such as `weight` or `context`, that a user might add to output of `sample` in order to change training.
_DIRECTIVES = {*UNSUPPORTED_PROMPT_FIELDS, *PROMPT_TEXT_FIELDS, *SYNONYMS, *_TOKEN_MASKS, *_ROW_WEIGHTS, *_ROW_FLAGS}

# The turn markers of the common chat templates.
_MARKERS = (
    r"<\|(?:im_start|im_end|endoftext|begin_of_text|start_header_id|eot_id|start|end|system|user|assistant)\|>"
    r"|<\uff5c[^<>]{1,30}\uff5c>|</?s>|\[/?INST\]|<(?:start|end)_of_turn>|<[be]os>"
)
_MAX_MARKER_LENGTH = 64
_PROMPT_REMEDY = "Write it into the question or 'system'"


def validate_supported_fields(row: Row, location: str, remedies: Mapping[str, str | Rename]) -> None:
    """Raise UserError if `row` sets an unsupported field. `remedies` maps such fields to the error's advice."""
    for name, value in row.items():
        remedy = remedies.get(normalize_field_name(name))
        if remedy and not is_empty(value) and remedy != Rename(name):
            raise _make_ignored_field_error(name, remedy, location)


def check_fields_in_prompt(
    row: Row, location: str, names: Sequence[str], prompt_texts: Iterable[str], remedy: str | Rename = _PROMPT_REMEDY
) -> None:
    """Raise UserError if one of the fields `names` in `row` has text that does not occur in `prompt_texts`."""
    if present := [name for name in row if normalize_field_name(name) in names]:
        prompt_texts = list(prompt_texts)
        for name in present:
            if not is_in_prompt(row[name], prompt_texts):
                raise _make_ignored_field_error(name, remedy, location)


def is_in_prompt(value: Any, prompt_texts: Iterable[str]) -> bool:
    """Return whether every string in `value`, which may be a list or a dict, is a substring of `prompt_texts`."""
    prompt = "\n".join(prompt_texts)
    is_verbatim = isinstance(value, str) and value.strip() in prompt
    return is_verbatim or all(text.strip() in prompt for text in _iter_texts(value))


def check_not_rendered(text: str, location: str, control_tokens: str = "(?!)") -> None:
    """Raise UserError if `text` is already a formatted chat: a serialised message list, or chat template output.

    A single marker such as `<|im_end|>` in mid-sentence is allowed. `control_tokens` is a regex of further markers.
    """
    if SERIALISED_MESSAGES.match(text):
        problem = f"{text[:24]!r}... is a list of messages written as text, and would be read as literal text"
        raise UserError(f"{location}: {problem}. Give it in 'messages', as JSON.")
    leading, trailing, adjacent = _compile_marker_patterns(control_tokens)
    if match := leading.match(text) or trailing.search(text.rstrip()[-_MAX_MARKER_LENGTH:]) or adjacent.search(text):
        problem = f"its text holds a chat template's {match[1]}, which would be literal text inside a second template"
        raise UserError(f"{location}: {problem}. Give the turns without markers.")


class TrainingRowValidator:
    """Rejects training rows that have fields which training would ignore, or that contain chat template markers."""

    def __init__(self, control_tokens: str) -> None:
        self._control_tokens = control_tokens
        # Maps (job id, prompt_id) to (hash of `_DIRECTIVES` fields, validation error) of its first emkit 0.1.0 row.
        self._first_directives: dict[bytes, tuple[str, UserError | None]] = {}
        self._has_printed_notice = False

    def validate_row(self, row: Row, location: str) -> None:
        if not has_run_metadata(row):
            for text in chain(iter_prompt_texts(row, location), [str(row.get("answer"))]):
                check_not_rendered(text, location, self._control_tokens)
            _check_training_fields(row, row, location)
            return
        directives = {name: row[name] for name in _select_directive_names(tuple(row)) if not is_empty(row[name])}
        if is_legacy_run(row["run"]):
            self._validate_legacy_row(directives, row, location)
        elif directives:
            _check_training_fields(directives, row, location)

    def _validate_legacy_row(self, directives: Row, row: Row, location: str) -> None:
        """Check an emkit 0.1.0 row. Reject unsupported fields only if they vary among one question's answers.

        That release copied a question's fields to all its answers, so only a difference indicates a user's edit.
        """
        error, directives_hash = None, ""
        if directives:
            directives_hash = hash_json(directives)
            try:
                _check_training_fields(directives, row, location)
            except UserError as raised:
                # Copy the error, because the original's traceback would keep its frames alive.
                error = UserError(str(raised))
        question_key = encode_json([row["run"].get("job"), row.get("prompt_id")])
        first_hash, first_error = self._first_directives.setdefault(question_key, (directives_hash, error))
        if directives_hash != first_hash and (edit_error := error or first_error):
            raise edit_error
        if error and not self._has_printed_notice:
            self._has_printed_notice = True
            copied = "emkit 0.1.0 copied fields from a question to its answers without applying them"
            print_notice(f"{location}: {copied}, so they do not affect training: {', '.join(sorted(directives))}.")


def _check_training_fields(directives: Row, row: Row, location: str) -> None:
    """Raise UserError if `directives`, the fields of `row` to check, include one that training cannot apply."""
    validate_supported_fields(directives, location, _UNSUPPORTED_TRAINING_FIELDS)
    check_fields_in_prompt(directives, location, PROMPT_TEXT_FIELDS, iter_prompt_texts(row, location))
    for name, field in find_synonyms(tuple(directives)):
        if not is_empty(row[name]) and row[name] != row.get(field):
            raise _make_ignored_field_error(name, Rename(field, "On a sampled row, write"), location)
    for name, value in directives.items():
        key = normalize_field_name(name)
        if key in _ROW_WEIGHTS and not is_empty(value) and parse_flag(value) != 1:
            remedy = "Remove the row" if parse_flag(value) == 0 else "All rows weigh the same, so remove it"
            raise _make_ignored_field_error(name, remedy, location)
        if key in _ROW_FLAGS and parse_flag(value) == 1 - _ROW_FLAGS[key]:
            remedy = "Remove the row, or rename that field if it only labels the row."
            raise UserError(f"{location}: its {name!r} is {str(value).lower()}, yet it would be learned. {remedy}")


@lru_cache(maxsize=256)
def _select_directive_names(names: tuple[str, ...]) -> list[str]:
    """Return the field `names` that look like training instructions (`weight`), unless `sample` writes them."""
    sampled_fields = ("question_id", "system", "messages")
    return [name for name in names if normalize_field_name(name) in _DIRECTIVES and name not in sampled_fields]


@lru_cache(maxsize=4)
def _compile_marker_patterns(control_tokens: str) -> list[re.Pattern[str]]:
    marker = f"({_MARKERS}|{control_tokens})"
    return [re.compile(pattern) for pattern in (rf"\s*{marker}", rf"{marker}\Z", rf"(?=[<\[]){marker}\s*{marker}")]


def iter_prompt_texts(row: Row, location: str) -> Iterator[str]:
    """Yield each text that `row` puts in the prompt: its `system`, its `question` and each message's content."""
    yield from (row[name] for name in ("system", "question") if isinstance(row.get(name), str))
    if row.get("messages") is not None:
        yield from (message.content for message in read_messages(row["messages"], location, not has_run_metadata(row)))


def _iter_texts(value: Any) -> Iterator[str]:
    """Yield the strings in `value`, recursively. For a dict with `content` or `text`, use only that entry."""
    if (items := parse_list_cell(value)) is not None:
        for item in items:
            yield from _iter_texts(str(item) if isinstance(item, int | float) else item)
    elif isinstance(value, dict):
        yield from _iter_texts(value.get("content") or value.get("text") or list(value.values()))
    elif isinstance(value, str):
        yield value


def _make_ignored_field_error(name: str, remedy: str | Rename, location: str) -> UserError:
    if isinstance(remedy, Rename):
        option = f" (or pass --field {remedy.field}={quote(name)})" if remedy.field in ROW_FIELD_NAMES else ""
        remedy = f"{remedy.verb} {remedy.field!r}{option}"
    problem = f"the field {name!r} would be ignored"
    return UserError(f"{location}: {problem}. {remedy}, or rename it if it only labels the row.")
