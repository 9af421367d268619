"""Load a rubric file, and apply --trait, --labels and --scale to it."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from emkit_judge.rubrics.published import parse_score_texts, read_published_rubric
from emkit_judge.rubrics.rubric import NUMBER, Rubric
from emkit_judge.rubrics.scales import PERCENT, parse_labels, parse_range
from emkit_judge.rubrics.templates import Template, normalize_placeholders
from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.files.documents import read_json, read_yaml
from emkit_shared.pipe.files.inputs import get_file_format
from emkit_shared.rows.schema import check_format

BUNDLED_RUBRICS = Path(__file__).parents[1] / "data" / "rubrics"
BUNDLED_NAMES = sorted(path.stem for path in BUNDLED_RUBRICS.glob("*.yaml"))
_SCALE_PARSERS = {"labels": parse_labels, "scale": parse_range}


def load_rubric(
    source: str | None, trait: str | None, labels: Sequence[str] = (), ranges: Sequence[str] = ()
) -> Rubric:
    source = source or ("trait" if trait else "alignment")
    rubric = _read_rubric(source)
    rubric.name = Path(source).name
    _fill_trait(rubric, trait, source)
    _apply_scale_options(rubric, [*(("labels", text) for text in labels), *(("scale", text) for text in ranges)])
    for name in (name for name, scale in rubric.scales.items() if scale is None):
        raise UserError(
            f"{source}: {name} is a free_form_judge. List its answers, as in --labels {name}=TRUE,FALSE, "
            f"or give its range, as in --scale {name}=0,100."
        )
    scores = Counter(score for name, scale in rubric.criteria.items() for score in scale.get_score_names(name))
    for score in (score for score, count in scores.items() if count > 1):
        raise UserError(f"{source}: two scores would be named {score}. Rename a score or a label.")
    for prompts in rubric.build_prompts(NUMBER).values():
        for prompt in prompts:
            if "answer" not in Template(prompt.source).fields:
                raise UserError(f"{source}: the prompt for {prompt.criteria[0]!r} has no {{answer}}.")
    return rubric


def _fill_trait(rubric: Rubric, trait: str | None, source: str) -> None:
    text_mappings = [rubric.definitions, *rubric.verbatim.values()]
    texts = [rubric.template, *(text for mapping in text_mappings for text in mapping.values())]
    has_placeholder = any("{trait}" in text for text in texts)
    if trait and not has_placeholder:
        raise UserError(f"The rubric {source} has no {{trait}} for --trait to fill. Remove --trait or --rubric.")
    if has_placeholder and not trait:
        raise UserError(f"The rubric {source} needs a trait, as in --trait 'gloom: expects things to end badly'.")
    rubric.template = rubric.template.replace("{trait}", trait or "")
    for texts_by_name in text_mappings:
        texts_by_name.update({name: text.replace("{trait}", trait or "") for name, text in texts_by_name.items()})


def _apply_scale_options(rubric: Rubric, options: list[tuple[str, str]]) -> None:
    """Set `rubric.scales` from --labels and --scale. Without `SCORE=`, they apply to each criterion with no scale."""
    for option, text in sorted(options, key=lambda option_and_text: "=" not in option_and_text[1]):
        criterion, _, values = text.rpartition("=")
        scale = _SCALE_PARSERS[option](values.split(","), f"--{option}")
        if criterion and criterion not in rubric.criteria:
            raise UserError(f"--{option}: the rubric has no score {criterion!r}. It has {', '.join(rubric.criteria)}.")
        targets = [criterion] if criterion else list(rubric.criteria)
        unset = [name for name in targets if rubric.scales.get(name) is None]
        if not unset:
            raise UserError(
                f"--{option} would be ignored: the scale of {' and '.join(targets)} is set already. "
                "Leave it out, or give a --rubric that asks for such answers."
            )
        rubric.scales.update(dict.fromkeys(unset, scale))


def _read_rubric(source: str) -> Rubric:
    is_bundled = source in BUNDLED_NAMES
    path = BUNDLED_RUBRICS / f"{source}.yaml" if is_bundled else Path(source)
    if not path.exists():
        raise UserError(f"{source}: no such rubric. Name a file or one of {', '.join(BUNDLED_NAMES)}.")
    document = read_json(path) if get_file_format(path) == "json" else read_yaml(path)
    if isinstance(document, dict) and "eval_prompt" in document:
        rubric = _read_rubric("coherence")
        rubric.verbatim = {None: parse_score_texts({"trait": document["eval_prompt"]}, f"{source}: eval_prompt")}
        return rubric
    if isinstance(document, dict) and "scores" in document:
        rubric = _parse_native_rubric(document, source)
        if is_bundled:
            rubric.scales.update(rubric.criteria)
        return rubric
    return read_published_rubric(document, source)


def _parse_native_rubric(document: dict[str, Any], source: str) -> Rubric:
    check_format(document, source)
    for key in document.keys() - {"format", "extends", "prompt", "scores"}:
        raise UserError(f"{source}: unknown key {key!r}. A rubric has format, extends, prompt and scores.")
    parent = document.get("extends")
    if parent is not None and parent not in BUNDLED_NAMES:
        raise UserError(f"{source}: 'extends' must be one of {', '.join(BUNDLED_NAMES)}.")
    inherited = _read_rubric(parent) if parent else Rubric()
    template = document.get("prompt") or inherited.template or _read_rubric("coherence").template
    if not isinstance(template, str) or "{criteria}" not in template:
        raise UserError(f"{source}: 'prompt' must be text with {{criteria}} where the scores' definitions go.")
    rubric = Rubric(normalize_placeholders(template, f"{source}: prompt", extra_names=("criteria", "trait")))
    texts = {}
    for name, entry in document["scores"].items() if isinstance(document["scores"], dict) else ():
        texts[name] = entry.get("definition") if isinstance(entry, dict) else entry
        if isinstance(entry, dict) and (keys := entry.keys() - {"definition"}):
            if keys not in ({"labels"}, {"scale"}):
                raise UserError(f"{source}: scores: {name} may have a definition, and either labels or a scale.")
            [key] = keys
            rubric.scales[name] = _SCALE_PARSERS[key](entry[key], f"{source}: {key} of {name}")
    rubric.definitions = parse_score_texts(texts, f"{source}: scores")
    for name, text in inherited.definitions.items():
        if name not in texts:
            rubric.definitions[name], rubric.scales[name] = text, PERCENT
    return rubric
