"""This module decodes an image's bytes into 8-bit RGB pixels, as an image viewer would show them.

An image with more than 8 bits a channel is called deep. Its file does not say which values are
black and white, so that pixel range must be stated, or inferred from the values.
"""

import io
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from streamtta.errors import InputError

# Pillow knows many more formats. They are not allowed, because some of them start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
SUFFIXES = frozenset({"jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm"})
RARE_SUFFIXES = frozenset(
    {"jpe", "jfif", "jfi", "jif", "pjpeg", "pjp", "mpo", "apng", "dib", "pnm", "pbm", "pfm", "btf"}
    | {"avif"}
    # These cannot be read. They count as images so that they are reported, and not passed over.
    | {"heic", "heif", "jxl", "jp2"}
)
MAX_PIXELS = 80_000_000

PixelRange = tuple[float, float]
"""A pixel range gives the values that are shown as black and as white in a deep image."""

FULL_RANGE: PixelRange = (0.0, 65535.0)
_SENSOR_BITS = (8, 10, 12, 14, 32)
_OVERSHOOT = 0.05
"""Floating-point values may overshoot the pixel range by this share, as after resampling."""

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class UnreadableImageError(Exception):
    """The bytes are damaged, too large, or in a format that is not supported."""


class ValueSpread(NamedTuple):
    """A spread summarises the values of one or more deep images."""

    low: float
    high: float
    bright: float
    """The bright value is the 99th percentile, which a few hot pixels do not move."""
    is_float: bool


def decode(data: bytes, pixel_range: PixelRange | None = None) -> Image.Image:
    """Decode a file's bytes into an upright RGB image.

    A deep image needs a `pixel_range`, unless its own values allow only one of the usual ranges.
    """
    with _as_unreadable():
        image = open_image(data)
        if (values := _deep_values(image, data)) is None:
            return _opaque_rgb(_upright(image))
        return _opaque_rgb(_to_8_bits(values, pixel_range))


def as_rgb(image: Image.Image, pixel_range: PixelRange | None = None) -> Image.Image:
    """Convert an open image as `decode` would convert its file. The original is not changed."""
    with _as_unreadable():
        if image.mode.startswith(("I", "F")):
            return _opaque_rgb(_to_8_bits(_grey_values(image), pixel_range))
        return _opaque_rgb(_upright(image))


def size_of(data: bytes) -> tuple[int, int] | None:
    """Return the (height, width) of the upright image, or None if it is unreadable."""
    try:
        return decode(data, FULL_RANGE).size[::-1]
    except UnreadableImageError:
        return None


def value_spread(data: bytes) -> ValueSpread | None:
    """Return the spread of a deep image's values, or None for an 8-bit image."""
    with _as_unreadable():
        values = _deep_values(open_image(data), data)
    return None if values is None else _spread(values)


def infer_pixel_ranges(domains: Mapping[str, Sequence[ValueSpread]]) -> dict[str, PixelRange]:
    """Infer the pixel range of each domain with deep images. Raise an error if it is unclear.

    All domains share one range for integers and one for floats. A dark domain therefore stays dark,
    and is not mistaken for the output of a sensor with fewer bits.
    """
    ranges: dict[str, PixelRange] = {}
    for is_float in False, True:
        # A domain with both integers and floats gets no range, so `decode` judges each image.
        pooled = {
            name: _pooled(spreads)
            for name, spreads in domains.items()
            if {spread.is_float for spread in spreads} == {is_float}
        }
        filled = {found: name for name, each in pooled.items() if (found := _filled_range(each))}
        if len(filled) > 1:
            (one, first), (other, second), *_ = filled.items()
            raise InputError(
                f"the values of domain {first!r} run up to {one[1]:.10g} and those of {second!r} "
                f"up to {other[1]:.10g}, so one is darker or has fewer bits. Set `pixel_range` on "
                "each domain, or pack with --pixel-range"
            )
        shared = next(iter(filled), None)
        for name, spread in pooled.items():
            if shared and _fits(spread, shared):
                ranges[name] = shared
            # A domain of a single colour is accepted, if its value allows only one range.
            elif spread.low != spread.high or not _only_possible_range(spread):
                raise InputError(f"domain {name!r} has {_describe_unclear_range(spread)}")
    return ranges


def open_image(data: bytes) -> ImageFile.ImageFile:
    """Read an image's header, and refuse what cannot be decoded safely."""
    with _as_unreadable():
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is over {MAX_PIXELS:,} pixels")
        tags = getattr(image, "tag_v2", {})
        planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and image.mode.startswith("RGB")
        if planar and max(tags[ExifTags.Base.BitsPerSample]) > 8 and image.tile[0][0] == "raw":
            # Pillow would read each byte as a pixel.
            raise ValueError("16-bit colour in separate planes; save it interleaved")
        return image


@contextmanager
def _as_unreadable() -> Iterator[None]:
    """Turn the many errors that Pillow raises for a bad file into `UnreadableImageError`."""
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableImageError(
            f"not an image in {', '.join(FORMATS)} format, or a TIFF of a kind that Pillow lacks, "
            "such as 64-bit or floating-point colour"
        ) from None
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(str(error)) from None


