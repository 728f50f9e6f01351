"""The scenarios, streams and data that come with the package."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
# A wheel holds the YAML folders inside the package; a clone has them beside it.
_HOME = _PACKAGE if (_PACKAGE / "scenarios").is_dir() else _PACKAGE.parent

DATA = _PACKAGE / "data"
DATA_PREFIX = "bundled:"
"""A path in a scenario that starts with this lies in `DATA`."""


def scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_HOME / "scenarios").glob("*.yaml"))}


def description(path: Path) -> str:
    """A bundled file's first line is a comment that says what it is."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
