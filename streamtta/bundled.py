"""This module finds the scenarios, streams and data that come with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds the YAML folders inside the package; a clone has them beside it.
_HOME = _PACKAGE if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent

DATA = _PACKAGE / "data"
DATA_PREFIX = "bundled:"
"""In a scenario, a path that has this prefix is relative to `DATA`."""

_GROUPS = {
    "that need no download": ("quickstart", "collapse", "fashion-"),
    "of the CNG-SFDA paper": ("cng-",),
    "of the UCon-SFDA paper": ("ucon-",),
    "on corruption benchmarks": ("cifar", "imagenet-c", "ccc"),
    "on other data": ("",),
}
"""A scenario belongs to the first group that lists a prefix of the scenario's name."""


def resolve(path: str) -> str:
    """Replace the prefix `bundled:`, if a path has it, by the folder of the package's data."""
    return str(DATA / path.removeprefix(DATA_PREFIX)) if path.startswith(DATA_PREFIX) else path


def scenarios() -> dict[str, Path]:
    paths = [*_HOME.glob("scenarios/*.yaml"), *_HOME.glob("scenarios/papers/*.yaml")]
    return dict(sorted((path.stem, path) for path in paths))


def groups() -> dict[str, list[str]]:
    """Return the scenarios' names by group. Each key completes the heading "Scenarios ..."."""
    grouped: dict[str, list[str]] = {heading: [] for heading in _GROUPS}
    for name in scenarios():
        heading = next(heading for heading, starts in _GROUPS.items() if name.startswith(starts))
        grouped[heading].append(name)
    return grouped


def description(path: Path) -> str:
    """Return the comment on a bundled file's first line, which says what the file is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
