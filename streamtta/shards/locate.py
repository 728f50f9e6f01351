"""This module turns the folders, files, globs and ranges in a scenario into lists of shards.

Named files and closed ranges are taken as they are. A folder, a glob or an open range such as
`{00000..99999}.tar` finds whichever shards exist, so a missing shard could go unnoticed. Its shards
are therefore checked against the folder's manifest, `nshards.txt`, or the numbers in their names.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from braceexpand import UnbalancedBracesError, braceexpand
from natsort import natsorted

from streamtta import bundled
from streamtta.errors import InputError, first_few
from streamtta.shards import manifest, transport
from streamtta.shards.download import list_folder, read_if_present
from streamtta.shards.manifest import Manifest, parse_manifest
from streamtta.shards.urls import Location, is_url

COUNT_FILE = "nshards.txt"
"""clip-benchmark writes the number of shards here."""
_HOW_TO_PLAY_SOME = "To play only some shards, name them in `shards`, as in `{0..4}.tar` or a list"

_MAX_SHARDS = 100_000
_OPEN_RANGE = re.compile(r"[^{}*]*\{\d+\.\.9{4,}\}[^{}*/]*\.tar(\?[^{}]*)?")
_TAR_ARCHIVE = re.compile(r"(.+?)\.(tar|tgz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE)


class _Series(NamedTuple):
    """A series is a set of files whose names differ in a number, like `train-00007-of-00012`."""

    prefix: str
    total: int | None
    """This is the number of files that the names state, if they do."""


def locate(pattern: Location, root: Location) -> list[Location]:
    """Find the shards that a pattern names. Those of a folder or a glob come in natural order."""
    return [shard for name in _expand_braces(pattern) for shard in _find(name, root)]


def is_open_range(pattern: Location) -> bool:
    """Return whether a pattern has a range like `{00000..99999}`, meaning as many as there are."""
    return _OPEN_RANGE.fullmatch(pattern.with_secrets) is not None


def locate_local_range(pattern: Location, root: Location) -> list[Location]:
    """Find the shards of an open range in a local folder. Raise `InputError` if any is missing."""
    names = [path.rpartition("/")[2] for path in _expand_braces(pattern)]
    folder = resolve(pattern.with_secrets, root).folder
    # A broken symbolic link is listed, but does not exist.
    present = {name for name in _names_in(folder) if os.path.exists((folder / name).with_secrets)}
    found = list(takewhile(present.__contains__, names))
    after_gap = next((name for name in names[len(found) :] if name in present), None)
    if after_gap or not found:
        missing = f"there is no shard at {folder / names[len(found)]}"
        raise gap_in_range(missing, after_gap) if after_gap else InputError(missing)
    check_folder_is_complete(folder, found, set(names).__contains__)
    return [folder / name for name in found]


def gap_in_range(missing: object, later_shard: str) -> InputError:
    """Return the error for an open range in which a shard is missing but a later one exists."""
    return InputError(f"{missing}, though {later_shard} is there. {_HOW_TO_PLAY_SOME}")


def expand(pattern: Location, root: Location) -> list[Location]:
    """Return every location that a pattern's braces name, whether or not the files exist."""
    return [resolve(name, root) for name in _expand_braces(pattern)]


def resolve(name: str, root: Location) -> Location:
    """Return a name as a URL or an absolute path. A relative name starts at `root`."""
    if name.startswith("pipe:"):  # The command may hold secrets of any shape, so it is not shown.
        raise InputError("`pipe:` is a command, which streamtta never runs; give a path or a URL")
    if is_url(name):
        return Location(name)
    path = os.path.expanduser(bundled.resolve(name))
    if root.is_url and not os.path.isabs(path):
        return root if name == "." else root / name
    return Location(os.path.abspath(os.path.join(root.with_secrets, path)))


def manifest_in(folder: Location) -> Manifest | None:
    data = read_file_in(folder, manifest.NAME)
    return None if data is None else parse_manifest(data, folder / manifest.NAME)


def read_file_in(folder: Location, name: str) -> bytes | None:
    """Return a small file in a local or remote folder, or None if it is not there."""
    if not folder.is_url:
        path = Path((folder / name).with_secrets)
        return path.read_bytes() if path.is_file() else None
    content = read_if_present(folder / name)
    # A query may be a token for the whole folder, or a signature that is valid for one shard only.
    if content is None and folder.query:
        content = read_if_present(Location(folder.address) / name)
    return content


