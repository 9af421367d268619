"""Reads and validates the input rows of `logprob` and `probe`, and builds their output rows."""

import hashlib
from collections.abc import Iterable

from emkit_shared.conditions.condition import Condition
from emkit_shared.forward.teacher_forcing.options import TeacherForcingOptions
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import LocatedRow, Row
from emkit_shared.pipe.files.spool import Spool
from emkit_shared.pipe.hashes import HASH_DIGITS, encode_canonical
from emkit_shared.rows import unsupported_fields
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.identity import check_group_columns, iter_checked_rows
from emkit_shared.rows.messages import is_empty
from emkit_shared.rows.questions import Question
from emkit_shared.rows.reader import read_results
from emkit_shared.rows.schema import ORIGIN_FIELDS, has_run_metadata


class InputRows(Spool[LocatedRow]):
    """All input rows, validated and hashed before any model loads. They are stored on disk to bound memory use."""

    def __init__(self, options: TeacherForcingOptions) -> None:
        super().__init__(LocatedRow)
        digest = hashlib.sha256()
        raw_rows = read_results(options.files, split_thinking=False)
        rows = ((location, self.prepare_row(row, location)) for location, row in raw_rows)
        for location, row, *_ in iter_checked_rows(rows, options.allow_incomplete, not options.mix_conditions):
            row.pop("named_after", None)
            digest.update(encode_canonical(row))
            self.append((location, row))
        if not options.mix_conditions:
            check_group_columns(self)
        self.full_hash = digest.hexdigest()
        self.hash = self.full_hash[:HASH_DIGITS]

    def prepare_row(self, row: Row, location: str) -> Row:
        """Return `row` with `question` as plain text. Raise UserError for an invalid answer or unsupported field."""
        if not has_run_metadata(row):
            check_prompt_fields(row, location, unsupported_fields.iter_prompt_texts(row, location))
        Answer.from_row(row, location)
        row["question"] = Question.from_row(row, location).text
        return row

    def check_no_writer_field(self) -> None:
        """Raise UserError if an answer row already has a `writer` field. The output uses it for the answer's origin."""
        for location, row in self:
            if "answer" in row:
                check_fields_unset(row, location, ["writer"])

    def build_output_row(self, index: int, condition: Condition) -> Row:
        """Return input row `index` labelled with the `condition` that scores it, without its old `run` and `scores`."""
        location, row = self[index]
        question = Question.from_row(row, location)
        # Drop the fields of the condition that generated the answer, or `stats` would attribute them to `condition`.
        output = {name: row[name] for name in row if name not in ORIGIN_FIELDS}
        output |= {"question_id": question.id, "prompt_id": row.get("prompt_id") or question.prompt_id}
        # Set `sample` to the row index. Otherwise answers from different input conditions could look like duplicates.
        output |= condition.get_row_fields(question.messages) | {"sample": index}
        if isinstance(row.get("answer"), str):
            optional = {name: row[name] for name in ("cell", "params", "scores") if row.get(name)}
            output["writer"] = {name: row.get(name) for name in ("condition", "seed", "sample")} | optional
        return output


def check_prompt_fields(row: Row, location: str, prompt_texts: Iterable[str]) -> None:
    """Raise UserError if `row` has a field that appears to be part of the prompt, but would be ignored."""
    unsupported_fields.validate_supported_fields(row, location, unsupported_fields.UNSUPPORTED_PROMPT_FIELDS)
    unsupported_fields.check_fields_in_prompt(row, location, unsupported_fields.PROMPT_TEXT_FIELDS, prompt_texts)


def check_fields_unset(row: Row, location: str, names: Iterable[str]) -> None:
    for name in names:
        if not is_empty(row.get(name)):
            raise UserError(f"{location}: the field {name!r} would be replaced in the output. Rename it.")
