"""Class folders, under any number of levels of domain folders."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from natsort import natsorted

from streamtta.errors import InputError, some
from streamtta.files import is_hidden
from streamtta.packing.items import Collection, Domain, Item, class_numbers
from streamtta.shards.members import key_for
from streamtta.vision.decode import SUFFIXES

# Leaving these out in silence would lose samples, so they are reported as unreadable.
_OTHER_IMAGES = frozenset({"heic", "heif", "avif", "jxl", "jp2", "jfif"})


def from_folders(
    sources: Sequence[Path], classes: tuple[str, ...] | None, depth: int | None
) -> Collection:
    """`depth` counts the levels of domain folders; by default, all above most images' own."""
    places: dict[Domain, dict[str, list[Path]]] = {}
    roots: dict[Domain, Path] = {}
    for source in sources:
        counts = dict(_image_folders(source))
        levels = _usual_depth(source, counts) if depth is None else depth
        if strays := [str(source.joinpath(*parts)) for parts in counts if len(parts) <= levels]:
            raise InputError(
                f"there are images outside any class folder, in {some(strays)}; move them, or "
                "say with --depth how many levels of folders are domains"
            )
        for parts in natsorted(counts):
            domain = (source.resolve().name,) * (len(sources) > 1) + parts[:levels]
            root = source.joinpath(*parts[:levels])
            if roots.setdefault(domain, root) != root:
                raise InputError(f"{roots[domain]} and {root} would be one domain; rename one")
            places.setdefault(domain, {}).setdefault(parts[levels], []).append(
                source.joinpath(*parts)
            )

    found = {name for folders in places.values() for name in folders}
    classes = classes or tuple(sorted(found))  # as torchvision numbers them
    numbers = class_numbers(found, classes)
    items = (
        _item(domain, roots[domain], folder / file, numbers[name])
        for domain, folders in places.items()
        for name in sorted(folders)
        for folder in folders[name]
        for file in natsorted(sorted(filter(_is_image, os.listdir(folder))))
    )
    warnings = tuple(
        f"{'/'.join(domain) or sources[0]} has no images of {some(absent)}"
        for domain, folders in places.items()
        if (absent := [name for name in classes if name not in folders])
    )
    return Collection(classes, items, warnings)


def has_images(folder: Path) -> bool:
    return any(parts for parts, _ in _image_folders(folder))


def _item(domain: Domain, root: Path, file: Path, label: int) -> Item:
    path = file.relative_to(root).as_posix()
    return Item(domain, key_for(path), label, file.read_bytes, str(file), path)


def _is_image(name: str) -> bool:
    suffix = name.rpartition(".")[2].lower()
    return (suffix in SUFFIXES or suffix in _OTHER_IMAGES) and not is_hidden(name)


def _image_folders(source: Path) -> Iterator[tuple[tuple[str, ...], int]]:
    def refuse(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    for folder, subfolders, files in os.walk(source, onerror=refuse, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if not is_hidden(name))
        if count := sum(map(_is_image, files)):
            yield Path(folder).relative_to(source).parts, count


def _usual_depth(source: Path, counts: dict[tuple[str, ...], int]) -> int:
    if not counts:
        raise InputError(f"{source} holds no images, arrays, Parquet files or tars")
    images_at = Counter[int]()
    for parts, count in counts.items():
        images_at[len(parts)] += count
    return max(images_at.most_common(1)[0][0] - 1, 0)
