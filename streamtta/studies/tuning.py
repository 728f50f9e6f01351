"""`tune`: choose a point of a sweep for each learner, and write a scenario with those settings."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import entr, softmax

from streamtta.errors import InputError, unknown
from streamtta.files import PathLike
from streamtta.launch.run import default_out, run
from streamtta.launch.slurm import Slurm
from streamtta.results.metrics.groups import Group
from streamtta.results.metrics.marks import describe_samples, hardly_learnt
from streamtta.results.metrics.scores import mean_error
from streamtta.results.metrics.series import Array
from streamtta.results.report.tables import Cell, Table
from streamtta.scenario.document import ScenarioLike, files_of, split_key
from streamtta.scenario.load import Point, load_points
from streamtta.scenario.schema import Rules
from streamtta.store.folder import Run, find_runs
from streamtta.studies.writing import check_scenario_output, write_scenario

# MERGED criteria.py: What `tune` can choose by. All but the error see only a run's outputs, and ...


CRITERIA = {
    "labels": ("error", min),
    "entropy": ("entropy", min),
    "infomax": ("infomax", max),
    "nuclear-norm": ("nuclear-norm", max),
}
"""By name, the figure that a criterion looks at, and which end of it is best."""


class _Outputs:
    """Sums over one domain's predicted probabilities, so that memory does not grow with it."""

    def __init__(self) -> None:
        self.samples, self.entropy = 0, 0.0
        self.gram: Array | float = 0

    def add(self, logits: Array) -> None:
        # An output that is not finite says nothing, like one that favours no class.
        usable = np.isfinite(logits.max(1, keepdims=True))
        probabilities = softmax(np.where(usable, logits, 0).astype(float), axis=1)
        self.samples += len(probabilities)
        self.entropy += entr(probabilities).sum()
        self.gram += probabilities.T @ probabilities

    def figures(self) -> dict[str, float]:
        gram = np.asarray(self.gram)
        entropy, mean_probabilities = self.entropy / self.samples, gram.sum(0) / self.samples
        singular_values = np.sqrt(np.linalg.eigvalsh(gram).clip(min=0))
        most = np.sqrt(self.samples * min(self.samples, len(gram)))
        return {
            "entropy": entropy,
            "infomax": entr(mean_probabilities).sum() - entropy,
            "nuclear-norm": singular_values.sum() / most,
        }


def figures_of(group: Group) -> dict[str, float | None]:
    """Each is a mean over domains, and then over seeds. Without labels there is no error."""
    seeds = list(map(_label_free, group.runs))
    label_free = {name: fmean(seed[name] for seed in seeds) for name in seeds[0]}
    errors = [error for error in map(mean_error, group.runs) if error is not None]
    return {"error": fmean(errors) if errors else None, **label_free}


def _label_free(run: Run) -> dict[str, float]:
    outputs: dict[str, _Outputs] = defaultdict(_Outputs)
    for part in run.parts("predictions", ["domain", "logits"]):
        for domain in pc.unique(part["domain"]).to_pylist():
            logits = part.filter(pc.field("domain") == domain)["logits"]
            outputs[domain].add(pc.list_flatten(logits).to_numpy().reshape(len(logits), -1))
    domains = [each.figures() for each in outputs.values()]
    return {name: fmean(domain[name] for domain in domains) for name in domains[0]}


Row = dict[str, Any]

_COLUMNS = pa.schema(
    {"learner": pa.string(), "point": pa.string(), "chosen": pa.bool_()}
    | {figure: pa.float64() for figure, _ in CRITERIA.values()}
    | {"hardly_learnt": pa.bool_()}
)


@dataclass(frozen=True)
class _Candidate:
    """One learner at one point of the sweep."""

    point: Point
    number: int
    """The learner's place in the scenario."""

    @property
    def settings(self) -> dict[str, str]:
        """The swept ones, by their keys in a learner's entry."""
        learners = self.point.scenario.learners
        names = [learner.label for learner in learners]
        return {
            split_key(key.removeprefix("learners."), names)[1]
            if key.startswith("learners.")
            else key: value
            for key, value in self.point.swept_for(learners[self.number]).items()
            if key in self.point.swept
        }

    @property
    def entry(self) -> dict[str, Any]:
        """The learner's own settings, and the rules that were swept for all learners."""
        tree = self.point.tree.plain()
        rules = {rule: tree[rule] for rule in _swept_rules(self.point)}
        own = tree["learners"][self.number]
        return own | {rule: value for rule, value in rules.items() if rule not in own}