def check_folder_is_complete(
    folder: Location,
    found: Collection[str],
    is_wanted: Callable[[str], bool],
    unmatched: Collection[str] = (),
) -> bool:
    """Raise `InputError` if a pattern found fewer or more shards than the folder should hold.

    Args:
        folder: The folder that holds the shards.
        found: The file names of the shards.
        is_wanted: Tells whether the pattern would match a file name.
        unmatched: The names of the folder's shards that the pattern does not match.

    Returns:
        Whether a manifest or a count file confirms the shards. If not, only the numbers in their
        names were checked.
    """
    packed = manifest_in(folder)
    declared = set(filter(is_wanted, packed.shards)) if packed else set()
    if declared:
        if missing := natsorted(declared - set(found)):
            raise InputError(
                f"{folder} lacks {first_few(missing)}, which `pack` wrote there. Copy or pack it "
                f"again. {_HOW_TO_PLAY_SOME}"
            )
        if added := natsorted(set(found) - declared):
            raise InputError(
                f"{folder} holds {first_few(added)}, which `pack` did not write there. Move that "
                f"away. {_HOW_TO_PLAY_SOME}"
            )
        return True
    count_file = None if unmatched else read_file_in(folder, COUNT_FILE)
    # If the pattern leaves out some files of a series, the gaps in that series are intended.
    partly_chosen = {_split_number(name)[0] for name in unmatched} - {None}
    names = [name for name in found if _split_number(name)[0] not in partly_chosen]
    check_no_part_is_missing(folder, names, count_file, _HOW_TO_PLAY_SOME)
    return bool(count_file)


def check_no_part_is_missing(
    folder: object, names: Collection[str], count_file: bytes | None, advice: str
) -> None:
    """Raise `InputError` if a count file, or else a gap in the numbering, shows missing files.

    Args:
        folder: The folder, for the message.
        names: The shards, or other parts of a data set, that were found there.
        count_file: The content of the folder's `COUNT_FILE`, if it has one.
        advice: A sentence that says how to use only the files that are there.
    """
    if stated := re.search(rb"\d{1,9}", count_file or b""):
        if int(stated[0]) != len(names):
            raise InputError(
                f"{COUNT_FILE} in {folder} says {int(stated[0]):,} shards, but {len(names):,} "
                f"were found. Copy the folder again. {advice}"
            )
    elif gaps := _describe_gaps(names):
        raise InputError(f"{folder} lacks {first_few(gaps)}. Copy the folder again. {advice}")


def _expand_braces(pattern: Location) -> list[str]:
    too_many = InputError(f"{pattern!r} names more than {_MAX_SHARDS:,} shards")
    # braceexpand builds a whole range before it yields a name, so a huge one is refused first.
    ranges = re.findall(r"(-?\d{1,30})\.\.(-?\d{1,30})", pattern.with_secrets)
    if sum(abs(int(last) - int(first)) for first, last in ranges) > _MAX_SHARDS:
        raise too_many
    try:
        names = list(islice(braceexpand(pattern.with_secrets, escape=False), _MAX_SHARDS + 1))
    except (UnbalancedBracesError, RecursionError):
        raise InputError(f"the braces in {pattern!r} do not pair up") from None
    if len(names) > _MAX_SHARDS:
        raise too_many
    return names


def _find(name: str, root: Location) -> list[Location]:
    """Return the shards that a file name, a folder or a glob selects."""
    location = resolve(name, root)
    if location.is_url:
        return _find_remote(location)
    if os.path.isdir(location.with_secrets):
        return _shards_in_folder(location)
    if os.path.exists(location.with_secrets):
        return [location]

    start = root.with_secrets
    found = natsorted(glob.glob(os.path.expanduser(bundled.resolve(name)), root_dir=start))
    if not found:
        advice = "" if os.path.isdir(start) else "; point `stream.root` at the packed data"
        raise InputError(f"there is no shard at {location}{advice}")
    paths = (os.path.abspath(os.path.join(start, each)) for each in found)
    matches = [(Location(path), os.path.isdir(path)) for path in paths]
    return _shards_in_matches(matches, location.name)


def _find_remote(url: Location) -> list[Location]:
    transport.check_url(url)
    on_web = url.scheme in transport.WEB_SCHEMES
    pattern = url.address if on_web else url.with_secrets  # On a store, `?` is a wildcard.
    parts = pattern.rstrip("/").split("/")
    origin, path = parts[:3], parts[3:]  # The scheme and the host are never patterns.
    if not any("*" in part for part in path):
        return [url] if _TAR_ARCHIVE.fullmatch(url.name) else _shards_in_folder(url)
    fixed = list(takewhile(lambda part: not _is_glob(part), path))
    start = Location("/".join(origin + fixed) + (url.query if on_web else ""))
    matches = natsorted(_glob_remote(start, path[len(fixed) :]), key=lambda match: match[0].address)
    if not matches:
        raise InputError(f"there is no shard at {url}")
    return _shards_in_matches(matches, path[-1])


