"""Reading, filtering and grouping a command's input. Heavy imports are deferred to keep `--help` fast."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from emkit_shared.pipe.errors import UserError
from emkit_shared.pipe.terminal import print_notice
from emkit_stats.table.selection import COHERENT_FROM, MISALIGNED_BELOW, Selection

if TYPE_CHECKING:
    from emkit_stats.groups.group import Group, GroupingOptions
    from emkit_stats.query.metrics import Metric
    from emkit_stats.table.store import Table


@dataclass
class InputOptions:
    """The input files, and the options that filter, relabel and group their rows."""

    files: Sequence[Path]
    where: Sequence[str]
    name_fields: str | None
    split: Sequence[str]
    rename: Sequence[str]
    misaligned_below: float | None
    coherent_from: float | None
    allow_mixed: bool
    allow_incomplete: bool
    cluster: str | None = None
    separate_seeds: bool = False
    metrics: Sequence[str] = ()  # the metric names on the command line; a field with such a name is read as a score
    axis_fields: Sequence[str] = ()  # the fields plotted on a figure's axes, which are never read as metrics

    @property
    def selection(self) -> Selection:
        below = MISALIGNED_BELOW if self.misaligned_below is None else self.misaligned_below
        return Selection(self.where, below, COHERENT_FROM if self.coherent_from is None else self.coherent_from)

    def build_grouping(self, by: Sequence[str]) -> "GroupingOptions":
        from emkit_stats.groups.group import GroupingOptions

        return GroupingOptions(self.cluster, by, self.separate_seeds, self.allow_mixed)

    def load_rows(self, fields: Sequence[str] = (), spool: IO[bytes] | None = None) -> "Table":
        """Return the input rows, relabelled and filtered, with the extra `fields`. Copy their JSON to `spool`."""
        from emkit_stats.query.filtering import apply_filter
        from emkit_stats.query.metrics import add_score_fields, validate_thresholds
        from emkit_stats.query.relabeling import rename_conditions, split_conditions
        from emkit_stats.query.where import parse_where
        from emkit_stats.table.builder import RequiredFields
        from emkit_stats.table.reader import read_table

        where = parse_where(self.where)
        labels = [*filter(None, [self.cluster]), *self.split, *fields]
        table = read_table(self.files, RequiredFields(labels, where.names, spool, self.metrics), self.name_fields)
        table.selection = self.selection
        thresholds = {"aligned": self.misaligned_below, "coherent": self.coherent_from}
        validate_thresholds(table, [score for score, value in thresholds.items() if value is not None])
        add_score_fields(table, [name for name in fields if name not in self.axis_fields])
        if self.split:
            split_conditions(table, self.split)
        if self.rename:
            rename_conditions(table, self._parse_renames(table.get_column("condition").values), self.allow_mixed)
        if self.where:
            apply_filter(table, where)
        for note in table.notes:
            print_notice(note)
        return table

    def load_scored_table(
        self, fields: Sequence[str] = (), spool: IO[bytes] | None = None, allow_partial: bool = False
    ) -> "Table":
        """Return the input rows. Raise UserError if none has a score, or for an unfinished run unless allowed."""
        table = self.load_rows(fields, spool)
        if not table.scores:
            raise UserError(
                next(iter(table.skipped_scores.values()), None)
                or f"{table.files.get(table.selected_rows[0])}: no scores. Pipe the rows through `judge` first. "
                "If they hold a score, pass --metric COLUMN or --field aligned=COLUMN; "
                "if the answers are ratings, --metric answer."
            )
        for column, error in () if self.metrics else table.skipped_scores.items():
            print_notice(f"The column {column} is not read as a metric. {error}")
        if None in table.get_column("question_id").values:
            remedy = "Pass --field question=COLUMN."
            print_notice(f"Rows without a question are one cluster, which gives no interval. {remedy}")
        # Reject an unfinished run: it lacks its last questions, which biases its means.
        if table.partial_conditions and not (allow_partial or self.allow_incomplete):
            raise UserError(
                f"The input is incomplete: {table.incomplete_reasons[min(table.partial_conditions)]}. "
                "Finish the run, or pass --allow-incomplete. To choose rows, give the whole file and --where."
            )
        return table

    def load_groups(self, by: Sequence[str] = (), fields: Sequence[str] = (), **options: Any) -> "list[Group]":
        """Return a group per condition and combination of `by` values. `options` are passed to `load_scored_table`."""
        from emkit_stats.groups.builder import make_groups

        return make_groups(self.load_scored_table([*by, *fields], **options), self.build_grouping(by))

    def load_metrics(
        self, names: Sequence[str], include_derived: bool = False, is_comparison: bool = True, **options: Any
    ) -> "tuple[list[Group], list[Metric]]":
        """Return the groups from `load_groups(**options)` and the metrics in `names`. Print input warnings."""
        from emkit_stats.groups.caveats import print_caveats
        from emkit_stats.query.metrics import select_metrics

        groups = self.load_groups(**options)
        print_caveats(groups, is_comparison)
        return groups, select_metrics(groups[0].table, names, include_derived)

    def _parse_renames(self, names: Collection[str]) -> dict[str, str]:
        renames: dict[str, str] = {}
        for text in self.rename:
            # A condition's name may contain "=", as in `lr=1e-4`, so take the longest name that `text` starts with.
            old = max((name for name in names if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0])
            if not (new := text[len(old) + 1 :]) or renames.setdefault(old, new) != new:
                raise UserError(f"--rename {text}: give OLD=NEW once for each condition, as in run3=teacher.")
        return renames
