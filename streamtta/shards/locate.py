"""From the folders, files, globs and brace patterns in a scenario to a list of shards."""

import glob
import os
import re
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from braceexpand import UnbalancedBracesError, braceexpand
from natsort import natsorted

from streamtta.errors import InputError
from streamtta.shards import manifest, remote
from streamtta.shards.manifest import Manifest, parse_manifest

MAX_SHARDS = 100_000


def locate(patterns: Iterable[str], root: str) -> list[str]:
    """Patterns keep their order; what a folder or a glob holds comes in natural order."""
    return [
        shard for pattern in patterns for name in _expand(pattern) for shard in _find(name, root)
    ]


def manifest_in(folder: str) -> Manifest | None:
    name = f"{folder}/{manifest.NAME}"
    if remote.is_url(name):
        data = remote.read_if_present(name)
    else:
        data = Path(name).read_bytes() if os.path.isfile(name) else None
    return None if data is None else parse_manifest(data, name)


def _expand(pattern: str) -> list[str]:
    try:
        _refuse_long_ranges(pattern)
        names = list(islice(braceexpand(pattern, escape=False), MAX_SHARDS + 1))
    except (UnbalancedBracesError, RecursionError):
        raise InputError(f"the braces in {pattern!r} do not pair up") from None
    if len(names) > MAX_SHARDS:
        raise InputError(f"{pattern!r} names more than {MAX_SHARDS:,} shards")
    return names


def _refuse_long_ranges(pattern: str) -> None:
    """braceexpand spells out each range before it yields a name."""
    ranges = re.findall(r"(-?\d{1,30})\.\.(-?\d{1,30})", pattern)
    if sum(abs(int(last) - int(first)) for first, last in ranges) > MAX_SHARDS:
        raise InputError(f"{pattern!r} names more than {MAX_SHARDS:,} shards")


def _find(name: str, root: str) -> list[str]:
    if name.startswith("pipe:"):
        raise InputError(f"{name!r} is a command, and a scenario runs none; give a path or a URL")
    name = os.path.expanduser(name)
    if remote.is_url(name):
        return _find_remote(name)
    if remote.is_url(root) and not os.path.isabs(name):
        return _find_remote(root if name == "." else f"{root.rstrip('/')}/{name}")

    path = os.path.abspath(os.path.join(root, name))
    matches = [path] if os.path.exists(path) else natsorted(glob.glob(name, root_dir=root))
    if not matches:
        advice = "" if os.path.isdir(root) else "; point `stream.root` at the packed data"
        raise InputError(f"there is no shard at {path}{advice}")
    paths = (os.path.abspath(os.path.join(root, match)) for match in matches)
    return [
        shard for path in paths for shard in (_in_folder(path) if os.path.isdir(path) else [path])
    ]


def _in_folder(folder: str) -> list[str]:
    names = natsorted(glob.glob("*.tar", root_dir=folder))
    packed = manifest_in(folder)
    if packed and (missing := [name for name in packed.shards if name not in names]):
        raise InputError(f"{folder} lacks {missing[0]}, which `pack` wrote there")
    if not names:
        raise InputError(f"{folder} holds no .tar shards; make them with `streamtta pack`")
    return [os.path.join(folder, name) for name in names]


def _find_remote(url: str) -> list[str]:
    if "*" not in url:
        if url.partition("?")[0].endswith(".tar"):
            return [url]
        folder = url.rstrip("/")
        if packed := manifest_in(folder):
            return [f"{folder}/{name}" for name in packed.shards]
        url = f"{folder}/*.tar"
    if not (found := remote.glob_remote(url)):
        raise InputError(f"there is no shard at {url}")
    return list(natsorted(found))
