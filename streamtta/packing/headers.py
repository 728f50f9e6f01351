"""Which of a table's columns holds the paths, which the labels, and which the times."""

import re
from collections.abc import Collection

from streamtta.errors import InputError, unknown
from streamtta.shards.columns import column_named

NO_COLUMN = "none"
"""What a user gives as a column's name to say that the table has no such column."""

# These patterns match a name in lower case, without its spaces and punctuation.
_PATH = re.compile(
    r"(rel|relative|abs|absolute|full)?(image|img|photo|picture|frame)?(file)?(path|name)?s?"
    r"|(image|img|file)id"
)
_TRUTH = re.compile(
    r"(true|gt|groundtruth|actual|correct|gold|human|manual)(label|class|category)(id|name)?"
    r"|groundtruth|truth|gt|ytrue"
)
_LABEL = re.compile(
    r"(target|class)?(label|class|target|category|cls)s?(id|idx|index|name|number|no)?"
)
_MAYBE_LABEL = re.compile(r".+(label|class)(id|idx|index|name)?")
_PREDICTION = re.compile(r".*(pred|model|guess|output|infer|pseudo|top1|detect|estimat).*")
_CONFIDENCE = re.compile(r"conf|confidence|score|prob|probability")
_TIME = re.compile(
    r"(capture|captured|taken|created|recorded|event|local|unix|utc)?"
    r"(timestamp|datetime|time)(original|utc|local|s|ms)?|ts|(captured|taken|created|recorded)at"
)


def names_paths(name: str) -> bool:
    """Return whether a column of this name, such as `filename`, may hold the paths of images."""
    return bool(_matching(_PATH, [name]))


def names_labels(name: str) -> bool:
    """Return whether a column of this name, such as `class_id`, holds true labels."""
    return bool(_matching(_LABEL, [name]) or _matching(_TRUTH, [name]))


def path_column(columns: dict[str, list[str]], given: str | None) -> str:
    if given or column_named("path", columns):
        return _existing(given or "path", columns)
    candidates = _matching(_PATH, columns)
    with_suffixes = [name for name in candidates if any("." in cell for cell in columns[name])]
    found = _lone(with_suffixes or candidates, "paths", "--image-column")
    return found or _existing("path", columns)


def label_column(names: Collection[str], given: str | None) -> str | None:
    """Find the true labels. A model's predictions are never taken for them."""
    if given:
        return _chosen(given, names)
    if label := column_named("label", names):
        return _lone([label, *_matching(_TRUTH, names)], "labels", "--label-column")
    if truths := _matching(_TRUTH, names):
        return _lone(truths, "labels", "--label-column")
    predictions = _matching(_PREDICTION, names)
    found = _lone(_matching(_LABEL, names), "labels", "--label-column")
    if found and (predictions or not _matching(_CONFIDENCE, names)):
        return found
    others = [name for name in _matching(_MAYBE_LABEL, names) if name not in predictions]
    if doubtful := found or next(iter(others), None):
        raise InputError(
            f"the column {doubtful!r} may hold true labels, or something else such as a model's "
            f"predictions; give --label-column {doubtful!r} if they are true labels, and "
            f"--label-column {NO_COLUMN} if they are not"
        )
    return None


def time_column(names: Collection[str], given: str | None) -> str | None:
    if given:
        return _chosen(given, names)
    return (
        column_named("time", names)
        or _lone(_matching(_TIME, names), "times", "--time-column")
        or column_named("date", names)
    )


def _matching(pattern: re.Pattern[str], names: Collection[str]) -> list[str]:
    bare = {name: re.sub(r"[\W_]", "", name.casefold()) for name in names}
    return [name for name in names if len(bare[name]) > 1 and pattern.fullmatch(bare[name])]


def _lone(candidates: list[str], content: str, flag: str) -> str | None:
    if len(candidates) > 1:
        raise InputError(
            f"the {content} may be in {' or '.join(map(repr, candidates))}; choose with {flag}"
        )
    return candidates[0] if candidates else None


def _chosen(given: str, names: Collection[str]) -> str | None:
    if given.casefold() == NO_COLUMN and not column_named(given, names):
        return None
    return _existing(given, names)


def _existing(name: str, names: Collection[str]) -> str:
    if found := column_named(name, names):
        return found
    raise InputError(unknown("column", name, names))
