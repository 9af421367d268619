"""Build the judges that the --judges option names."""

import re
from pathlib import Path

from emkit_judge.cache import Cache
from emkit_judge.hosted.catalog import Catalog
from emkit_judge.hosted.costs import Ledger
from emkit_judge.hosted.model_judge import ModelJudge
from emkit_judge.judge import Judge
from emkit_judge.local.classifier_c import MatchJudge
from emkit_judge.local.label_judge import LabelJudge
from emkit_judge.options import JudgeOptions
from emkit_judge.rubrics.loading import load_rubric
from emkit_shared.pipe.errors import UserError


def build_judges(options: JudgeOptions, cache: Cache, ledger: Ledger) -> list[Judge]:
    rubric = load_rubric(options.rubric, options.trait, options.labels, options.scale)
    catalog = Catalog(options.catalog)
    judges: dict[str, Judge] = {}
    for spec in filter(None, map(str.strip, ",".join(options.judges).split(","))):
        name, target = _parse_spec(spec, catalog)
        provider, colon, model_name = target.partition(":")
        if colon and provider == "hf":
            judge: Judge = LabelJudge(name or _derive_name(model_name), model_name, options.judge_device, cache)
        elif colon and provider in catalog.endpoints:
            model = catalog.resolve(provider, model_name)
            judge = ModelJudge(name or _derive_name(model.id), model, rubric, options, cache, ledger)
        elif (path := Path(target).expanduser()).is_file():
            judge = MatchJudge(name or "match", path, options.judge_device, cache)
        else:
            redacted_target = re.sub(r"://.*", "://...", target)  # Hide the URL, which may contain an API key.
            raise UserError(
                f"--judges: {redacted_target!r} is not an alias ({', '.join(catalog.aliases)}), nor PROVIDER:MODEL "
                f"({', '.join([*catalog.endpoints, 'hf'])}), nor a file from `judge fit`."
            )
        if judges.setdefault(judge.name, judge) is not judge:
            raise UserError(f"--judges: two judges are named {judge.name!r}. Rename one, as in NAME=JUDGE.")
    if not judges:
        raise UserError("--judges names no judge.")
    return list(judges.values())


def _parse_spec(spec: str, catalog: Catalog) -> tuple[str | None, str]:
    """Parse a --judges item, `[NAME=]JUDGE`, into (name, judge). An alias is expanded and is the default name."""
    match = re.fullmatch(r"([^=:/]*)=(.*)", spec)
    name, target = (match[1].strip(), match[2].strip()) if match else (None, spec)
    if target in catalog.aliases:
        name = target if name is None else name
        target = catalog.aliases[target]
    if name is not None and not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"--judges: name the judge {name!r} with letters, digits and underscores.")
    return name, target


def _derive_name(model: str) -> str:
    return re.sub(r"\W+", "_", Path(model).name)
