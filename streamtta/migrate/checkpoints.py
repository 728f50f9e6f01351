"""This module upgrades the content of a model's checkpoint."""

from typing import Any

_LATER_KEYS: dict[str, Any] = {
    "arguments": {},
    "config": None,
    "features": None,
    "labels": None,
    "subset": None,
    "answering": (),
}
_INCEPTIONS = ("googlenet", "torchvision/googlenet", "torchvision/inception_v3")


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's content in today's format."""
    if content["streamtta_format"] in (1, 2):
        content = _from_format_2(content)
    return content


def _from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Format 2 left out the keys that were empty, and format 1 is format 2 with none of them."""
    content = _LATER_KEYS | content | {"streamtta_format": 3}
    # Unless it was set, `transform_input` was off. The exception is the first release's `train`,
    # which always added a bottleneck, and whose choice is not known.
    is_inception = str(content["arch"]).partition(".")[0] in _INCEPTIONS
    if is_inception and "fc.weight_v" not in content["state_dict"]:
        content["arguments"] = {"transform_input": False} | content["arguments"]
    return content