def tune(
    scenario: ScenarioLike,
    out: PathLike,
    *,
    by: str = "labels",
    runs: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    device: str | None = None,
    plugins: Iterable[PathLike] = (),
    jobs: int | None = None,
    cluster: Slurm | None = None,
    overwrite: bool = False,
    redo: str | Iterable[str] = (),
    progress: bool = True,
) -> pa.Table:
    """Run a scenario's sweep, choose a point for each learner, and write the tuned scenario.

    The table that it returns has a row for each point: `learner`, `point`, `chosen`, the
    figures `error`, `entropy`, `infomax` and `nuclear-norm`, and `hardly_learnt`.

    Args:
        scenario: One with a `sweep` over learners' options or rules, on the tuning stream.
        out: The YAML file to write. It replaces no file but one that `tune` wrote.
        by: `labels`, or a criterion that needs none: `entropy`, `infomax` or `nuclear-norm`.
        runs: The folder for the sweep's runs. By default `runs/<the scenario's name>-tuning`.
        overrides, device, plugins, jobs, cluster, overwrite, redo, progress: As for `run`.

    >>> short = {"stream.sequence": [{"domain": "noise", "samples": 64}], "learners": "bn"}
    >>> sweep = {"sweep": {"batch_size": [2, 64]}}
    >>> points = streamtta.tune("quickstart", "tuned.yaml", overrides=short | sweep)
    >>> points.filter(points["chosen"])["point"].to_pylist()
    ['batch_size 64']
    """
    if by not in CRITERIA:
        raise InputError(f"--by: {unknown('criterion', by, CRITERIA)}")
    _check_out(Path(out), scenario)
    points = load_points(scenario, overrides)
    candidates, first = _candidates(points), points[0].scenario
    folder = Path(f"{default_out(scenario)}-tuning" if runs is None else runs)
    # Logits are kept whatever the criterion, so that another one needs no new runs.
    recording = {**(overrides or {}), "record": list(dict.fromkeys([*first.record, "logits"]))}
    try:
        run(
            scenario,
            folder,
            overrides=recording,
            device=device,
            plugins=plugins,
            jobs=jobs,
            cluster=cluster,
            overwrite=overwrite,
            redo=redo,
            progress=progress,
        )
    except InputError as error:
        raise InputError(str(error).replace("another --out", "another --runs")) from None

    finished = [each for each in find_runs(folder) if each.record.seed in first.seeds]
    choices = [_choose(tried, finished, by) for tried in candidates]
    rules = _swept_rules(points[0])  # each learner now has its own
    tuned = {key: value for key, value in points[0].tree.plain().items() if key not in rules}
    comment = f"Tuned by {by}. To grade it on another stream, add --set stream=FILE to `run`."
    write_scenario(
        Path(out), "tune", tuned | {"learners": [entry for entry, _ in choices]}, comment
    )
    return pa.Table.from_pylist([row for _, rows in choices for row in rows], _COLUMNS)


def _choose(
    tried: dict[str, _Candidate], runs: list[Run], by: str
) -> tuple[dict[str, Any], list[Row]]:
    """A learner's entry in the tuned scenario, and its rows of the table that `tune` returns."""
    groups = {name: Group(name, [r for r in runs if r.record.learner == name]) for name in tried}
    first = next(iter(tried.values()))
    learner = first.point.scenario.learners[first.number].label
    if first.settings and any(r.record.version_mark for g in groups.values() for r in g.runs):
        raise InputError(
            f"another version of streamtta made some runs of {learner}, so they cannot choose its "
            f"settings for this one; give --redo {shlex.quote(learner)}, or another --runs"
        )
    figures = {name: figures_of(group) for name, group in groups.items()}
    best = tried[winner := _best(figures, by)]
    entry, scenario = best.entry, best.point.scenario
    if best.settings:
        samples = describe_samples(groups[winner].runs[0], scenario.stream)
        entry["tuned"] = {"by": by, "chose": best.settings, "points": len(tried), **samples}
    rows = [
        {
            "learner": learner,
            "point": ", ".join(f"{key} {value}" for key, value in candidate.settings.items()),
            "chosen": candidate is best,
            **figures[name],
            "hardly_learnt": any(map(hardly_learnt, groups[name].runs)),
        }
        for name, candidate in tried.items()
    ]
    return entry, rows


