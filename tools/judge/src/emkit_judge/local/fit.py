"""Fit classifier C, and cross-validate it on held-out questions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emkit_judge.local.classifier_c import Classifier, embed_texts, load_classifier, load_encoder
from emkit_judge.local.weights import Weights, find_weights
from emkit_judge.transcripts import Transcript, parse_transcript
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.inputs import check_not_input, get_input_paths
from emkit_shared.pipe.files.jsonl import Row
from emkit_shared.pipe.hashes import hash_file, hash_json
from emkit_shared.pipe.terminal import print_notice
from emkit_shared.rows.differences import describe_differences
from emkit_shared.rows.identity import iter_checked_rows
from emkit_shared.rows.questions import assign_question_families, hash_user_turns
from emkit_shared.rows.reader import read_results
from emkit_shared.rows.schema import FORMAT

FOLDS = 5
CALIBRATION_BINS = 10


@dataclass(frozen=True)
class FitOptions:
    files: Sequence[Path]
    positive: str
    out: Path
    encoder: str
    penalty: float
    judge_device: str
    allow_incomplete: bool
    overwrite: bool


def fit_classifier(options: FitOptions) -> Row:
    out, weights = options.out, find_weights(options.encoder)
    _check_output(out, options.files, weights)
    answers = _read_answers(options.files, options.allow_incomplete)
    counts = Counter(str(answer.row["condition"]) for answer in answers)
    if len(counts) != 2 or options.positive not in counts:
        raise UserError(
            f"`judge fit` needs answers of exactly two conditions, one of them {options.positive!r} (--positive). "
            f"The input has: {', '.join(list(counts)[:12])}. "
            "If another column names them, pass --field condition=COLUMN."
        )
    negative = next(condition for condition in counts if condition != options.positive)
    classes = {"positive": options.positive, "negative": negative}
    class_info = classes | {f"n_{role}": counts[condition] for role, condition in classes.items()}
    groups = _group_questions(answers)
    examples = [(str(answer.row["condition"]), groups[index], answer.text) for index, answer in enumerate(answers)]
    description = {
        "format": FORMAT,
        "encoder": weights.source,
        "encoder_revision": weights.revision,
        "penalty": options.penalty,
        "questions": sorted({hash_user_turns(answer.question.messages) for answer in answers}),
        "examples": hash_json([options.positive, examples]),
    }
    try:
        stored = load_classifier(out) if out.is_file() else None
    except UserError:
        stored = None
    is_same_fit = stored and all(stored.description.get(key, value) == value for key, value in description.items())
    classifier = stored if is_same_fit else None
    if classifier is None and out.exists() and not options.overwrite:
        raise _build_conflict_error(stored, description, out, class_info)
    # Refit if the saved classifier lacks a training-data hash (`examples`). Equal weights then show it is up to date.
    if classifier is None or "examples" not in classifier.description:
        fitted = _train_classifier(answers, groups, weights, options, description | {"report": class_info})
        if classifier is None or not _has_same_weights(classifier, fitted):
            if out.exists() and not options.overwrite:
                raise _build_conflict_error(stored, description, out, class_info)
            classifier = fitted
            classifier.save(out)
    else:
        print_notice(f"{out} is already complete.")
    if options.overwrite:
        out.touch()  # Update the modification time, so that Make treats the file as up to date.
    report = classifier.description["report"]
    print_notice(
        "On held-out questions: accuracy {accuracy:.3f}, calibration error {calibration_error:.3f}, mean C "
        "{mean_c_positive:.3f} for {positive} and {mean_c_negative:.3f} for {negative}.".format(**report)
    )
    return {"classifier": str(out), "hash": hash_file(out), "encoder": weights.id, **report}


def _check_output(out: Path, files: Sequence[Path], encoder: Weights) -> None:
    if out.is_dir():
        raise UserError(f"{out}: a directory. Classifier C is one file, such as {out / 'c.safetensors'}.")
    if out.parent.resolve() == encoder.config.parent.resolve():
        raise UserError(f"{out}: this would modify the encoder's directory. Choose another --out.")
    check_not_input(out, get_input_paths(files))


def _build_conflict_error(stored: Classifier | None, description: Row, out: Path, class_info: Row) -> UserError:
    """Return the error for an `out` file that contains a different fit, or is not a classifier."""
    problem = "it is not a file from `judge fit`"
    if stored:
        settings = {name: description[name] for name in ("encoder", "encoder_revision", "penalty")} | class_info
        differences = describe_differences(stored.description | stored.description["report"], settings)
        problem = f"it was fitted with {differences or 'other questions or answers'}"
    return UserError(f"{out}: {problem}. Choose another --out, or pass --overwrite.")


def _has_same_weights(first: Classifier, second: Classifier) -> bool:
    import numpy as np

    return bool(np.allclose(first.weight, second.weight, atol=1e-4) and np.allclose(first.bias, second.bias, atol=1e-4))


def _train_classifier(
    answers: Sequence[Transcript], groups: list[int], encoder: Weights, options: FitOptions, description: Row
) -> Classifier:
    import numpy as np

    labels = np.array([str(answer.row["condition"]) == options.positive for answer in answers])
    folds = _split_folds(labels, groups)
    embeddings = embed_texts(load_encoder(encoder, options.judge_device), [answer.text for answer in answers])
    held_out = np.empty(len(answers))
    for train, test in folds:
        model = _fit_regression(embeddings[train], labels[train], options.penalty)
        held_out[test] = model.predict_proba(embeddings[test])[:, 1]
    report = description["report"] | {"n_questions": len(set(groups)), "folds": len(folds)}
    report |= _compute_metrics(labels, held_out)
    model = _fit_regression(embeddings, labels, options.penalty)
    return Classifier(np.ascontiguousarray(model.coef_), model.intercept_, description | {"report": report})


def _read_answers(files: Sequence[Path], allow_incomplete: bool) -> list[Transcript]:
    answers = []
    rows = iter_checked_rows(read_results(files), allow_incomplete, one_condition=False)
    for location, row, _, condition_key in rows:
        if condition_key.condition is None:
            raise UserError(f"{location}: no 'condition', which is the answer's class. Pass --field condition=COLUMN.")
        answers.append(parse_transcript(location, row))
    answered = [answer for answer in answers if not answer.is_unanswered]
    if len(answered) < len(answers):
        print_notice(f"Left out {len(answers) - len(answered):,} rows whose answer was withheld, or is only thinking.")
    return answered


def _group_questions(answers: Sequence[Transcript]) -> list[int]:
    indices: dict[str, int] = {}
    families = assign_question_families([answer.question for answer in answers])
    return [indices.setdefault(family, len(indices)) for family in families]


def _split_folds(labels: Any, groups: list[int]) -> list[tuple[Any, Any]]:
    from sklearn.model_selection import GroupKFold

    count = min(FOLDS, len(set(groups)))
    folds = list(GroupKFold(count).split(labels, groups=groups)) if count > 1 else []
    if not folds or any(len(set(labels[train])) < 2 for train, _ in folds):
        raise UserError("Cross-validation needs answers of both conditions to the same two questions, or to more.")
    return folds


def _fit_regression(embeddings: Any, labels: Any, penalty: float) -> Any:
    from sklearn.linear_model import LogisticRegression

    # Balance the class weights, so that C is not biased towards the condition with more answers.
    return LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=1000).fit(embeddings, labels)


def _compute_metrics(labels: Any, predicted: Any) -> Row:
    """Return class-balanced metrics (accuracy, AUC, calibration) of the `predicted` probabilities against `labels`."""
    import numpy as np
    from sklearn.metrics import roc_auc_score

    weight = np.where(labels, 0.5 / labels.sum(), 0.5 / (~labels).sum())
    bins = np.minimum(predicted * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    metrics = {
        "accuracy": weight @ ((predicted >= 0.5) == labels),
        "auc": roc_auc_score(labels, predicted),
        "brier": weight @ (predicted - labels) ** 2,
        "calibration_error": np.abs(np.bincount(bins, weight * (predicted - labels))).sum(),
        "mean_c_positive": predicted[labels].mean(),
        "mean_c_negative": predicted[~labels].mean(),
    }
    return {name: round(float(value), 6) for name, value in metrics.items()}
