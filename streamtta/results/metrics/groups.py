"""Which runs belong together: seeds of one learner, and learners on one task."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from streamtta.results.metrics.marks import marks_of
from streamtta.results.text import readable
from streamtta.store.folder import Run
from streamtta.store.record import Record, can_pool


@dataclass(frozen=True, eq=False)
class Group:
    """Runs that differ only in their seed."""

    name: str
    runs: list[Run]

    @property
    def record(self) -> Record:
        return self.runs[0].record

    @property
    def is_source(self) -> bool:
        return self.record.settings.method == "source"

    @property
    def seeds(self) -> list[int]:
        return [run.record.seed for run in self.runs]

    @property
    def folder(self) -> Path:
        return folder_of(self.runs[0])

    @cached_property
    def protocol(self) -> list[str]:
        """The marks that any of its runs has."""
        return list(dict.fromkeys(mark for run in self.runs for mark in marks_of(run)))

    @property
    def learner(self) -> str:
        """Its name in the scenario, without the swept settings."""
        name = self.record.learner
        for key, value in list(self.record.sweep.items())[:1]:
            for shown in key, key.rpartition(".")[2]:
                if (start := name.rfind(f" ({shown} {value}")) > 0:
                    return name[:start]
        return name

    def named_without(self, keys: Collection[str]) -> str:
        """Its name, less some swept settings that a table or a plot shows elsewhere."""
        if not any(key in keys for key in self.record.sweep):
            return self.record.learner
        sweep = self.record.sweep.items()
        rest = [f"{key.rpartition('.')[2]} {value}" for key, value in sweep if key not in keys]
        return f"{self.learner} ({', '.join(rest)})" if rest else self.learner

    def with_version(self, name: str) -> str:
        """Add the version's mark to a name, so that versions which share the name stay apart."""
        mark = self.record.version_mark
        return f"{name} [{mark}]" if mark and f"[{mark}]" not in name else name

    def is_called(self, name: str) -> bool:
        return name in (self.name, self.record.learner, self.learner)


def by_task(runs: Iterable[Run]) -> list[list[Group]]:
    """The groups of each stream and model. A run that is given twice counts once."""
    tasks: dict[str, list[Group]] = {}
    for run in runs:
        groups = tasks.setdefault(run.record.task, [])
        for group in groups:
            if group.name == run.record.learner and can_pool(group.record, run.record):
                if all(other.record.seed != run.record.seed for other in group.runs):
                    group.runs.append(run)
                break
        else:
            groups.append(Group(run.record.learner, [run]))
    return [_with_distinct_names(groups) for groups in tasks.values()]


def shared_and_own_marks(groups: list[Group]) -> tuple[list[str], list[str]]:
    """Return the marks that all learners share, and as text the remaining ones of each.

    A version's mark always stands beside its learner, unless the learner's name holds it already.
    """
    shared = [
        mark
        for mark in groups[0].protocol
        if mark != groups[0].record.version_mark and all(mark in each.protocol for each in groups)
    ]
    return shared, [
        ", ".join(m for m in each.protocol if m not in shared and f"[{m}]" not in each.name)
        for each in groups
    ]


def task_title(groups: list[Group]) -> str:
    """The folder, and the swept settings that all of a task's learners share."""
    folders = dict.fromkeys(_folder(group) for group in groups)
    return ", ".join([*folders, *(f"{key} {value}" for key, value in _shared(groups).items())])


def under_title(groups: list[Group]) -> list[Group]:
    """Named without what the `task_title` says, so that a learner has one name in every task."""
    shared = _shared(groups)
    return [
        replace(each, name=each.name.replace(each.record.learner, each.named_without(shared), 1))
        for each in groups
    ]


def folder_of(run: Run) -> Path:
    """The output folder that holds it."""
    return run.folder.resolve().parents[1]


def _shared(groups: list[Group]) -> dict[str, str]:
    return dict(sorted(set.intersection(*(set(each.record.sweep.items()) for each in groups))))


def _folder(group: Group) -> str:
    return readable(group.folder.name)


def _with_distinct_names(groups: list[Group]) -> list[Group]:
    versions = Counter(name for name, _ in {(g.name, g.record.version_mark) for g in groups})
    groups = [
        replace(g, name=g.with_version(g.name)) if versions[g.name] > 1 else g for g in groups
    ]
    uses, taken = Counter(group.name for group in groups), Counter[str]()
    named = []
    for group in groups:
        name = f"{group.name} [{_folder(group)}]" if uses[group.name] > 1 else group.name
        taken[name] += 1
        named.append(replace(group, name=f"{name} {taken[name]}" if taken[name] > 1 else name))
    return named
