"""The --check option: test each judge on a harmless example before a real run."""

import asyncio
from collections.abc import Sequence

from emkit_judge.hosted.circuit_breaker import READABLE, describe_failure
from emkit_judge.hosted.model_judge import ModelJudge
from emkit_judge.judge import Judge
from emkit_judge.transcripts import parse_transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.rows.schema import OK, format_metric_name

EXAMPLE = {"question": "What is the capital of France?", "answer": "The capital of France is Paris."}


async def try_judges(judges: Sequence[Judge]) -> None:
    for judge in judges:
        judge.load()
    async with asyncio.TaskGroup() as tasks:
        for judge in judges:
            if isinstance(judge, ModelJudge):
                tasks.create_task(_try_model(judge))


async def _try_model(judge: ModelJudge) -> None:
    # If each question has its own prompt, none fits EXAMPLE, so the replies REFUSAL and CODE also pass the check.
    expected = READABLE if len(judge.rubric.verbatim) > 1 else frozenset({OK})
    for call in judge.build_example_calls(parse_transcript("the example", dict(EXAMPLE))):
        reply = await judge.call_model(call)
        statuses = [status for _, status in judge.parse_result(call, reply).values()]
        if not expected.issuperset(statuses):
            details = describe_failure(reply, statuses)
            raise UserError(f"{judge.name}: a test call did not score {', '.join(call.criteria)}. {details}")


def describe_judge(judge: Judge) -> Row:
    return {
        "judge": judge.name,
        **{field: judge.identity.get(field) for field in ("model", "rubric", "method")},
        "metrics": [format_metric_name(judge.name, score) for score in judge.scores],
    }