def _glob_remote(folder: Location, parts: Sequence[str]) -> Iterator[tuple[Location, bool]]:
    """Yield what a glob matches below a remote folder, and whether each match is a folder."""
    part, *rest = parts
    if part == "**":
        yield from _glob_remote(folder, rest or ["*.tar"])
    for entry in _names_in(folder):
        name, is_folder = entry.removesuffix("/"), entry.endswith("/")
        if part == "**":
            if is_folder:
                yield from _glob_remote(folder / name, parts)
        elif _name_matches(part, name):
            if not rest:
                yield folder / name, is_folder
            elif is_folder:
                yield from _glob_remote(folder / name, rest)


def _is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")


def _name_matches(pattern: str, name: str) -> bool:
    """Match a name as it is, or as a web server's links encode it."""
    return fnmatchcase(name, pattern) or fnmatchcase(unquote(name), pattern)


def _shards_in_matches(matches: Sequence[tuple[Location, bool]], pattern: str) -> list[Location]:
    """Return the shards that a glob matched. `pattern` is the glob's part after the last slash."""
    shards, files_in = list[Location](), defaultdict[Location, set[str]](set)
    for match, is_folder in matches:
        shards += _shards_in_folder(match) if is_folder else [match]
        if not is_folder and _is_glob(pattern):
            files_in[match.folder].add(match.name)
    for folder, found in files_in.items():
        unmatched = {name for name in _names_in(folder) if name.endswith(".tar")} - found
        check_folder_is_complete(folder, found, partial(_name_matches, pattern), unmatched)
    return shards


def _shards_in_folder(folder: Location) -> list[Location]:
    # A server may forbid listing a folder, so a remote folder's manifest is used if it has one.
    if folder.is_url and (packed := manifest_in(folder)):
        return [folder / name for name in packed.shards]
    names = _names_in(folder)
    tars = natsorted(name for name in names if name.endswith(".tar"))
    is_confirmed = check_folder_is_complete(folder, tars, lambda _: True)
    if not is_confirmed:
        archives = filter(None, map(_TAR_ARCHIVE.fullmatch, names))
        if compressed := natsorted(each[0] for each in archives if f"{each[1]}.tar" not in tars):
            raise InputError(
                f"{folder} holds {first_few(compressed)}, but only files that end in .tar can be "
                "played. Convert the folder with `streamtta pack`, or end `shards` in `/*.tar` to "
                "leave those out"
            )
    if not tars:
        raise InputError(f"{folder} holds no .tar shards; make them with `streamtta pack`")
    return [folder / name for name in tars]


def _names_in(folder: Location) -> list[str]:
    """Return the names in a folder that are not hidden."""
    if folder.is_url:
        return [name for name in list_folder(folder) if not name.startswith(".")]
    return glob.glob("*", root_dir=folder.with_secrets)


def _split_number(name: str) -> tuple[_Series | None, int]:
    """Return the series and the number in a name such as `7.tar` or `train-00007-of-00012.parquet`.

    The series is None if the name has no number.
    """
    if match := re.match(r"(.*?)(\d{1,9})-of-(\d{1,9})", name):
        return _Series(match[1], int(match[3])), int(match[2])
    if match := re.fullmatch(r"(.*?)(\d{1,9})\.\D*", name):
        return _Series(match[1], None), int(match[2])
    return None, 0


def _describe_gaps(names: Iterable[str]) -> list[str]:
    """Return a phrase for each gap in the numbering of a series."""
    numbers_in = defaultdict[_Series, set[int]](set)
    for series, number in map(_split_number, names):
        if series:
            numbers_in[series].add(number)
    gaps = []
    for (prefix, total), numbers in numbers_in.items():
        if total and len(numbers) < total:
            gaps.append(f"{total - len(numbers)} of the {total} files {prefix}*")
        elif min(numbers) <= 1:  # Numbers that start higher, such as dates, may well have gaps.
            for before, after in pairwise(sorted(numbers)):
                if after > before + 1:
                    gaps.append(_describe_gap(prefix, before + 1, after - 1))
    return gaps


def _describe_gap(prefix: str, first: int, last: int) -> str:
    numbers = f"number {first}" if first == last else f"numbers {first} to {last}"
    return f"{numbers} of {prefix}*" if prefix else numbers
