"""This module upgrades manifests, checkpoints, draws and scenarios, and recognises old figures."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from streamtta.migrate.methods import upgrade_options

_OPTIONAL_CHECKPOINT_KEYS: dict[str, Any] = {
    "arguments": {},
    "config": None,
    "features": None,
    "labels": None,
    "subset": None,
    "answering": (),
}
_INCEPTIONS = ("googlenet", "torchvision/googlenet", "torchvision/inception_v3")

StoredRuns = Callable[[], list[tuple[Path, np.ndarray, str]]]
"""This function returns the folder, the predictions and today's signature of each finished run."""

_STRESS_CONDITION = (
    "(the stream as given|no shift|N domains mixed|domains of (N samples|one sample)|batches of N"
    "|a horizon of N samples|a burst of N (black|noise) frames|(unshifted )?classes in runs of N"
    "|a long tail of N to 1)"
).replace("N", r"[\d,]+")
_FIRST_LINES = {
    "stress": rf"# (With|.+ loses to the source with) {_STRESS_CONDITION}\.( Give `run` .+)?",
    "tune": r"# Tuned by \S+\. To grade it on another stream, add --set stream=FILE to `run`\.",
}

# Old figures are recognised by their default sizes. A PNG has 160 dpi (6,299 dots a metre), and is
# 1,520 px wide, or 1,064 px for a stress test. A PDF is 3.3 inches wide, and an SVG 9.5 inches.
_UNMARKED_FIGURE = re.compile(
    rb"\x89PNG.{8}IHDR\0\0(\x05\xf0|\x04\x28).{,40}Software\0Matplotlib.{,80}pHYs\0\0\x18\x9b"
    rb"|%PDF.*?/MediaBox \[ 0 0 237\.6 .*/Creator \(Matplotlib"
    rb'|<\?xml.{,300}<svg [^>]*width="684pt".{,800}Matplotlib',
    re.DOTALL,
)


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return a `streamtta.json` in today's format. Each new format only added keys."""
    if manifest["format"] not in (1, 2, 3):
        return manifest
    absent: dict[str, Any] = {"unlabelled": {}, "pixel_range": None, "log": False, "settled": None}
    return absent | manifest | {"format": 4}


def upgrade_checkpoint(content: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's content in today's format."""
    if content["streamtta_format"] in (1, 2):
        content = _checkpoint_from_format_2(content)
    return content


def _checkpoint_from_format_2(content: dict[str, Any]) -> dict[str, Any]:
    """Add the optional keys. Format 2 left them out if they were empty, and format 1 had none."""
    content = _OPTIONAL_CHECKPOINT_KEYS | content | {"streamtta_format": 3}
    # Unless it was set, `transform_input` was off. The exception is the first release's `train`,
    # which always added a bottleneck, and whose choice is not known.
    is_inception = str(content["arch"]).partition(".")[0] in _INCEPTIONS
    if is_inception and "fc.weight_v" not in content["state_dict"]:
        content["arguments"] = {"transform_input": False} | content["arguments"]
    return content


def upgrade_draw(about: dict[str, Any], runs: StoredRuns) -> dict[str, Any]:
    """Return a draw's metadata in today's format."""
    if about["format"] == 1:
        renamed = {
            old: new
            for folder, predictions, new in runs()
            for old in _format_1_signatures(folder, predictions)
        }
        about = about | {"format": 2, "runs": [renamed.get(old, old) for old in about["runs"]]}
    return about


def _format_1_signatures(folder: Path, predictions: np.ndarray) -> Iterator[str]:
    """Yield the signatures that a format-1 draw may have stored for the run in `folder`."""
    record = json.loads((folder / "run.json").read_bytes())
    model = record["settings"]["model"]
    # The record may have gained `truncate_crop` after the draw, if it was upgraded and rewritten.
    for described in model, {key: model[key] for key in model if key != "truncate_crop"}:
        task = json.dumps([record["hashes"]["stream"], record["hashes"]["weights"], described])
        digest = hashlib.sha256(task.encode() + predictions.astype("<i4").tobytes())
        yield f"{record['learner']}, seed {record['seed']}, {digest.hexdigest()[:16]}"


def format_1_writer(text: str) -> str | None:
    """Return `stress` or `tune` if that command wrote this scenario in format 1, and else None.

    Format 1 has no mark of its own, so it is recognised by the exact comment on its first line. A
    scenario that a person wrote is never changed.
    """
    line = text.partition("\n")[0]
    return next((name for name, first in _FIRST_LINES.items() if re.fullmatch(first, line)), None)


def upgrade_scenario(text: str, scenario: Any) -> Any:
    """Return today's content of a scenario file, given its text and its plain content."""
    if not (command := format_1_writer(text)) or not isinstance(scenario, dict):
        return scenario
    scenario = dict(scenario)
    if isinstance(scenario.get("learners"), list):
        scenario["learners"] = list(map(_upgrade_learner, scenario["learners"]))
    if command == "stress" and isinstance(scenario.get("stream"), dict):
        # A segment without an order was shuffled, even that of a log.
        scenario["stream"] = {"order": "shuffled"} | scenario["stream"]
    return scenario


def _upgrade_learner(entry: Any) -> Any:
    if not isinstance(entry, dict) or not isinstance(method := entry.get("method"), str):
        return entry
    entry = upgrade_options(method, entry)
    if isinstance(tuned := entry.get("tuned"), dict) and isinstance(tuned.get("chose"), dict):
        entry["tuned"] = tuned | {"chose": upgrade_options(method, tuned["chose"])}
    return entry


def is_unmarked_figure(content: bytes) -> bool:
    """Return whether this is a figure that streamtta drew before it put its name in its figures."""
    return _UNMARKED_FIGURE.match(content) is not None
