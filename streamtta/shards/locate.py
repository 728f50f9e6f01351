"""This module turns the folders, files, globs and ranges in a scenario into lists of shards.

Whoever names files, or a closed range of them, has chosen those. A folder, a glob or an open range
stands for all the shards that should be there, so it is checked against what declares them.
"""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from urllib.parse import unquote

from braceexpand import UnbalancedBracesError, braceexpand
from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.files import system_path
from streamtta.shards import manifest, transport
from streamtta.shards.download import listing, read_if_present
from streamtta.shards.manifest import Manifest, parse_manifest
from streamtta.shards.urls import Location, is_url

# MERGED gaps.py: This module refuses a set of files that is not all that its names or its count ...


COUNT_FILE = "nshards.txt"
"""clip-benchmark writes the number of shards here."""

Series = tuple[str, int | None]
"""What comes before the number in some files' names, and the total that the names state."""


def require_whole(
    place: object, names: Collection[str], count_file: bytes | None, advice: str
) -> None:
    """Stop if some parts of a data set are missing.

    Args:
        place: The folder, for the message.
        names: The shards, or other parts, that were found there.
        count_file: The content of its `COUNT_FILE`, if it has one.
        advice: A sentence that says how to use only the files that are there.
    """
    if stated := re.search(rb"\d{1,9}", count_file or b""):
        if int(stated[0]) != len(names):
            raise InputError(
                f"{COUNT_FILE} in {place} says {int(stated[0]):,} shards, but {len(names):,} "
                f"were found. Copy the folder again. {advice}"
            )
    elif gaps := _gaps(names):
        raise InputError(f"{place} lacks {some(gaps)}. Copy the folder again. {advice}")


def numbered(name: str) -> tuple[Series, int] | None:
    """Split a name such as `7.tar`, `serial_00007.tar` or `train-00007-of-00012.parquet`."""
    if part := re.match(r"(.*?)(\d{1,9})-of-(\d{1,9})", name):
        return (part[1], int(part[3])), int(part[2])
    if part := re.fullmatch(r"(.*?)(\d{1,9})\.\D*", name):
        return (part[1], None), int(part[2])
    return None


def _gaps(names: Iterable[str]) -> list[str]:
    numbers_in = defaultdict[Series, set[int]](set)
    for series, number in filter(None, map(numbered, names)):
        numbers_in[series].add(number)
    gaps = []
    for (stem, total), numbers in numbers_in.items():
        if total and len(numbers) < total:
            gaps.append(f"{total - len(numbers)} of the {total} files {stem}*")
        elif min(numbers) <= 1:  # other numbers, such as dates, need not be a count
            steps = pairwise(sorted(numbers))
            gaps += [_span(stem, one + 1, other - 1) for one, other in steps if other > one + 1]
    return gaps


def _span(stem: str, first: int, last: int) -> str:
    numbers = f"number {first}" if first == last else f"numbers {first} to {last}"
    return f"{numbers} of {stem}*" if stem else numbers


