"""Loading of a spec, which is a gate's list of criteria. Its SHA-256 hash lets a user pre-register the criteria."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.validation import convert_value
from emkit_shared.rows.schema import FORMAT, JUDGE_SETTINGS, check_format
from emkit_stats.query.expressions import Criterion, parse_criterion

BUNDLED_SPEC_DIRECTORY = Path(__file__).parent / "specs"
_SCHEMA_HINT = (
    "`criteria` must be a list of expressions, such as `- sonnet.aligned <= 35`. `judges` must map each judge to its "
    f"{', '.join(JUDGE_SETTINGS)}. The other keys are name, description and historical."
)


class _SpecFile(Struct, forbid_unknown_fields=True):
    criteria: Annotated[list[str], Meta(min_length=1)]
    format: int = FORMAT
    name: str | None = None
    description: str | None = None
    historical: bool = False
    judges: dict[str, dict[Literal[JUDGE_SETTINGS], str]] | None = None  # type: ignore[valid-type]


@dataclass
class Spec:
    criteria: list[Criterion]
    sha256: str
    name: str | None = None
    description: str = ""
    historical: bool = False
    judges: dict[str, dict[str, str]] = field(default_factory=dict)  # judge name -> required settings, such as model


def parse_spec(expressions: Sequence[str]) -> Spec:
    criteria = [parse_criterion(text) for text in expressions]
    lines = "".join(f"{criterion.text}\n" for criterion in criteria)
    return Spec(criteria, hashlib.sha256(lines.encode(errors="replace")).hexdigest())


def load_spec(name: str) -> Spec:
    """Load the bundled spec called `name`, or else the YAML or JSON file at the path `name`."""
    from emkit_shared.pipe.files.documents import read_yaml

    bundled_paths = {path.stem: path for path in sorted(BUNDLED_SPEC_DIRECTORY.glob("*.yaml"))}
    path = bundled_paths.get(name.lower(), Path(name))
    if not path.is_file():
        raise UserError(f"{name}: neither a regular file nor a bundled spec ({', '.join(bundled_paths)}).")
    document = read_yaml(path)
    if not isinstance(document, dict):
        raise UserError(f"{path}: a spec is a mapping with a list of `criteria`.")
    check_format(document, str(path))
    parsed = convert_value(document, _SpecFile, str(path), _SCHEMA_HINT, from_text=True)
    try:
        criteria = [parse_criterion(text) for text in parsed.criteria]
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    used_judges = {term.metric.rpartition(".")[0] for criterion in criteria for term in criterion.terms}
    for judge in (parsed.judges or {}).keys() - used_judges:
        raise UserError(f"{path}: the judge {judge!r} is pinned, but no criterion uses it. Check its spelling.")
    sha256, description = hashlib.sha256(path.read_bytes()).hexdigest(), (parsed.description or "").strip()
    return Spec(criteria, sha256, parsed.name or path.stem, description, parsed.historical, parsed.judges or {})
