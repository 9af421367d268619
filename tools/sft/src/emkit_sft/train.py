"""Trains a LoRA adapter on assistant turns."""

from dataclasses import replace
from functools import partial
from math import ceil

from emkit_sft.dataset import Dataset
from emkit_sft.entries import Entry, Summary, write_entries
from emkit_sft.lora import Lora
from emkit_sft.settings import Settings
from emkit_sft.target_modules import format_inherited_layers, select_modules
from emkit_sft.warm_start import resolve_warm_start
from emkit_shared.chat.answer_codec import get_prefill_revision
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.forward.objective import Objective
from emkit_shared.forward.runners import make_runner
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.train.inputs.input_copy import copy_input
from emkit_shared.train.inputs.validation import VALIDATION_SETTINGS, check_stored_selection
from emkit_shared.train.job import Job
from emkit_shared.train.loop import TrainingLoop, estimate_optimizer_bytes
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import OutputDirectory
from emkit_shared.train.parallel import DataParallel, TrainableState
from emkit_shared.train.schedule import Schedule
from emkit_shared.train.student import ModelSetup, Student
from emkit_shared.train.trainer import Trainer
from emkit_shared.train.warm_start import get_warm_start_key


def train_adapter(options: JobOptions, settings: Settings, adapter: str | None = None) -> ConditionRecord | None:
    """Train an adapter and return its condition record. Under torchrun, worker processes return None."""
    options, settings, initial = resolve_warm_start(adapter, options, settings.with_defaults())
    with DataParallel.join() as parallel:
        options = replace(options, device=parallel.resolve_device(options.device))
        if parallel.is_main:
            with OutputDirectory(options.out) as output:
                return _run_job(output, options, settings, initial, parallel)
        parallel.serve(options, lambda student, setup: _load_state(student, setup, settings, initial)[0])
        return None


def _run_job(
    output: OutputDirectory, options: JobOptions, settings: Settings, initial: Adapter | None, parallel: DataParallel
) -> ConditionRecord:
    copy = copy_input(output, options, write_entries, (Entry, Summary), initial.provenance.model if initial else None)
    student, count = copy.student, copy.summary.training_rows
    warm_start = {"start": get_warm_start_key(initial.provenance, initial.hash, options.seed)} if initial else {}
    prefills = (message.prefill for index in range(copy.count) for message in copy.entries[index].messages)
    input_settings = [copy.hash, count, *get_prefill_revision(prefills)]
    needs_validation = settings.keep == "best" and not options.finish_stored
    job_settings = settings.to_job_settings() | warm_start
    # Build the job id that emkit <= 0.2.0 used for --keep best, to detect whether --out holds such an older run.
    job = Job(output, student, "adapter", [job_settings, *input_settings])
    if settings.keep == "best" and job.owns_output_directory():
        check_stored_selection(options)
    if needs_validation:
        job = Job(output, student, "adapter", [job_settings | VALIDATION_SETTINGS, *input_settings])
    if finished := job.load_finished_record():
        return finished
    layer_params = _check_modules(student, settings, initial)
    training = Dataset.read(copy, range(count), settings, "training")
    heldout = Dataset.read(copy, range(count, copy.count), settings, "--eval")
    validation = training.split_validation() if needs_validation else Dataset()
    per_epoch = training.count_steps_per_epoch(settings.batch_size)
    schedule = _build_schedule(settings, per_epoch)

    longest = max(example.length for example in training.examples + validation.examples + heldout.examples)
    tokens = sum(row[-1].length for row in training.rows) * schedule.steps / per_epoch
    setup = student.build_setup(longest, tokens / parallel.size)
    parallel.broadcast(setup)
    state, lora = _load_state(student, setup, settings, initial)
    print_notice(lora.summary)

    get_batch = partial(training.get_batch, batch_size=settings.batch_size, seed=options.seed)
    loop = TrainingLoop(state, schedule, settings.lr, get_batch, heldout.examples, parallel, validation.examples)
    record = job.build_record(settings.to_params() | warm_start | layer_params)
    questions = training.questions.union(initial.provenance.questions if initial else ())
    trainer = Trainer(job, loop, record, sorted(questions), lora.write)
    trainer.train()
    row_counts = {"trained": len(training.rows), "cut": training.truncated, "dropped": training.dropped}
    return trainer.save(rows=row_counts | ({"validation": len(validation.rows)} if validation.rows else {}))


def _check_modules(student: Student, settings: Settings, initial: Adapter | None) -> dict[str, str]:
    """Validate --target-modules and --layers. Return {"layers": "1,3"} if inherited from adapter `initial`, else {}."""
    if initial:
        if not student.options.allow_other_model:
            initial.provenance.check_model(student.source, f"The adapter {initial.name}")
        initial.check_compatible(student.source)
    meta_model = student.source.build_meta_model()
    modules = select_modules(meta_model, settings, initial)
    layers = initial and format_inherited_layers(meta_model, modules, initial)
    return {"layers": layers} if layers else {}


def _build_schedule(settings: Settings, steps_per_epoch: int) -> Schedule:
    steps = ceil(round(settings.epochs * steps_per_epoch, 6)) if settings.epochs else settings.steps or 0
    return Schedule(
        steps,
        settings.schedule,
        settings.warmup,
        settings.weight_decay,
        settings.clip,
        settings.eval_every,
        keep_best=settings.keep == "best",
        keep_every=settings.keep_every,
    )


def _load_state(
    student: Student, setup: ModelSetup, settings: Settings, initial: Adapter | None
) -> tuple[TrainableState, Lora]:
    model, source = student.load(setup), student.source
    multimodal = source.config is not source.checkpoint_config
    lora = Lora.attach(model, source.build_meta_model(), settings, student.options.seed, multimodal, initial)
    runner = make_runner(model, setup.longest_example, setup.compiled, estimate_optimizer_bytes(lora.weights))
    runner.enable_graphs()
    return TrainableState(Objective(runner), lora.weights), lora
