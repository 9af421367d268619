"""Prepare a job for the selected backend, importing torch only if that backend needs it."""

from functools import partial
from pathlib import Path

from emkit_sample.plan import Plan, RowSampler
from emkit_sample.questions import Questions
from emkit_sample.settings import Execution, Sampling
from emkit_shared.model.options import ModelOptions
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.startup import import_model_libraries
from emkit_shared.rows.conditions import LocatedRecord
from emkit_shared.rows.reader import read_rows


def prepare_job(
    files: tuple[Path, ...], records: list[LocatedRecord], model: ModelOptions, sampling: Sampling, execution: Execution
) -> tuple[Plan, RowSampler]:
    """Build a job from the question `files` and condition `records`. Return it and a function that samples its rows."""
    questions = Questions(read_rows(files, as_questions=True), sampling)
    if sampling.backend == "chat":
        from emkit_sample.chat.backend import sample_chat_rows
        from emkit_sample.chat.job import ChatJob

        chat_job = ChatJob(questions, records, model, sampling, execution.server_url or "")
        return chat_job, partial(sample_chat_rows, chat_job, execution)
    import_model_libraries()
    from emkit_sample.answers import sample_rows
    from emkit_sample.job import SamplingJob
    from emkit_shared.conditions.condition import load_conditions
    from emkit_shared.model.distributed.process_group import is_under_torchrun

    if is_under_torchrun() and execution.shard == (0, 1):
        raise UserError("Under torchrun, every process would do the whole job. Use --shard, or --backend vllm.")
    compare_weights = not execution.dry_run and sampling.backend != "server"
    source, conditions = load_conditions(records, model, compare_weights=compare_weights)
    if source.quantize and sampling.backend != "torch":
        raise UserError("Only --backend torch quantises the weights to 4 bits. Use it, or pass --quantize none.")
    job = SamplingJob(source, conditions, questions, sampling)
    return job, partial(sample_rows, job, execution)
