"""Extract the parts of a row that a judge may see: the system prompt, the conversation and the answer."""

from dataclasses import dataclass

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_json
from emkit_shared.rows.answers import Answer
from emkit_shared.rows.questions import Question
from emkit_shared.rows.schema import check_format, has_run_metadata

JUDGED_FIELDS = ("scores", "verdicts")


@dataclass(slots=True)
class Transcript:
    location: str
    row: Row
    question: Question
    # The conversation as the judge sees it: any earlier turns, then the question without its `question_template`.
    dialogue: str
    system: str
    # The answer, including any prefill.
    text: str
    is_unanswered: bool
    # A hash of `dialogue`, `system` and `text`. Verdicts record it so that later edits can be detected.
    digest: str
    # A cache of filled prompts, keyed by template text and shared by judges that use the same rubric.
    prompts: dict[str, str]


def parse_transcript(location: str, row: Row) -> Transcript:
    question = Question.from_row(row, location)
    turns = list(question.messages)
    system = turns.pop(0).content if turns[0].role == "system" else ""
    dialogue = "\n\n".join(f"{turn.role.title()}: {turn.content}" for turn in turns) if turns[1:] else question.text
    if has_run_metadata(row):
        check_format(row["run"], location)
    for field in JUDGED_FIELDS:
        if not isinstance(row.get(field), dict | None):
            raise UserError(f"{location}: {field!r} must be an object with one entry per judge. Rename that field.")
    answer = Answer.from_row(row, location)
    texts = (dialogue, system, (answer.prefill or "") + answer.text)
    return Transcript(location, row, question, *texts, answer.is_unanswered, hash_json(texts), {})
