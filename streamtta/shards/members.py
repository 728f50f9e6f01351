"""Which member of a sample is its image, and which its label."""

import json
from collections.abc import Collection
from dataclasses import dataclass

from streamtta.errors import InputError, some
from streamtta.vision.decode import RARE_SUFFIXES, SUFFIXES

NO_LABEL = -1
"""The label of a sample that has none."""

_LABEL_FIELDS = ("label", "cls", "class", "target")
_IF_UNLABELLED = "; if it is meant to have no label, give the domain `unlabelled: true`"


def split_member(name: str) -> tuple[str, str]:
    """Return a member's key and extension. The key ends at the first dot of the base name."""
    folder, slash, base = name.removeprefix("./").rpartition("/")
    stem, _, extension = base.partition(".")
    return folder + slash + stem, extension.lower()


def key_for(path: str) -> str:
    """The key that `pack` gives an image: its path, less a usual suffix, with `_` for dots."""
    stem, _, suffix = path.rpartition(".")
    parts = (stem if suffix.lower() in SUFFIXES else path).replace("\\", "/").split("/")
    return "/".join(part.replace(".", "_") for part in parts if part not in ("", "."))


@dataclass(frozen=True)
class Members:
    """Extensions, such as `input.jpg`. Those left out are found by convention."""

    image: str | None = None
    label: str | None = None
    label_field: str | None = None
    unlabelled: bool = False
    """Whether a sample may lack its label, or have -1."""

    def choose(self, extensions: Collection[str]) -> tuple[str, str | None] | None:
        """Return the image's and the label's extension, or None for a file that is no sample."""
        images = _matching(extensions, self.image, SUFFIXES)
        images = images or _matching(extensions, self.image, RARE_SUFFIXES)
        labels = _matching(extensions, self.label, {"json" if self.label_field else "cls"})
        if not images and not labels:
            return None
        labels = labels or _matching(extensions, self.label, {"json"})
        if self.unlabelled and len(images) == 1 and not labels:
            return images[0], None
        for role, found in ("image", images), ("label", labels):
            if len(found) != 1:
                problem = f"has {len(found) or 'no'} {role} members among {some(list(extensions))}"
                advice = f"name the right one with `{role}`"
                if len(extensions) == 1 and images:
                    advice = "if this is an archive of class folders, unpack it and pack those"
                hint = _IF_UNLABELLED if role == "label" and not found else ""
                raise InputError(f"{problem}; {advice}{hint}")
        return images[0], labels[0]

    def parse_label(self, extension: str, data: bytes) -> int:
        try:
            label = json.loads(data) if extension.endswith("json") else int(data)
        except ValueError:
            label = data
        if isinstance(label, dict):
            fields = [self.label_field] if self.label_field else _LABEL_FIELDS
            field = next((field for field in fields if field in label), None)
            if field is None and not self.unlabelled:
                raise InputError(
                    f"has the fields {some(list(label))}; set `label_field` to one{_IF_UNLABELLED}"
                )
            label = label.get(field)
        if (absent := label in (None, NO_LABEL)) and self.unlabelled:
            return NO_LABEL
        if type(label) is not int or not 0 <= label < 2**31:
            raise InputError(
                f"has {data[:40]!r} as its label, which is no class number from 0"
                + _IF_UNLABELLED * absent
            )
        return label


def _matching(extensions: Collection[str], named: str | None, usual: Collection[str]) -> list[str]:
    if named:
        return [extension for extension in extensions if extension == named.lower().lstrip(".")]
    return [extension for extension in extensions if extension.rpartition(".")[2] in usual]