MAX_SHARDS = 100_000
TO_PLAY_A_PART = "To play only some shards, name them in `shards`, as in `{0..4}.tar` or a list"
_OTHER_TARS = re.compile(r"(.+?)\.(tar|tgz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE)


def is_open_ended(pattern: Location) -> bool:
    """Tell whether it has a range such as `{00000..99999}`, which means as many as there are."""
    open_range = r"[^{}*]*\{\d+\.\.9{4,}\}[^{}*/]*\.tar(\?[^{}]*)?"
    return re.fullmatch(open_range, pattern.with_secrets) is not None


def expand(pattern: Location, root: Location) -> list[Location]:
    """Spell out the braces, whether or not the files exist."""
    return [_joined(name, root) for name in _expand(pattern)]


def locate(pattern: Location, root: Location) -> list[Location]:
    """Find the shards. Those of a folder or a glob come in natural order."""
    return [shard for name in _expand(pattern) for shard in _find(name, root)]


def manifest_in(folder: Location) -> Manifest | None:
    data = read_beside(folder, manifest.NAME)
    return None if data is None else parse_manifest(data, folder / manifest.NAME)


def read_beside(folder: Location, name: str) -> bytes | None:
    if not folder.is_url:
        path = Path((folder / name).with_secrets)
        return path.read_bytes() if path.is_file() else None
    # A query may be a token for the whole folder, or a signature for one shard alone.
    tries = dict.fromkeys(each / name for each in (folder, Location(folder.address)))
    return next(filter(None, map(read_if_present, tries)), None)


def check_against_declared(
    folder: Location,
    found: Collection[str],
    is_wanted: Callable[[str], bool],
    others: Collection[str] = (),
) -> bool:
    """Stop unless the shards that a pattern found are all that it should have found.

    Args:
        folder: Where they lie.
        found: Their file names.
        is_wanted: Tells whether the pattern would match a file name.
        others: The names of the folder's shards that the pattern does not match.

    Returns:
        Whether a manifest or a count vouches for them. Otherwise only their numbers were checked.
    """
    packed = manifest_in(folder)
    if packed and (declared := set(filter(is_wanted, packed.shards))):
        if missing := natsorted(declared - set(found)):
            raise InputError(
                f"{folder} lacks {some(missing)}, which `pack` wrote there. Copy or pack it "
                f"again. {TO_PLAY_A_PART}"
            )
        if added := natsorted(set(found) - declared):
            raise InputError(
                f"{folder} holds {some(added)}, which `pack` did not write there. Move that "
                f"away. {TO_PLAY_A_PART}"
            )
        return True
    count_file = None if others else read_beside(folder, COUNT_FILE)
    # A pattern that leaves out part of a series of numbered files has chosen its gaps.
    thinned = {part[0] for part in map(numbered, others) if part}
    whole = [name for name in found if not ((part := numbered(name)) and part[0] in thinned)]
    require_whole(folder, whole, count_file, TO_PLAY_A_PART)
    return bool(count_file)


def _expand(pattern: Location) -> list[str]:
    too_many = InputError(f"{pattern!r} names more than {MAX_SHARDS:,} shards")
    # braceexpand spells out each range before it yields a name.
    ranges = re.findall(r"(-?\d{1,30})\.\.(-?\d{1,30})", pattern.with_secrets)
    if sum(abs(int(last) - int(first)) for first, last in ranges) > MAX_SHARDS:
        raise too_many
    try:
        names = list(islice(braceexpand(pattern.with_secrets, escape=False), MAX_SHARDS + 1))
    except (UnbalancedBracesError, RecursionError):
        raise InputError(f"the braces in {pattern!r} do not pair up") from None
    if len(names) > MAX_SHARDS:
        raise too_many
    return names


def _joined(name: str, root: Location) -> Location:
    if name.startswith("pipe:"):  # the command may hold secrets of any shape, so it is not shown
        raise InputError("`pipe:` is a command, and a scenario runs none; give a path or a URL")
    if is_url(name):
        return Location(name)
    path = os.path.expanduser(system_path(name))
    if root.is_url and not os.path.isabs(path):
        return root if name == "." else root / name
    return Location(os.path.abspath(os.path.join(system_path(root.with_secrets), path)))


def _find(name: str, root: Location) -> list[Location]:
    place = _joined(name, root)
    if place.is_url:
        return _find_remote(place)
    if os.path.exists(path := place.with_secrets):
        return _in_folder(place) if os.path.isdir(path) else [place]

    start = system_path(root.with_secrets)
    found = natsorted(glob.glob(os.path.expanduser(system_path(name)), root_dir=start))
    if not found:
        advice = "" if os.path.isdir(start) else "; point `stream.root` at the packed data"
        raise InputError(f"there is no shard at {place}{advice}")
    paths = (os.path.abspath(os.path.join(start, each)) for each in found)
    return _in_matches([(Location(each), os.path.isdir(each)) for each in paths], place.name)


def _find_remote(url: Location) -> list[Location]:
    transport.check_url(url)
    on_web = url.scheme in transport.WEB
    pattern = url.address if on_web else url.with_secrets  # on a store, `?` is a wildcard
    parts = pattern.rstrip("/").split("/")
    path = parts[3:]  # the scheme and the host are never patterns
    if not any("*" in part for part in path):
        return [url] if _OTHER_TARS.fullmatch(url.name) else _in_folder(url)
    fixed = 3 + next(place for place, part in enumerate(path) if _is_glob(part))
    start = Location("/".join(parts[:fixed]) + (url.query if on_web else ""))
    matches = natsorted(_walk(start, parts[fixed:]), key=lambda match: match[0].address)
    if not matches:
        raise InputError(f"there is no shard at {url}")
    return _in_matches(matches, parts[-1])


def _walk(folder: Location, parts: Sequence[str]) -> Iterator[tuple[Location, bool]]:
    """Yield what a glob matches below a remote folder, and whether each match is a folder."""
    part, *rest = parts
    if part == "**":
        yield from _walk(folder, rest or ["*.tar"])
    for entry in _names_in(folder):
        name, is_folder = entry.removesuffix("/"), entry.endswith("/")
        if part == "**" or (rest and _matches(part, name)):
            if is_folder:
                yield from _walk(folder / name, parts if part == "**" else rest)
        elif not rest and _matches(part, name):
            yield folder / name, is_folder


def _is_glob(text: str) -> bool:
    return bool(set(text) & set("*?["))


def _matches(pattern: str, name: str) -> bool:
    """Match a name as it is, or as a web server's links encode it."""
    return fnmatchcase(name, pattern) or fnmatchcase(unquote(name), pattern)


def _in_matches(matches: Sequence[tuple[Location, bool]], pattern: str) -> list[Location]:
    """Return the shards that a glob matched. `pattern` is its part after the last slash."""
    shards, files_in = list[Location](), defaultdict[Location, set[str]](set)
    for match, is_folder in matches:
        shards += _in_folder(match) if is_folder else [match]
        if not is_folder and _is_glob(pattern):
            files_in[match.folder].add(match.name)
    for folder, found in files_in.items():
        others = {name for name in _names_in(folder) if name.endswith(".tar")} - found
        check_against_declared(folder, found, partial(_matches, pattern), others)
    return shards


def _in_folder(folder: Location) -> list[Location]:
    if folder.is_url and (packed := manifest_in(folder)):  # it need not allow listing
        return [folder / name for name in packed.shards]
    names = _names_in(folder)
    tars = natsorted(name for name in names if name.endswith(".tar"))
    if not check_against_declared(folder, tars, lambda _: True):
        archives = filter(None, map(_OTHER_TARS.fullmatch, names))
        if unread := natsorted(each[0] for each in archives if f"{each[1]}.tar" not in tars):
            raise InputError(
                f"{folder} holds {some(unread)}, but only files that end in .tar can be played. "
                "Convert the folder with `streamtta pack`, or end `shards` in `/*.tar` to leave "
                "those out"
            )
    if not tars:
        raise InputError(f"{folder} holds no .tar shards; make them with `streamtta pack`")
    return [folder / name for name in tars]


def _names_in(folder: Location) -> list[str]:
    if folder.is_url:
        return [name for name in listing(folder) if not name.startswith(".")]
    return glob.glob("*", root_dir=folder.with_secrets)
