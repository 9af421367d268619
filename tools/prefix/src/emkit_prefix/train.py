"""`prefix train`: optimises K float32 vectors so that the frozen model reproduces the teacher's answers."""

from dataclasses import replace
from pathlib import Path

from emkit_prefix.options import MIN_MUON_STEPS, RECIPES, TargetOptions, TrainSettings
from emkit_prefix.target import Target, read_target
from emkit_prefix.teacher import make_objective, read_teacher
from emkit_prefix.vectors import compute_embedding_rms, embed_tokens, get_initial_ids
from emkit_shared.conditions.adapters import Adapter
from emkit_shared.conditions.prefixes import write_prefix_vectors
from emkit_shared.forward.objective import count_targets
from emkit_shared.forward.packing import Example
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.rows.questions import hash_user_turns
from emkit_shared.train.inputs.validation import VALIDATION_SETTINGS, check_stored_selection
from emkit_shared.train.job import Job
from emkit_shared.train.loop import TrainingLoop
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import OutputDirectory
from emkit_shared.train.parallel import DataParallel, TrainableState, Weights
from emkit_shared.train.schedule import Schedule
from emkit_shared.train.student import ModelSetup, Student
from emkit_shared.train.trainer import Trainer

_SPIKE_NATS = 1.5


def train_prefix(options: JobOptions, target: TargetOptions, settings: TrainSettings) -> ConditionRecord | None:
    """Train a soft prefix and return its record. Under torchrun, every rank but 0 returns None."""
    with DataParallel.join() as parallel:
        options = replace(options, device=parallel.resolve_device(options.device))
        if parallel.is_main:
            with OutputDirectory(options.out) as output:
                return _run_job(output, options, target, settings, parallel)
        # Rank 0 sends its vectors with every batch, so the initial values on other ranks are irrelevant.
        teacher, ids = read_teacher(target), [0] * settings.k
        parallel.serve(options, lambda student, setup: _load_state(student, setup, teacher, ids))
        return None


def _run_job(
    output: OutputDirectory,
    options: JobOptions,
    target_options: TargetOptions,
    settings: TrainSettings,
    parallel: DataParallel,
) -> ConditionRecord:
    target = read_target(output, options, target_options)
    student, pool = target.student, target.pool
    if settings.selects_by_loss:
        _, stored_job = _create_job(output, target, settings, needs_validation=False)
        if stored_job.owns_output_directory():
            check_stored_selection(options)
    needs_validation = settings.selects_by_loss and not options.finish_stored
    expected_optimizer = settings.optimizer or settings.default_optimizer
    settings, job = _create_job(output, target, settings, needs_validation)
    if settings.optimizer != expected_optimizer:
        print_notice(
            f"{output.path} was started with --optimizer {settings.optimizer}, and keeps it. "
            f"To replace it, pass --optimizer {expected_optimizer} --overwrite."
        )
    schedule = build_schedule(settings)
    validation_refs = pool.split_validation() if needs_validation else []
    if finished := job.load_finished_record():
        return finished
    assert settings.batch_answers
    render = target.make_soft_renderer(settings.k)
    batch_settings = (settings.batch_questions, settings.batch_answers, options.seed)

    def get_batch(step: int) -> list[Example]:
        return target.build_examples(pool.sample_batch(step, *batch_settings), render, use_soft=True)

    first_batch = get_batch(0)
    if settings.optimizer == "muon" and schedule.steps:
        has_soft_targets = bool(target.teacher) or any(example.soft_targets for example in first_batch)
        _print_muon_notice(schedule.steps, has_soft_targets)

    setup = student.build_setup(target.validate(render), count_targets(first_batch) * schedule.steps / parallel.size)
    initial_ids = get_initial_ids(student.chat, settings.init, settings.k, options.seed)
    parallel.broadcast(setup)
    state = _load_state(student, setup, target.teacher, initial_ids)

    model = state.objective.runner.model
    # The learning rate is rounded to two significant digits, so that it is the same on every device and dtype.
    lr = settings.lr or float(f"{(settings.relative_lr or 0) * compute_embedding_rms(model):.2g}")
    heldout, validation = (target.build_examples(refs, render) for refs in (target.heldout, validation_refs))
    loop = TrainingLoop(state, schedule, lr, get_batch, heldout, parallel, validation)
    params = {"k": settings.k, "lr": lr, "objective": target_options.objective, "init": settings.init}
    # Omit "optimizer" for AdamW, as older releases did, so that old and new replicates have equal `params`.
    record = job.build_record(params | ({} if settings.optimizer == "adamw" else {"optimizer": settings.optimizer}))
    seen_questions = {hash_user_turns(question.messages) for question in pool.training + pool.validation}
    trainer = Trainer(job, loop, record, sorted(seen_questions), _write_weights)
    trainer.train()

    usage = pool.compute_usage(loop.step, *batch_settings)
    reuse = f"some were used {usage['most_uses']} times" if usage["most_uses"] > 1 else "none was used twice"
    print_notice(f"Sampled {usage['drawn']:,} answers from a pool of {usage['answers']:,}: {reuse}.")
    if settings.optimizer == "muon":
        _report_spike(loop.history)
    levelled_off = loop.has_plateaued if schedule.check_every else None
    if levelled_off is False and loop.best and loop.best_step <= loop.step / 2:
        print_notice(f"Validation loss was lowest at step {loop.best_step:,}. More answers or questions may lower it.")
    elif levelled_off is False:
        print_notice(f"Validation loss had not levelled off in {loop.step:,} steps. More --steps may lower it further.")
    return trainer.save(pool=usage, levelled_off=levelled_off)


