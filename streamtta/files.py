"""Reading users' text files, and writing files safely: whole, and where they belong."""

import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from streamtta.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open `path` for writing; readers see the old content until the new is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Readers of a Parquet folder skip names that start with a dot.
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Clear away what a killed writer left. The caller must be the folder's only writer."""
    for path in folder.rglob(".*.partial"):
        path.unlink()


def folder_name(name: str) -> str:
    """A user's name as one folder that is not hidden, nor taken for one of our files."""
    return re.sub(
        r"^\.|\.(?=(parquet|png|yaml)$)", "%2E", quote(name, " (),+@", errors="surrogateescape")
    )


def short_folder_name(name: str) -> str:
    """As `folder_name`, with room to spare below the 255 bytes at which file systems stop."""
    if len(name := folder_name(name)) <= 200:
        return name
    return f"{name[:180]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def system_path(text: str) -> str:
    """A path that was read from a UTF-8 file, as `open` takes it under any locale."""
    return os.fsdecode(text.encode(errors="surrogateescape"))


def path_text(path: str) -> str:
    """A file's name as UTF-8 reads it, under any locale. Other bytes stay escaped."""
    return os.fsencode(path).decode(errors="surrogateescape")


def is_hidden(name: str) -> bool:
    """Whether a path lies in what systems and editors leave behind, such as `._*` files."""
    return any(part.startswith((".", "__MACOSX")) for part in name.split("/") if part != ".")


def read_text(path: Path) -> str:
    try:
        return Path(system_path(str(path))).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, with their numbers."""
    lines = (line.strip() for line in read_text(path).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def check_format(what: object, found: object, supported: int) -> None:
    """Refuse something stored in a format that this release does not know."""
    if found != supported:
        raise InputError(
            f"{what} has format version {found}, and this streamtta reads version {supported}; "
            "upgrade streamtta"
        )
