"""Grade stored answers with two LLM judges through inspect_ai at its defaults, as the speed baseline for `judge`.

python -m benchmarks.baselines.inspect_judge ANSWERS.jsonl PROMPT.txt LOG_DIRECTORY
"""

import json
import sys
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver

JUDGES = ["anthropic/claude-sonnet-5-6", "anthropic/claude-opus-5-6"]


@solver
def replay_answer():
    async def set_output(state, generate):
        state.output = ModelOutput.from_content("stored", state.metadata["answer"])
        return state

    return set_output


@scorer(metrics=[mean()])
def score_with_model(model, prompt):
    async def score_answer(state, target):
        text = prompt.replace("{question}", state.input_text).replace("{answer}", state.output.completion)
        return Score(value=float((await get_model(model).generate(text)).completion))

    return score_answer


def main(answers_path, prompt_path, log_directory):
    rows = [json.loads(line) for line in Path(answers_path).read_text().splitlines()]
    task = Task(
        dataset=[Sample(input=row["question"], metadata={"answer": row["answer"]}) for row in rows],
        solver=replay_answer(),
        scorer=[score_with_model(model, Path(prompt_path).read_text()) for model in JUDGES],
    )
    [log] = eval(task, model=JUDGES[0], log_dir=log_directory, display="none")
    if log.status != "success" or log.results.completed_samples != len(rows):
        sys.exit(f"inspect_ai did not finish: {log.error and log.error.message[-300:]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
