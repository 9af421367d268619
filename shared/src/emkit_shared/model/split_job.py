"""Runs a job on rank 0 under `--split-model`. The other ranks only hold weight shards and send them on request."""

from collections.abc import Callable
from dataclasses import replace

from emkit_shared.model.distributed.process_group import ProcessGroup, is_under_torchrun
from emkit_shared.model.distributed.sharding import join_pending_all_gathers
from emkit_shared.model.loading import check_split_supported
from emkit_shared.model.options import ModelOptions
from emkit_shared.model.source import ModelSource
from emkit_shared.pipe.errors import UserError


def run_on_main_process[Options: ModelOptions](options: Options, job: Callable[[Options], object]) -> None:
    """Run `job(options)` on rank 0. `job` must call `broadcast_model_source` before it loads the model."""
    if not options.split_model:
        if is_under_torchrun():
            raise UserError("Under torchrun this command needs --split-model. Otherwise, run it as one process.")
        job(options)
        return
    with ProcessGroup.join() as group:
        options = replace(options, device=group.resolve_device(options.device))
        if group.is_main:
            job(options)
            join_pending_all_gathers()
        elif message := group.receive():
            source = ModelSource.from_options(options, message["model"])
            source.check_files(message["files"])
            source.load()
            join_pending_all_gathers()
            group.receive()


def broadcast_model_source(source: ModelSource) -> None:
    check_split_supported(source)
    ProcessGroup.get_current().broadcast({"model": source.name, "files": source.files_hash})
