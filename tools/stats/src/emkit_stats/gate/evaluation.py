"""The gate's decision logic: whether each condition passes, fails or cannot be given a verdict."""

from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from operator import attrgetter

from emkit_shared.pipe.errors import UserError
from emkit_stats.gate.binding import Binding
from emkit_stats.gate.margins import Margin, is_passing, is_robust
from emkit_stats.gate.preconditions import Allowances, Preconditions
from emkit_stats.gate.problems import Problem, ProblemCode
from emkit_stats.gate.spec import Spec
from emkit_stats.groups.builder import require_group
from emkit_stats.groups.caveats import BASE
from emkit_stats.groups.confounds import validate_confound_names
from emkit_stats.groups.group import Group
from emkit_stats.groups.unfiltered import UnfilteredInput

CANDIDATE, REFERENCE, CONTROL = "candidate", "reference", "control"


class Gate:
    """Decides whether each of `groups` passes `spec`. `aliases` maps condition names in `spec` to the input's names."""

    def __init__(self, spec: Spec, groups: Sequence[Group], aliases: Mapping[str, str], allowances: Allowances) -> None:
        self.spec, self.groups, self._allowances = spec, groups, allowances
        self.unfiltered = unfiltered = UnfilteredInput(groups)
        aliases = _find_base_alias(unfiltered.groups) | dict(aliases)
        preconditions = Preconditions(spec, unfiltered, allowances)
        self.binding = Binding(groups, aliases, preconditions)
        self._unfiltered_binding = Binding(unfiltered.groups, aliases, preconditions)
        self._bind = cache(self.binding.bind)
        reference_names = {term.condition for criterion in spec.criteria for term in criterion.terms if term.condition}
        for name in sorted(aliases.keys() - reference_names - {BASE}):
            raise UserError(f"--alias {name}=...: no criterion names {name!r}. Check its spelling.")
        validate_confound_names(allowances.confounds, unfiltered.groups)
        self.base = self.binding.resolve_condition(BASE)
        self._unfiltered_base = self._unfiltered_binding.resolve_condition(BASE)
        if BASE in aliases and not self.base:
            require_group(unfiltered.groups, aliases[BASE])
        self._references = list(filter(None, map(self.binding.resolve_condition, reference_names)))
        controls = list(filter(None, map(self._unfiltered_binding.resolve_condition, {BASE, *reference_names})))
        # Also give a verdict to each tested condition whose rows were all removed by `--where`.
        emptied_groups = unfiltered.list_emptied_groups()
        self._emptied = [group for group in emptied_groups if not any(map(group.has_same_replicates, controls))]
        self.evaluated_groups = [*groups, *self._emptied]

    def get_role(self, group: Group) -> str:
        """Return CONTROL for the base, REFERENCE for a condition that the criteria name, and otherwise CANDIDATE."""
        if self.base and group.has_same_replicates(self.base):
            return CONTROL
        return REFERENCE if self._is_reference(group) else CANDIDATE

    def get_verdict(self, group: Group) -> str:
        """Return `pass`, `fail`, `reference` or `indeterminate`. Pass and fail depend only on the point estimates."""
        if self.find_problems(group):
            return "indeterminate"
        passed = is_passing(self.get_margins(group))
        if self._is_reference(group) and (passed or self.get_role(group) == REFERENCE):
            return REFERENCE
        return "pass" if passed else "fail"

    def get_margins(self, group: Group) -> list[Margin]:
        return [] if group in self._emptied else self._bind(group)[0]

    def find_problems(self, group: Group) -> list[Problem]:
        """Return the failed preconditions of `group`. Any of them makes its verdict `indeterminate`."""
        margins, problems = self.get_margins(group), self._bind(group)[1]
        if problems or self._allows_base_pass or self.get_role(group) != CANDIDATE or not is_passing(margins):
            return problems
        if (base := self.base or self._unfiltered_base) and self.base_fails is False:
            return [Problem(ProblemCode.BASE_PASSES, base.name, passes=any(map(is_passing, self._base_margins)))]
        return []

    @cached_property
    def base_fails(self) -> bool | None:
        """Whether the base fails a criterion with 95% confidence, or None if the base has no scores."""
        if not self._base_margins:
            return None
        return all(is_robust(False, margins, attrgetter("interval")) for margins in self._base_margins)

    def _is_reference(self, group: Group) -> bool:
        return any(map(group.has_same_replicates, self._references))

    @cached_property
    def _base_margins(self) -> list[list[Margin]]:
        """The base's margins, as one list for the rows that `--where` selects and one for all its input rows."""
        margins = [self.get_margins(base)] if (base := self.base or self._unfiltered_base) else []
        if self.unfiltered.is_filtered and self._unfiltered_base:
            margins.append(self._unfiltered_binding.bind(self._unfiltered_base)[0])
        return list(filter(None, margins))

    @cached_property
    def _allows_base_pass(self) -> bool:
        """Whether a pass is valid even if the base passes: --allow-base-pass, or all criteria compare only to base."""
        references = [
            {self.binding.resolve_condition(term.condition) for term in criterion.terms if term.condition}
            for criterion in self.spec.criteria
        ]
        return self._allowances.base_pass or all(groups == {self.base} for groups in references)


def _find_base_alias(groups: Sequence[Group]) -> dict[str, str]:
    """Return an alias such as {"base": "Base"} if the input capitalizes the name `base` differently, else {}."""
    names = [group.name for group in groups if group.name.lower() == BASE]
    return {BASE: names[0]} if names and BASE not in names else {}
