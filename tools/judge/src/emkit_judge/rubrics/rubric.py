"""A rubric: the criteria to rate, their score ranges or labels, and the prompts that are sent to a judge."""

from dataclasses import astuple, dataclass, field

from emkit_judge.rubrics.scales import PERCENT, Scale
from emkit_shared.pipe.hashes import hash_json

STRUCTURED, NUMBER, LOGPROBS = "structured", "number", "logprobs"

_OR_LABEL = "or a word in capitals where the text above allows one."


@dataclass(frozen=True)
class Prompt:
    source: str
    criteria: tuple[str, ...]


@dataclass
class Rubric:
    # The prompt template of a rubric in emkit's own format. Its {criteria} placeholder is filled from `definitions`.
    template: str = ""
    definitions: dict[str, str] = field(default_factory=dict)
    # Published prompts, which are sent unchanged. Keyed by question id (None for all questions), then by criterion.
    verbatim: dict[str | None, dict[str, str]] = field(default_factory=dict)
    # Allowed values by criterion (default: 0 to 100). None means that the user must pass --labels or --scale.
    scales: dict[str, Scale | None] = field(default_factory=dict)
    name: str = ""

    @property
    def criteria(self) -> dict[str, Scale]:
        names = [*(name for sources in self.verbatim.values() for name in sources), *self.definitions]
        return {name: self.scales.get(name) or PERCENT for name in names}

    def build_prompts(self, method: str) -> dict[str | None, list[Prompt]]:
        """Return the prompts by question id. Only the structured method requests several criteria in one prompt."""
        names = tuple(self.definitions)
        groups = [names] if names and method == STRUCTURED else [(name,) for name in names]
        native_prompts = [Prompt(self._build_prompt_text(group, method), group) for group in groups]
        return {
            question: [*(Prompt(source, (name,)) for name, source in sources.items()), *native_prompts]
            for question, sources in (self.verbatim or {None: {}}).items()
        }

    def compute_digest(self, method: str) -> str:
        prompts = self.build_prompts(method)
        texts = {key or "": sorted((prompt.criteria, prompt.source) for prompt in prompts[key]) for key in prompts}
        scales = {name: astuple(scale) for name, scale in self.criteria.items() if scale != PERCENT}
        return hash_json([texts, scales] if scales else texts)

    def format_prompts(self, method: str) -> str:
        """Return a human-readable listing of the distinct prompts, each under a heading with its criteria."""
        questions: dict[Prompt, list[str]] = {}
        for question, prompts in self.build_prompts(method).items():
            for prompt in prompts:
                questions.setdefault(prompt, []).extend([question] if question else [])
        scales, parts = self.criteria, []
        for prompt, ids in questions.items():
            heading = ", ".join(f"{name} ({scales[name]})" for name in prompt.criteria)
            parts.append(f"# {heading}{' for ' if ids else ''}{', '.join(ids)}\n\n{prompt.source}\n")
        return "\n".join(parts)

    def _build_prompt_text(self, names: tuple[str, ...], method: str) -> str:
        definitions = "\n\n".join(f'Score "{name}": {self.definitions[name]}' for name in names)
        scales = [self.criteria[name] for name in names]
        if method != STRUCTURED:
            instruction = f"Reply with nothing but one {str(scales[0]).split(' ', 1)[1]},"
        else:
            listing = "; ".join(f"{name} is {scale}" for name, scale in zip(names, scales, strict=True))
            values = f"Each value is {scales[0]}," if len(set(scales)) == 1 else f"In it, {listing}. Give such a value,"
            instruction = f"Reply with only a JSON object with the keys {', '.join(names)}. {values}"
        return f"{self.template.replace('{criteria}', definitions)}\n\n{instruction} {_OR_LABEL}"
