"""This module reads the preprocessing that timm, torchvision and `transformers` publish."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from streamtta.vision.preprocessing import Preprocessing, Sides, Triple, pair


@dataclass(frozen=True)
class LibraryPreprocessing:
    """This holds a library's published preprocessing, and the settings that the user must add."""

    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    unknown: Mapping[str, str] = field(default_factory=dict)
    """This maps each key that the user must set under `model` to the reason why."""

    def requiring(self, reason: str, *keys: str) -> "LibraryPreprocessing":
        """Return a copy in which the user must also set these keys, for this reason."""
        return replace(self, unknown={**self.unknown, **dict.fromkeys(keys, reason)})


def unknown_preprocessing(reason: str) -> LibraryPreprocessing:
    """Return a preprocessing for which the user must set both `resize` and `normalize`."""
    return LibraryPreprocessing().requiring(reason, "resize", "normalize")


def timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    import timm

    declared = timm.data.resolve_data_config(pretrained_cfg=dict(config))
    height, width = declared["input_size"][1:]
    return Preprocessing(
        resize=_sides(int(height / declared["crop_pct"]), int(width / declared["crop_pct"])),
        crop=_sides(height, width),
        keep_aspect=declared["crop_mode"] != "squash",
        interpolation=declared["interpolation"],
        mean=_triple(declared["mean"]),
        std=_triple(declared["std"]),
    )


def torchvision_preprocessing(transform: Any) -> Preprocessing:
    return Preprocessing(
        resize=transform.resize_size[0],
        crop=transform.crop_size[0],
        keep_aspect=True,
        interpolation=transform.interpolation.value,
        mean=_triple(transform.mean),
        std=_triple(transform.std),
    )


def transformers_preprocessing(processor: Any) -> LibraryPreprocessing:
    """Find the preprocessing that gives the same pixels as an image processor.

    Each family of processors interprets its flags differently. So the processor is run on a test
    image, and the candidate preprocessing whose result is closest to the processor's is chosen.
    """
    if hasattr(processor, "data_config"):
        return LibraryPreprocessing(timm_preprocessing(processor.data_config))
    colours = _measure_colours(processor)
    photo = Image.fromarray(np.random.default_rng(0).integers(256, size=(375, 503, 3), dtype="u1"))
    theirs = (_run_processor(processor, photo) * colours.std + colours.mean) * 255
    theirs = theirs[..., ::-1] if colours.bgr else theirs

    def distance(candidate: Preprocessing) -> float:
        ours = np.asarray(candidate.resized(photo))
        top, left = map(candidate.margin, ours.shape[:2], theirs.shape[:2])
        ours = ours[top : top + theirs.shape[0], left : left + theirs.shape[1]]
        return float(np.abs(ours - theirs).mean()) if ours.shape == theirs.shape else np.inf

    nearest = min(_candidates(processor, colours, theirs.shape[:2]), key=distance)
    if distance(nearest) <= 1:  # The mean error is at most 1, where pixels go up to 255.
        return LibraryPreprocessing(nearest)
    return LibraryPreprocessing(nearest).requiring(
        f"{type(processor).__name__} resizes in a way of its own. The nearest is resize "
        f"{nearest.resize} with crop {nearest.crop}; to get exactly its pixels, resize the images "
        "with the processor before packing them",
        "resize",
    )


def _run_processor(processor: Any, image: Image.Image) -> NDArray[np.float64]:
    """Return the processor's output as (height, width, 3)."""
    return processor(image, return_tensors="pt")["pixel_values"][0].movedim(0, -1).double().numpy()


def _measure_colours(processor: Any) -> Preprocessing:
    """Find the normalisation and the channel order, by running the processor on plain colours."""
    plain = (Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red"))
    processed = (_run_processor(processor, image) for image in plain)
    black, white, red = (pixels[len(pixels) // 2, pixels.shape[1] // 2] for pixels in processed)

    def declared_or_measured(measured: NDArray[np.float64], name: str) -> Triple:
        """Return the processor's exact constants if they match `measured`, or else `measured`."""
        declared = getattr(processor, name, None)
        if declared is not None and np.allclose(measured, declared, atol=1e-6):
            return _triple(declared)
        return _triple(measured.round(8) + 0.0)  # Adding zero turns -0.0 into 0.0.

    return Preprocessing(
        mean=declared_or_measured(black / (black - white), "image_mean"),
        std=declared_or_measured(1 / (white - black), "image_std"),
        bgr=bool(np.argmax(red - black) == 2),
    )


def _candidates(
    processor: Any, colours: Preprocessing, output: tuple[int, ...]
) -> Iterator[Preprocessing]:
    """Yield the ways of resizing and cropping that could give images of the size `output`."""
    if not getattr(processor, "do_resize", True):
        cropped = getattr(processor, "do_center_crop", False)
        yield replace(colours, crop=_sides(*output) if cropped else None, truncate_crop=cropped)
        return
    size = processor.size
    sides = pair(size.get("shortest_edge")) or (size.get("height"), size.get("width"))
    method = Image.Resampling(processor.resample).name.lower()
    for crop_share in 1, getattr(processor, "crop_pct", None) or 1, 224 / 256:
        resize = _sides(*(int(side / crop_share) for side in (sides if all(sides) else output)))
        for keep_aspect in False, True:
            yield replace(
                colours,
                resize=resize,
                crop=_sides(*output),
                keep_aspect=keep_aspect,
                interpolation=method,
                truncate_crop=keep_aspect or resize != _sides(*output),
            )


def _sides(height: int, width: int) -> Sides:
    return height if height == width else (height, width)


def _triple(values: Any) -> Triple:
    red, green, blue = np.broadcast_to(values, 3).tolist()
    return red, green, blue
