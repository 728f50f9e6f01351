"""A run's checkpoint holds its state, and how far it has come."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path

from streamtta.adapt.saving import StateFile, naming_lack_of_memory, write_tensors
from streamtta.evaluate.loop import Simulation
from streamtta.evaluate.schedule import Schedule
from streamtta.files import check_format
from streamtta.migrate.states import upgrade_run_state
from streamtta.runs.recorder import Tally

FORMAT = 3
NAME = "state.pt"


def save_state(folder: Path, simulation: Simulation, tally: Tally) -> None:
    """Call this once the rows up to here are written. On resuming, later rows are dropped."""
    content = {
        "format": FORMAT,
        "tally": asdict(tally),
        "passes": simulation.meter.counts,
        "state": simulation.state_dict(),
    }
    write_tensors(folder / NAME, content)


def load_state(folder: Path, simulation: Simulation, schedule: Schedule) -> Tally:
    """Put `simulation` into the saved state, if there is one, and return how far it has come."""
    path = folder / NAME
    if not path.exists():
        return Tally()

    def count_updates(tasks: int) -> int:
        return sum(task.learns for task in islice(schedule, tasks))

    file, fresh = StateFile(path, "start anew with --redo"), simulation.state_dict()
    content = upgrade_run_state(file.content, fresh, simulation.learner, count_updates)
    check_format(path, content["format"], FORMAT)
    with naming_lack_of_memory(path):
        state = file.placed(content["state"], fresh, simulation.learner.model.device)
        simulation.load_state_dict(state)
    simulation.meter.counts |= content["passes"]
    return Tally(**content["tally"])
