"""A progress bar for each run that is going."""

from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console

from streamtta.results.text import printable
from streamtta.runs.execute import Update


class Bars:
    """Where output is no terminal, as in a batch job's log, they leave no trace."""

    def __init__(self, shown: bool) -> None:
        console = Console(stderr=True)
        self._bars = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[error]}"),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not (shown and console.is_terminal),
        )
        self._tasks: dict[str, progress.TaskID] = {}

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def show(self, update: Update) -> None:
        error = "" if update.error_rate is None else f"error {update.error_rate:.1%}"
        if update.run not in self._tasks:
            self._tasks[update.run] = self._bars.add_task(
                printable(update.run), total=update.total, completed=update.done, error=error
            )
        self._bars.update(self._tasks[update.run], completed=update.done, error=error)

    def close(self, run: str) -> None:
        if run in self._tasks:
            self._bars.remove_task(self._tasks.pop(run))