def _deep_values(image: ImageFile.ImageFile, data: bytes) -> NDArray[Any] | None:
    """Return the stored values of a deep image, or None for an 8-bit image."""
    if image.mode.startswith(("I", "F")):
        return _grey_values(image)
    raw_mode = _raw_mode(image)
    if ";16" not in raw_mode or not raw_mode.startswith(("RGB", "LA")):
        return None
    if raw_mode == "LA;16B":  # Its four bytes fit in one RGBA pixel.
        return _read_in_raw_mode(image, "RGBA").view(">u2")
    # Pillow keeps only the high byte of 16-bit colour. Reading the file again with the opposite
    # byte order gives the low byte.
    is_little_endian = raw_mode.endswith(("L", "N") if sys.byteorder == "little" else "L")
    low = _read_in_raw_mode(open_image(data), raw_mode[:-1] + ("B" if is_little_endian else "L"))
    return _read_in_raw_mode(image, raw_mode).astype(np.uint16) << 8 | low


def _grey_values(image: Image.Image) -> NDArray[Any]:
    tags = getattr(image, "tag_v2", None)
    signed = tags is None or tags.get(ExifTags.Base.SampleFormat) == (2,)
    values = np.asarray(_upright(image))
    # Pillow reads all 32-bit integers as signed.
    return values if signed or image.mode != "I" else values.view(np.uint32)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Return how a PNG or TIFF file stores a pixel: Pillow's raw mode, such as `RGB;16B`."""
    arguments: Any = image.tile[0][3] if image.format in ("PNG", "TIFF") and image.tile else ""
    return arguments if isinstance(arguments, str) else arguments[0]


def _read_in_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> NDArray[np.uint8]:
    """Decode the image as if its pixels were stored in this raw mode."""
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(_upright(image))


def _upright(image: Image.Image) -> Image.Image:
    """Rotate or flip the image as its EXIF orientation says.

    Pillow's `exif_transpose` is not used, because it also rewrites the tags, and fails on any tag
    of an unusual type.
    """
    image.load()  # Pillow rotates a TIFF as it loads, and then removes the tag.
    transpose = _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if transpose is None else image.transpose(transpose)


def _opaque_rgb(image: Image.Image) -> Image.Image:
    """Convert the image to RGB, with a white background behind any transparency."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(values: NDArray[Any], pixel_range: PixelRange | None) -> Image.Image:
    """Scale a deep image's values to 8 bits."""
    if pixel_range is None:
        spread = _spread(values)
        if (pixel_range := _only_possible_range(spread)) is None:
            raise InputError(f"an image has {_describe_unclear_range(spread)}")
    low, high = pixel_range
    levels = np.nan_to_num((values.astype(np.float64) - low) * (256 / (high - low)))
    pixels = levels.clip(0, 255).astype(np.uint8)
    if _has_alpha(values):  # The alpha channel always uses all 16 bits.
        pixels[..., -1] = values[..., -1] >> 8
    return Image.fromarray(pixels)


def _has_alpha(values: NDArray[Any]) -> bool:
    return values.shape[2:] in ((2,), (4,))


def _spread(values: NDArray[Any]) -> ValueSpread:
    values = values[..., :-1] if _has_alpha(values) else values
    finite = values[np.isfinite(values)]
    ends = np.percentile(finite, [0, 100, 99], method="higher") if finite.size else np.zeros(3)
    low, high, bright = ends.tolist()
    return ValueSpread(low, high, bright, values.dtype.kind == "f")


def _pooled(spreads: Iterable[ValueSpread]) -> ValueSpread:
    lows, highs, brights, kinds = zip(*spreads, strict=True)
    return ValueSpread(min(lows), max(highs), max(brights), kinds[0])


def _fits(spread: ValueSpread, pixel_range: PixelRange) -> bool:
    white = pixel_range[1]
    if spread.is_float:
        return spread.low >= -_OVERSHOOT * white and spread.bright <= (1 + _OVERSHOOT) * white
    return spread.low >= 0 and spread.high <= white


def _only_possible_range(spread: ValueSpread) -> PixelRange | None:
    """Return the only usual range that fits these values, or None if none or several could."""
    if spread.is_float:
        pixel_range = (0.0, 255.0 if spread.bright > 64 else 1.0)
        return pixel_range if _fits(spread, pixel_range) else None
    needs_16_bits = spread.bright >= 2**14 or spread.high == 0
    return FULL_RANGE if needs_16_bits and _fits(spread, FULL_RANGE) else None


def _filled_range(spread: ValueSpread) -> PixelRange | None:
    """Return the usual range, such as 0 to 4095, that a whole domain's values fill, or None."""
    if spread.is_float:
        return _only_possible_range(spread) if spread.high > 0 else None
    # Values that stop just short of a power of two come from a sensor of that many bits.
    tops = (2.0**bits - 1 for bits in _SENSOR_BITS)
    white = next((top for top in tops if 0.9 * top <= spread.high <= top), FULL_RANGE[1])
    is_filled = _fits(spread, (0, white)) and spread.bright - spread.low >= white / 3
    return (0.0, white) if is_filled else None


def _describe_unclear_range(spread: ValueSpread) -> str:
    """Describe values whose range is unclear, and suggest a `pixel_range` for them."""
    top = spread.bright if 0 < 4 * spread.bright < spread.high else spread.high
    if spread.low < 0 or top / 2 < spread.low < top:
        low, high = spread.low, max(top, spread.low + 1)
    else:
        low, high = 0, 2 ** int(top).bit_length() - 1
    return (
        f"{'floating-point' if spread.is_float else '16-bit or 32-bit'} values from "
        f"{spread.low:.10g} to {spread.high:.10g}, which do not show what is black and what is "
        f"white. State that, as with `pixel_range: [{low:.10g}, {high:.10g}]` or "
        f"`pack --pixel-range {low:.10g} {high:.10g}`"
    )
