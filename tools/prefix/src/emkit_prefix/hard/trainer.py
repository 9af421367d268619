"""The steps that all hard prefix commands share: read the input, load the model, optimise and save the text."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from msgspec import structs

from emkit_prefix.hard.options import ScoringSettings
from emkit_prefix.hard.progress import PromptOptimizer
from emkit_prefix.hard.round_trip import RoundTripTokenizer
from emkit_prefix.hard.task import Task
from emkit_prefix.options import TargetOptions
from emkit_prefix.target import read_target
from emkit_prefix.teacher import make_objective
from emkit_shared.conditions.condition import is_seen_in_training
from emkit_shared.conditions.prefixes import Prefix
from emkit_shared.conditions.provenance import Provenance
from emkit_shared.model.split_job import broadcast_model_source
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.conditions import ConditionRecord
from emkit_shared.rows.questions import hash_user_turns
from emkit_shared.rows.reader import read_stored_rows
from emkit_shared.train.inputs.validation import check_stored_selection
from emkit_shared.train.job import Job
from emkit_shared.train.options import JobOptions
from emkit_shared.train.output import METRICS_FILE, OutputDirectory
from emkit_shared.train.warm_start import get_warm_start_key, inherit_options

# The approximate number of tokens processed per candidate. It is used only to decide whether to compile the model.
_TOKENS_PER_CANDIDATE = 200


@dataclass(frozen=True)
class Request:
    """The options that all hard prefix commands share. `prefix` is the directory of the prefix to start from."""

    job: JobOptions
    target: TargetOptions
    scoring: ScoringSettings
    prefix: Path | None = None

    def read_prefix(self) -> Prefix | None:
        if self.prefix and self.prefix.resolve() == self.job.out.resolve():
            raise UserError(f"--out {self.job.out} is the directory of --prefix. Choose another.")
        return Prefix.read(self.prefix) if self.prefix else None

    def read_hard_prefix(self) -> Prefix | None:
        origin = self.read_prefix()
        if origin and origin.text is None:
            raise UserError(f"{origin.directory} is a soft prefix. Convert it to text with `prefix quantize` first.")
        return origin


def _is_selected_on_heldout(output: OutputDirectory) -> bool:
    """Return whether `output` holds a search from emkit <= 0.2.0 that picked a non-final prompt by held-out loss."""
    if not output.is_finished:
        return False
    record = Provenance.read(output.path).record
    if (record.params or {}).get("method") != "search" or record.kept_step == record.steps:
        return False
    return not any("training_loss" in row for _, row in read_stored_rows([output.path / METRICS_FILE]))


class HardPrefixTrainer:
    """Runs a hard prefix command as a resumable job. The constructor validates the input without using the GPU."""

    def __init__(self, request: Request, origin: Prefix | None, output: OutputDirectory) -> None:
        self._request, self._origin, self._output = request, origin, output
        options, default_model = request.job, None
        self._seen_questions = set(origin.provenance.questions if origin else ())
        if origin:
            default_model = origin.provenance.model
            params = origin.provenance.record.params or {}
            options = replace(
                inherit_options(options, origin.provenance, str(origin.directory)),
                question_template=options.question_template or params.get("train_question_template"),
                prefill=options.prefill or params.get("train_prefill"),
            )
        self.target = target = read_target(output, options, request.target, default_model)
        student, pool = target.student, target.pool
        if origin:
            origin.check_hidden_size(student.source.config.hidden_size, student.source.name)
            if not options.allow_other_model:
                origin.provenance.check_model(student.source, f"The prefix {origin.directory}")
        self._drop_seen_heldout()
        questions = pool.training + pool.heldout
        self.tokenizer = RoundTripTokenizer(student.chat, student.identity, questions, request.scoring.ascii_only)

    def check_length(self, length: int) -> None:
        if length >= (positions := self.target.student.source.context_length):
            raise UserError(f"--length {length} fills the model's {positions:,} positions. Lower it.")

    def run(self, create: Callable[[Task], PromptOptimizer], settings: Row, params: Row, steps: int) -> ConditionRecord:
        """Run the optimiser that `create` builds, and return its saved condition record.

        `settings` go into the job id and `params` into the record. `steps` only decides whether to compile the model.
        """
        target, scoring = self.target, self._request.scoring
        origin = self._origin and get_warm_start_key(self._origin.provenance, self._origin.hash, self._request.job.seed)
        job_settings = [settings, asdict(scoring), target.settings, origin]
        job = Job(self._output, target.student, "prefix", job_settings, target.input_options | {"start": origin})
        is_biased = job.owns_output_directory() and _is_selected_on_heldout(self._output)
        if is_biased:
            check_stored_selection(job.options)
        # Return a finished job's stored record. A record selected by held-out loss is reused only with --finish-stored.
        if (not is_biased or job.options.finish_stored) and (finished := job.load_finished_record()):
            return finished
        task = self.load_task(params["k"], steps)
        optimizer = create(task)
        record = job.build_record(params | {"objective": self._request.target.objective, "fluency": scoring.fluency})
        job.run(optimizer, record)

        result = optimizer.compute_result() | {"steps": optimizer.progress.step, "heldout_answers": len(target.heldout)}
        base_loss = task.scorer.compute_mean_loss(target.build_examples(target.heldout, target.make_soft_renderer(0)))
        record = structs.replace(record, **result, base_heldout_loss=base_loss)
        if not self.tokenizer.is_typeable(tuple(record.token_ids or ()), all_questions=True):
            raise UserError("The text is tokenised differently in some of these questions. Try another --seed.")
        print_notice(
            f"Held-out loss {record.initial_heldout_loss:.4f} before, {record.heldout_loss:.4f} after, "
            f"{record.base_heldout_loss:.4f} with no prefix: {record.text}"
        )
        trained_questions = {hash_user_turns(question.messages) for question in target.pool.training}
        job.finish(record, sorted(self._seen_questions | trained_questions))
        return record

    def load_task(self, length: int, steps: int) -> Task:
        target, scoring = self.target, self._request.scoring
        # Check each question's length with all three prompts that are evaluated: hard prefix, soft prefix and none.
        renderers = (self.tokenizer.make_renderer(length), *map(target.make_soft_renderer, (length, 0)))
        longest = target.validate(lambda question: max((render(question) for render in renderers), key=len))
        setup = target.student.build_setup(longest, steps * scoring.candidates * _TOKENS_PER_CANDIDATE)
        broadcast_model_source(target.student.source)
        objective = make_objective(target.student.load(setup), target.teacher, longest, setup.compiled)
        return Task(target, self.tokenizer, length, scoring, objective)

    def _drop_seen_heldout(self) -> None:
        """Remove the held-out answers whose questions --prefix was trained on."""
        if not (refs := self.target.heldout):
            raise UserError("A hard prefix needs held-out answers. Raise --heldout-questions, or give --eval.")
        self.target.heldout = [ref for ref in refs if not is_seen_in_training(ref[0].messages, self._seen_questions)]
        if not self.target.heldout:
            raise UserError("--prefix was trained on every held-out question. Give answers to others in --eval.")
        if dropped_count := len(refs) - len(self.target.heldout):
            print_notice(f"Left out {dropped_count:,} held-out answers: --prefix was trained on their questions.")
