"""A scenario's settings. docs/scenarios.md describes them."""

from collections import Counter
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from streamtta.errors import unknown
from streamtta.models.config import Model
from streamtta.settings import OPTION_NAMES, Name, OneOrMore, Settings, listed, mistake
from streamtta.stream.definition import Stream

# MERGED published.py: A scenario's `published` key: a paper's table, which `report` prints besi ...


Percent = Annotated[float, Field(ge=0, le=100)]


class Published(Settings):
    """It changes no result, so it is no part of a run's identity."""

    title: str
    """Where the figures stand."""
    metric: Literal["accuracy", "error", "class accuracy"] = "accuracy"
    columns: OneOrMore[str]
    """Each is a domain, a case, or `CASE/DOMAIN`. For `class accuracy`, classes replace domains."""
    rows: dict[Name, OneOrMore[Percent]]
    """By the learner's name: a figure for each column and then their mean, or the mean alone."""

    @model_validator(mode="after")
    def _rows_fit(self) -> Self:
        for learner, figures in self.rows.items():
            if len(figures) not in (1, len(self.columns) + 1):
                problem = f"give {len(self.columns)} figures and their mean, or the mean alone"
                raise mistake(problem, "rows", learner)
        return self


# MERGED tuned.py: A learner's `tuned` key: how its settings were chosen. `tune` writes it, and  ...


class Tuned(Settings):
    """It changes no result, so it is no part of a run's identity."""

    by: Name
    """The criterion: `labels`, or one that needs none."""
    chose: dict[str, str] = Field(default_factory=dict)
    """The swept settings, with the values that won."""
    points: PositiveInt | None = None
    """How many points of the sweep were tried."""
    stream: str | None = None
    """The hash of the tuning stream's definition and data."""
    shards: tuple[str, ...] = ()
    """Where the tuning stream's images lay."""
    keys: str = ""
    """Checksums of some of their keys, by which a report tells whether it grades the same ones."""


Seed = Annotated[int, Field(ge=0, lt=2**63)]

_FIRST_KEYS = {
    "method",
    "name",
    "source_data",
    "batch_size",
    "score",
    "epochs",
    "reset",
    "reset_every",
    "budget",
    "guard",
}
_OWN = "own "


class Guard(Settings):
    diversity: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """An alarm sounds below this share of the unadapted learner's effective number of classes."""
    window: PositiveInt = 1000
    """About how many recent samples that is judged on."""


class Rules(Settings):
    """How the engine treats a learner. Set for the scenario, and overridden for a learner."""

    batch_size: PositiveInt = 64
    score: Literal["before", "after", "frozen"] = "before"
    """`frozen` grades a second pass over each segment, after learning from all of it."""
    epochs: NonNegativeInt = 0
    """Offline passes over each segment, each with a frozen score. 0 is online."""
    reset: Literal["never", "segment"] = "never"
    reset_every: PositiveInt | None = None
    """In steps."""
    budget: Annotated[float, Field(ge=1)] | Literal["measured"] | None = None
    """k: a step costs this many frozen passes, so the learner adapts on one batch in k."""
    guard: Guard | bool = False
    gather: Annotated[int, Field(gt=0, le=65536)] | None = None
    """Answer each batch at once, however small, and learn whenever so many samples have come."""
    full_batches: bool = False
    """Let batches run across the ends of segments, so that no short batch betrays one."""

    @property
    def may_reset(self) -> bool:
        return bool(self.reset != "never" or self.reset_every or self.guard)

    @property
    def contradiction(self) -> str | None:
        if self.epochs and (self.reset_every or self.budget or self.guard):
            return "offline `epochs` do not go with `reset_every`, `budget` or `guard`"
        if self.gather and self.score != "before":
            return "`gather` answers before it learns, so it goes with neither `score` nor `epochs`"
        if self.full_batches and (self.score == "frozen" or self.reset == "segment"):
            return (
                "`full_batches` hides where segments end, so it goes with none of `reset: "
                "segment`, `score: frozen` and `epochs`"
            )
        return None


