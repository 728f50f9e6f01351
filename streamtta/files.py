"""All outputs are written through this module. It also reads users' text files.

A command calls `check_output` before it does its work, and then `atomic_write` or `atomic_folder`.
"""

import fcntl
import hashlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from streamtta.errors import InputError

PathLike = str | os.PathLike[str]

# A partial file is an unfinished output. Parquet readers skip it, because it starts with a dot.
_PARTIAL = re.compile(r"\.[0-9a-f]{32}\.partial")


def check_output(
    path: PathLike, is_ours: Callable[[Path], object], inputs: Iterable[PathLike] = ()
) -> None:
    """Raise `InputError` unless `path` is new, empty, or an earlier output of the same kind.

    Args:
        path: The file that a command is to write.
        is_ours: Tells from a file's content whether streamtta wrote it as this kind of output.
            An exception counts as False.
        inputs: The files that the command reads. `path` may not be one of them, or a link to one.
    """
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder, where a file is to be written")
    if not path.is_file():
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise InputError(f"{path} is an input of this command; write to another file")
    with suppress(Exception):  # A foreign file can make a reader fail in any way.
        if path.stat().st_size == 0 or is_ours(path):
            return
    raise InputError(
        f"{path} exists, and is not an earlier output of this command. It would be overwritten, "
        "so move or delete it, or write somewhere else"
    )


def content_matches(pattern: bytes) -> Callable[[Path], bool]:
    """Return a test for `check_output` that searches a file's bytes for a regular expression."""
    return lambda path: re.search(pattern, path.read_bytes()) is not None


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Open `path` for writing. Readers see the old content until the new is complete.

    A symbolic link is followed, and an existing file keeps its mode and owner. A failure to write,
    such as a full disk, raises `OSError` and leaves the old content.

    Args:
        path: The file to write. Missing folders above it are made.
        private: Whether a new file is readable only by its owner. Set it for images and secrets.
    """
    with _as_os_error(path):
        if path.exists() and not path.is_file():  # A pipe or a device cannot be replaced.
            with path.open("wb") as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        mode = 0o600 if private or target.exists() else 0o666
        with _partial_file(target.parent, mode) as (partial, file):
            yield file
            file.flush()
            os.fsync(file.fileno())
            _replace(target, partial)


@contextmanager
def atomic_folder(path: Path, private: bool = False) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once it is complete.

    `path` must be missing or empty. Links, modes and errors are handled as in `atomic_write`.
    """
    target = Path(os.path.realpath(path))
    with _as_os_error(path), _partial_file(target.parent, 0o600) as (partial, _):
        staged = _staging_folder(partial) / target.name
        staged.parent.mkdir(0o700)
        staged.mkdir(0o700 if private else 0o777)
        yield staged
        _replace(target, staged)


@contextmanager
def outdated_outputs_removed(paths: Iterable[Path]) -> Iterator[None]:
    """Delete these files. A file that the block writes again keeps its mode and symlinks."""
    targets = [path.resolve() for path in paths if path.is_file()]
    modes = {target: stat.S_IMODE(target.stat().st_mode) for target in targets}
    for target in targets:
        target.unlink(missing_ok=True)
    try:
        yield
    finally:
        for target, mode in modes.items():
            with suppress(FileNotFoundError, PermissionError):
                target.chmod(mode)


def remove_partial_files(folder: Path) -> None:
    """Delete the partial files that killed processes left in `folder` and its subfolders."""
    for each, _, _ in os.walk(folder):
        _remove_abandoned(Path(each))


@contextmanager
def _partial_file(folder: Path, mode: int) -> Iterator[tuple[Path, BinaryIO]]:
    """Make a hidden file in `folder`, and hold a lock on it to show that its writer is alive."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(folder)
    while True:
        partial = folder / f".{uuid.uuid4().hex}.partial"
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        try:
            with open(descriptor, "wb") as file:
                with suppress(OSError):  # Without working locks, no writer deletes another's file.
                    fcntl.flock(file, fcntl.LOCK_EX)
                if partial.exists():  # Another writer may have deleted it before it was locked.
                    yield partial, file
                    return
        finally:
            _remove(partial)


def _remove_abandoned(folder: Path) -> None:
    """Delete the partial files that are not locked. A killed process loses its locks."""
    with suppress(OSError):
        for name in filter(_PARTIAL.fullmatch, os.listdir(folder)):
            with suppress(OSError), (folder / name).open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(folder / name)


def _staging_folder(partial: Path) -> Path:
    return partial.with_suffix(".partial-folder")


def _remove(partial: Path) -> None:
    shutil.rmtree(_staging_folder(partial), ignore_errors=True)
    partial.unlink(missing_ok=True)


def _replace(target: Path, new: Path) -> None:
    """Put `new` in the place of `target`, with the mode and owner of what was there."""
    with suppress(FileNotFoundError):
        old = target.stat()
        # Only root may change the owner, and a user may only choose a group that they belong to.
        with suppress(OSError):
            os.chown(new, -1, old.st_gid)
            os.chown(new, old.st_uid, -1)
        with suppress(PermissionError):  # Some file systems have no modes.
            new.chmod(stat.S_IMODE(old.st_mode))
    new.replace(target)


@contextmanager
def _as_os_error(path: Path) -> Iterator[None]:
    """Raise a failure to write as an `OSError` that names `path`, and not a partial file."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        # Torch hides a full disk behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        if cause.errno and (not cause.filename or _PARTIAL.search(str(cause.filename))):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise cause from None


def folder_name(name: str) -> str:
    """Escape a name as one folder name, which is not hidden and cannot clash with an output."""
    return re.sub(
        r"^\.|\.(?=(parquet|png|yaml)$)", "%2E", quote(name, " (),+@", errors="surrogateescape")
    )


def short_folder_name(name: str) -> str:
    """Escape a name as `folder_name` does, and keep it well under the limit of 255 bytes."""
    if len(name := folder_name(name)) <= 200:
        return name
    return f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def is_hidden(name: str) -> bool:
    """Return whether a path is a hidden file, such as `._1.jpg`, or lies in a hidden folder."""
    return any(part.startswith((".", "__MACOSX")) for part in name.split("/") if part != ".")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Return the number and the stripped text of each line that is not blank."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse something stored in a format that this release does not know."""
    if found != supported:
        raise InputError(
            f"{what} has format version {found}, and this streamtta reads version {supported}; "
            "upgrade streamtta"
        )
