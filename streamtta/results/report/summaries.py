"""The tables that sum up: how learners were tuned, and all streams side by side."""

from streamtta.results.metrics.across import Standing
from streamtta.results.metrics.groups import Group, shared_and_own_marks
from streamtta.results.metrics.scores import MEAN
from streamtta.results.metrics.tuning import grades_tuning_samples
from streamtta.results.report.layout import BOLD, cell
from streamtta.results.report.table import Cell, Table
from streamtta.results.store.record import RunSettings

_TUNED_ON = {True: "graded samples", False: "other samples", None: "not recorded"}
_SUMMARY = {
    "mean": (100, ".1f"),
    "mean rank": (1, ".1f"),
    "worst error": (100, ".1f"),
    "worst gain": (100, "+.1f"),
}


def tuning_tables(groups: list[Group]) -> list[Table]:
    """One table, or none if no learner was tuned."""

    def row(group: Group) -> list[str]:
        for run in group.runs:
            if tuning := run.record.tuning:
                by, on = tuning["by"], _TUNED_ON[grades_tuning_samples(run)]
                chose = _choices(tuning.get("chose", {}), group.record.settings)
                return [group.name, by, on, chose, str(tuning.get("points") or "-")]
        return [group.name, "not tuned", "-", "-", "-"]

    if not any(run.record.tuning for group in groups for run in group.runs):
        return []
    rows = [list(map(Cell, row(group))) for group in groups]
    return [Table("Tuning", ["learner", "by", "on", "chose", "points tried"], rows, 4)]


def across_table(standings: list[Standing]) -> Table:
    titles = list(dict.fromkeys(title for learner in standings for title in learner.on))
    summaries = [name for name in _SUMMARY if any(name in each.summary for each in standings)]

    def summary(learner: Standing, name: str) -> Cell:
        scale, style = _SUMMARY[name]
        return Cell(
            format(scale * learner.summary[name], style) if name in learner.summary else "-"
        )

    rows = [
        [
            Cell(learner.name),
            *(
                cell(learner.on[title], MEAN) if title in learner.on else Cell("-")
                for title in titles
            ),
            *(summary(learner, name) for name in summaries),
        ]
        for learner in standings
    ]
    table = Table("Error by stream, %", ["learner", *titles, *summaries], rows).with_notes(
        "A stream's error is the mean over its domains, with ± the standard deviation over seeds.",
        BOLD,
        "Worst gain: the least that a learner saves over its baseline."
        * ("worst gain" in summaries),
        "Only learners that ran on every stream are ranked."
        * any(not e.summary for e in standings),
    )
    return _with_protocols(table, standings, titles)


def _with_protocols(table: Table, standings: list[Standing], titles: list[str]) -> Table:
    """The marks that a stream's learners share go in the note, and the others in a column."""
    own: dict[str, list[str]] = {learner.name: [] for learner in standings}
    streams_with: dict[str, list[str]] = {}
    for title in titles:
        groups = {each.name: each.on[title].group for each in standings if title in each.on}
        shared, _ = shared_and_own_marks(list(groups.values()))
        streams_with.setdefault(", ".join(shared), []).append(title)
        for name, group in groups.items():
            own[name] += [
                mark
                for mark in group.protocol
                if mark not in [*shared, *own[name], group.record.version_mark]
            ]
    if any(own.values()):
        table = table.with_column("protocol", list(map(", ".join, own.values())))
    for marks, some in streams_with.items():
        where = "All" if some == titles else f"On {' and '.join(some)}"
        table = table.with_notes(f"{where}: {marks}." * bool(marks))
    return table


def _choices(chose: dict[str, str], settings: RunSettings) -> str:
    """A number that was edited or overridden after tuning is shown with the one that ran."""
    shown = []
    for key, text in chose.items():
        used = (settings.model_dump() | settings.options).get(key)
        try:
            changed = type(used) in (int, float) and float(text) != used
        except ValueError:
            changed = True
        shown.append(f"{key} {text}" + f" (but ran with {used})" * changed)
    return ", ".join(shown) or "-"