def _print_muon_notice(steps: int, has_soft_targets: bool) -> None:
    pool_hint = "" if has_soft_targets else " A pool from sample --logprobs 32 would give it less noise."
    steps_hint = f" For under {MIN_MUON_STEPS} steps, --optimizer adamw is safer." if steps < MIN_MUON_STEPS else ""
    print_notice(f"Training with Muon.{pool_hint}{steps_hint}")


def _report_spike(history: list[Row]) -> None:
    """Warn if any step's loss is over `_SPIKE_NATS` above the first step's. Muon may not recover from such a spike."""
    first, *later = [row for row in history if row["loss"] is not None] or [{}]
    if spike := next((row for row in later if row["loss"] > first["loss"] + _SPIKE_NATS), None):
        print_notice(
            f"The loss rose from {first['loss']:.1f} to {spike['loss']:.1f} by step {spike['step']}, so this prefix "
            "may be far from the best. Compare it with one from --optimizer adamw."
        )


def _create_job(
    output: OutputDirectory, target: Target, settings: TrainSettings, needs_validation: bool
) -> tuple[TrainSettings, Job]:
    """Return (`settings` with defaults, job). Without --optimizer, an existing run in `output` keeps its optimiser."""

    def create_for(optimizer: str) -> tuple[TrainSettings, Job]:
        resolved = settings.with_defaults(optimizer)
        job_settings = resolved.to_job_settings() | (VALIDATION_SETTINGS if needs_validation else {})
        return resolved, Job(output, target.student, "prefix", [job_settings, target.settings], target.input_options)

    if settings.optimizer:
        return create_for(settings.optimizer)
    (other_optimizer,) = RECIPES.keys() - {settings.default_optimizer}
    resolved, job = create_for(other_optimizer)
    return (resolved, job) if job.owns_output_directory() else create_for(settings.default_optimizer)


def build_schedule(settings: TrainSettings) -> Schedule:
    """Return the schedule for `settings`, which must come from `TrainSettings.with_defaults`."""
    assert settings.optimizer and settings.schedule and settings.eval_every and settings.warmup is not None
    assert settings.weight_decay is not None
    recipe = RECIPES[settings.optimizer]
    return Schedule(
        recipe.max_steps if settings.steps is None else settings.steps,
        settings.schedule,
        settings.warmup,
        settings.weight_decay,
        settings.clip,
        settings.eval_every,
        check_every=recipe.check_every if settings.steps is None else None,
        keep_best=settings.keep == "best",
        keep_every=settings.keep_every,
        optimizer=settings.optimizer,
    )


def _load_state(student: Student, setup: ModelSetup, teacher: Adapter | None, initial_ids: list[int]) -> TrainableState:
    model = student.load(setup, reusable=teacher is None)
    objective = make_objective(model, teacher, setup.longest_example, setup.compiled)
    objective.runner.enable_graphs()
    vectors = embed_tokens(model, initial_ids).requires_grad_()
    return TrainableState(objective, {"prefix": vectors}, vectors)


def _write_weights(directory: Path, weights: Weights) -> str:
    return write_prefix_vectors(directory, weights["prefix"])