def _check_out(out: Path, scenario: ScenarioLike) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise InputError(f"--out is the tuned scenario, so {out} must be a .yaml file")
    check_scenario_output(out, "tune", files_of(scenario))


def _candidates(points: list[Point]) -> list[dict[str, _Candidate]]:
    """For each learner, by the names of their runs."""
    if points[0].case != points[-1].case:
        raise InputError(f"`tune` takes one case; choose it, as with --set case={points[0].case}")
    if not points[0].swept:
        raise InputError(
            "there is nothing to tune; add a sweep, as in `sweep: {learners.tent.lr: [1e-4, 1e-3]}`"
        )
    for key in points[0].swept:
        if key.partition(".")[0] not in ("learners", *Rules.model_fields):
            raise InputError(
                f"`tune` chooses learners' options and rules, and the sweep's {key} is neither; "
                f"give it one value with --set {key}=VALUE"
            )
    candidates: list[dict[str, _Candidate]] = [{} for _ in points[0].scenario.learners]
    for point in points:
        for number, learner in enumerate(point.scenario.learners):
            candidates[number].setdefault(point.label_for(learner), _Candidate(point, number))
    return candidates


def _swept_rules(point: Point) -> list[str]:
    heads = dict.fromkeys(key.partition(".")[0] for key in point.swept)
    return [head for head in heads if head != "learners"]


def _best(figures: dict[str, dict[str, float | None]], by: str) -> str:
    """Of points that tie, the first in the sweep."""
    figure, best = CRITERIA[by]
    values = {name: value for name, own in figures.items() if (value := own[figure]) is not None}
    if not values:
        raise InputError(
            "the tuning stream has no labels; choose without them, as with --by infomax"
        )
    return best(values, key=values.__getitem__)


def choice_tables(points: pa.Table, by: str) -> list[Table]:
    """Tabulate what `tune` returned: every point, and what each criterion would have chosen."""
    rows = points.to_pylist()
    labelled = all(row["error"] is not None for row in rows)
    return [_points_table(rows, by), *([_loss_table(rows)] if labelled else [])]


def _points_table(rows: list[Row], by: str) -> Table:
    label_free = [figure for figure, _ in CRITERIA.values() if figure != "error"]
    cells = [
        [
            # A table that is split repeats only its first column, so the settings stand there.
            Cell(f"{row['learner']} ({row['point']})" if row["point"] else row["learner"]),
            Cell(_remarks(row)),
            Cell("-" if row["error"] is None else f"{100 * row['error']:.1f}"),
            *(Cell(f"{row[figure]:.3f}") for figure in label_free),
        ]
        for row in rows
    ]
    header = ["learner", "", "error, %", *label_free]
    note = "Error and entropy should be low, and the others high."
    return Table(f"The sweep on the tuning stream, chosen by {by}", header, cells, 2, note)


def _remarks(row: Row) -> str:
    remarks = {"chosen": row["chosen"] and row["point"], "hardly learnt": row["hardly_learnt"]}
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def _loss_table(rows: list[Row]) -> Table:
    tried: dict[str, list[Row]] = {}
    for row in rows:
        if row["point"]:
            tried.setdefault(row["learner"], []).append(row)
    errors = [(learner, _errors_of_choices(points)) for learner, points in tried.items()]
    if len(errors) > 1:
        errors.append(("mean", [fmean(c) for c in zip(*(own for _, own in errors), strict=True)]))
    cells = [
        [Cell(name), Cell(f"{least:.1f}"), *(Cell(f"{error - least:+.1f}") for error in others)]
        for name, (least, *others) in errors
    ]
    note = "The error of the labels' choice, in %, and the points that each other choice adds."
    return Table("What choosing without labels loses", ["learner", *CRITERIA], cells, note=note)


def _errors_of_choices(points: list[Row]) -> list[float]:
    return [
        100 * best(points, key=itemgetter(figure))["error"] for figure, best in CRITERIA.values()
    ]
