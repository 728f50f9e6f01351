"""The record of a run, which is stored as `run.json`. It says what ran, and how far it came."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from streamtta.files import atomic_write
from streamtta.scenario.schema import Probes, Rules, SourceData

FORMAT = 2

Status = Literal["running", "stopped", "failed", "finished"]


class RunSettings(Rules):
    """These are all the settings that decide a run's results, with every default filled in."""

    method: str
    options: dict[str, Any] = Field(default_factory=dict)
    probes: Probes | None = None
    source_data: SourceData | None = None
    """This is None unless the learner was given the source data."""
    record: tuple[str, ...] = ()
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    compile: bool = False
    save_model: bool = False
    model: dict[str, Any] = Field(default_factory=dict)
    """This describes the model as it was used: its architecture, classes and preprocessing."""
    stream: dict[str, Any] = Field(default_factory=dict)
    """This is the stream's definition without its paths, so that data can be moved."""


class Hashes(BaseModel):
    """Each field is a digest of one of the run's inputs."""

    model_config = ConfigDict(frozen=True)

    stream: str
    weights: str
    probes: str | None = None
    source_data: str | None = None
    code: str | None = None
    """This covers the file that defines a plugin's learner."""


class Record(BaseModel):
    """This is the content of `run.json`. A run that was killed still says `running`."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    status: Status = "running"
    error: str | None = None
    learner: str
    seed: int
    place: int = 0
    """Tables are sorted by this, which is the learner's place in its scenario."""
    sweep: dict[str, str] = {}
    settings: RunSettings
    hashes: Hashes
    fingerprint: str
    """This is a digest of the stream's definition, its data and the seed."""
    class_names: tuple[str, ...] | None = None
    versions: dict[str, str] = {}
    device: str = "cpu"
    threads: int | None = None
    arithmetic: dict[str, Any] = {}
    """This gives the device's name, and says whether TF32 or deterministic algorithms were on."""
    defaults: dict[str, Any] = {}
    """These were the defaults of the method's options when the run was made."""
    evidence: dict[str, str] = {}
    """These digests of code and of remote data are compared only where both runs have them."""
    own_code: str | None = None
    """In a clone, this is a digest of the built-in code that the learner runs."""
    notes: tuple[str, ...] = ()
    """A report shows these beside the learner's name."""
    outdated: str | None = None
    """This says why the run is left out of tables until it is redone."""
    rows: dict[str, int] = {}
    """Once the run has finished, this gives the number of rows in each table."""
    cost: dict[str, float] = {}
    tuning: dict[str, Any] | None = None
    published: dict[str, Any] | None = None
    """This is the scenario's table of published figures. It is no part of the run's identity."""
    data: dict[str, Any] = {}
    """This is the stream's definition with its paths, which are no part of the run's identity."""

    @property
    def task(self) -> str:
        """Return a text that is the same for runs on the same stream with the same model."""
        return json.dumps([self.hashes.stream, self.hashes.weights, self.settings.model])

    def write(self, folder: Path) -> None:
        with atomic_write(folder / "run.json") as file:
            file.write(self.model_dump_json(indent=1).encode() + b"\n")