class Arithmetic(Settings):
    precision: Literal["fp32", "tf32", "bf16"] = "fp32"
    """Of the network's passes. `tf32` differs from `fp32` only on a CUDA GPU."""
    compile: bool = False
    deterministic: bool = False
    """Whether torch may use only algorithms that give the same bits every time."""

    @property
    def arithmetic(self) -> "Arithmetic":
        """These settings alone, out of a larger group."""
        return Arithmetic(**{key: getattr(self, key) for key in Arithmetic.model_fields})


class LearnerEntry(Rules):
    """Any other key is one of the method's options."""

    model_config = ConfigDict(extra="allow")

    method: str
    name: Name | None = None
    source_data: bool = False
    """Whether the learner may study the scenario's `source_data` before the stream."""
    tuned: Tuned | None = None

    @property
    def label(self) -> str:
        return self.name or self.method

    @property
    def options(self) -> dict[str, Any]:
        return {key.removeprefix(_OWN): value for key, value in (self.model_extra or {}).items()}

    @model_validator(mode="before")
    @classmethod
    def _own_options_win(cls, data: Any) -> Any:
        """A plugin's option keeps its name, though a later release has a key of that name."""
        if not isinstance(data, dict) or not isinstance(data.get("method"), str):
            return data
        own = OPTION_NAMES.get(data["method"], set()) & (cls.model_fields.keys() - _FIRST_KEYS)
        return {_OWN * (key in own) + key: value for key, value in data.items()}

    def rules_over(self, defaults: Rules) -> Rules:
        """The rules that this entry sets, and the scenario's for the rest."""
        rules = {
            key: getattr(self if key in self.model_fields_set else defaults, key)
            for key in Rules.model_fields
        }
        if rules["epochs"]:
            rules["score"] = "frozen"
        if rules["guard"] is True:
            rules["guard"] = Guard()
        return Rules(**rules)


class Probes(Settings):
    domains: OneOrMore[str]
    every: Literal["segment", "end"] | PositiveInt = "segment"
    """Or a number of steps. There is always a probe at the start and at the end."""
    samples: PositiveInt | None = None
    """Of each domain, the same ones every time."""


class SourceData(Settings):
    domain: str
    samples: PositiveInt | None = None


def _name_is_short_for_method(entry: Any) -> Any:
    return {"method": entry} if isinstance(entry, str) else entry


class Scenario(Rules, Arithmetic):
    stream: Stream
    model: Model = Model()
    learners: OneOrMore[Annotated[LearnerEntry, BeforeValidator(_name_is_short_for_method)]]
    seeds: OneOrMore[Seed] = (0,)
    probes: Probes | None = None
    source_data: SourceData | None = None
    record: Annotated[tuple[str, ...], BeforeValidator(listed)] = ()
    """`logits`, `features` and learners' outputs, to store for each sample."""
    published: Published | None = None
    save_model: bool = False
    skip_unreadable: bool = False
    checkpoint_seconds: NonNegativeFloat = 60
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Of torch, for each run. The last bits of a result depend on their number."""
    workers: Annotated[int, Field(ge=0, le=256)] | None = None
    """Threads that load images ahead of the learner. No result depends on their number."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        for key, names in self.side_domains.items():
            for name in names:
                if name not in self.stream.domains:
                    raise mistake(unknown("domain", name, self.stream.domains), key)
        if len(set(self.seeds)) < len(self.seeds):
            raise mistake("a seed is listed twice", "seeds")
        uses = Counter[str]()
        for number, learner in enumerate(self.learners):
            uses[learner.label.casefold()] += 1  # some file systems ignore case
            if uses[learner.label.casefold()] > 1:
                problem = f"two learners are called {learner.label!r}; give each its own `name`"
                raise mistake(problem, "learners", number)
            if contradiction := self.rules_for(learner).contradiction:
                raise mistake(contradiction, "learners", number)
            if learner.source_data and not self.source_data:
                problem = "the scenario declares none; add `source_data: {domain: NAME}` to it"
                raise mistake(problem, "learners", number, "source_data")
        return self

    @property
    def side_domains(self) -> dict[str, tuple[str, ...]]:
        """The domains that are read beside the stream, by the key that names them."""
        return {
            "probes": self.probes.domains if self.probes else (),
            "source_data": (self.source_data.domain,) if self.source_data else (),
        }

    def rules_for(self, learner: LearnerEntry) -> Rules:
        return learner.rules_over(self)
