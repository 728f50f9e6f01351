import io
import struct
import zlib

import numpy as np
import pytest
from helpers import encoded, write, write_tar
from PIL import Image

import streamtta
from streamtta.vision import decode as decoding
from streamtta.vision.decode import (
    UnreadableImageError,
    as_rgb,
    decode,
    infer_pixel_ranges,
    value_spread,
)


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("RGB", (4, 4), (9, 99, 199)).quantize(2)), (9, 99, 199)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("P", (4, 4), 0), transparency=0), (255, 255, 255)),
        (saved(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "JPEG", quality=100), (255, 0, 0)),
        (saved(Image.fromarray(np.full((4, 4), 0x4000, np.uint16))), (64, 64, 64)),
    ],
    ids=["grey", "palette", "transparent", "transparent palette", "CMYK", "16-bit"],
)
def test_images_are_read_as_a_viewer_shows_them(data, colour):
    assert decode(data).getpixel((1, 1)) == pytest.approx(colour, abs=1)
    assert as_rgb(Image.open(io.BytesIO(data))).tobytes() == decode(data).tobytes()


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.new("RGB", (8, 4)), "JPEG", exif=exif)
    opened = Image.open(io.BytesIO(data))
    assert decode(data).size == as_rgb(opened).size == (4, 8)
    assert (opened.size, opened.getexif()[0x0112]) == ((8, 4), 6)


def test_a_jpeg_whose_resolution_is_text_is_turned():
    tags = "49492a00080000000200 120103000100000006000000 1a0102000300000037320000 00000000"
    image = Image.new("L", (32, 16))
    image.paste(255, (0, 0, 16, 16))
    data = saved(image, "JPEG", exif=b"Exif\0\0" + bytes.fromhex(tags))
    for turned in decode(data), as_rgb(Image.open(io.BytesIO(data))):
        assert turned.size == (16, 32)
        assert (turned.getpixel((8, 4)), turned.getpixel((8, 28))) == ((255,) * 3, (0,) * 3)


@pytest.mark.parametrize("kind", ["TIFF", "PNG", "WEBP", "AVIF"])
def test_other_formats_are_turned_once(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.new("RGB", (8, 4)), kind, exif=exif)
    assert decode(data).size == as_rgb(Image.open(io.BytesIO(data))).size == (4, 8)


def test_avif_is_packed_and_played():
    data = saved(Image.new("RGB", (16, 16), (9, 99, 199)), "AVIF", quality=100)
    write("raw/a/1.avif", data)
    streamtta.pack("raw", "packed")
    assert played(d={"shards": "packed"})[0][1, 1] == pytest.approx([9, 99, 199], abs=2)
    with pytest.raises(UnreadableImageError):
        decode(data[:-9])


@pytest.mark.parametrize("data", [b"", b"%!PS-Adobe-3.0", encoded(0, "JPEG")[:-99], encoded()[:99]])
def test_foreign_and_cut_files_are_unreadable(data):
    with pytest.raises(UnreadableImageError):
        decode(data)


def test_the_number_of_pixels_is_limited(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 100)
    with pytest.raises(UnreadableImageError, match="over 100 pixels"):
        decode(encoded())


def deep_png(values):
    """Encode a PNG of 16-bit colour by hand, since Pillow cannot write one."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in values)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def deep_tiff(values, order="<", deflate=False, planar=False):
    height, width, channels = values.shape
    data = values.astype(values.dtype.newbyteorder(order)).tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels == 3 else 1, 273: 8, 277: channels, 278: height, 279: len(data)}
    tags |= {284: 1 + planar, 339: "?uif".index(values.dtype.kind)}
    entries = (struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


COLOUR = np.arange(768).reshape(16, 16, 3) // 3
COLOUR[..., 1] = COLOUR[::-1, :, 0]
GREY, OPAQUE = COLOUR[..., :1], np.full((16, 16, 1), 65535)
DEEP = {
    "12-bit grey": (saved(Image.fromarray(np.uint16(GREY[..., 0] * 16))), (0, 4095), GREY),
    "grey and alpha": (deep_png(np.dstack([GREY * 16, OPAQUE])), (0, 4095), GREY),
    "colour": (deep_png(np.rint(COLOUR * 4095 / 255)), (0, 4095), COLOUR),
    "colour and alpha": (deep_png(np.dstack([COLOUR * 16, OPAQUE])), (0, 4095), COLOUR),
    "colour TIFF": (deep_tiff(np.uint16(COLOUR * 4)), (0, 1023), COLOUR),
    "big-endian": (deep_tiff(np.uint16(COLOUR * 4), ">"), (0, 1023), COLOUR),
    "compressed": (deep_tiff(np.uint16(COLOUR * 4), ">", deflate=True), (0, 1023), COLOUR),
    "signed": (deep_tiff(np.int16(GREY * 8 - 1024)), (-1024, 1023), GREY),
    "32-bit": (deep_tiff(np.uint32(GREY << 24)), (0, 2**32 - 1), GREY),
    "float": (deep_tiff(np.float32(GREY / 255)), (0, 1), GREY),
    "8-bit": (saved(Image.fromarray(np.uint8(COLOUR))), (0, 4095), COLOUR),
}


@pytest.mark.parametrize(("data", "pixel_range", "expected"), DEEP.values(), ids=DEEP)
def test_a_stated_range_gives_back_every_level(data, pixel_range, expected):
    assert (np.asarray(decode(data, pixel_range)) == expected).all()


def played(**domains):
    stream = {"domains": domains, "sequence": list(domains)}
    batches = streamtta.batches({"stream": stream, "workers": 0})
    return [batch.images[0].permute(1, 2, 0).numpy() for batch in batches]


@pytest.mark.parametrize("kind", [kind for kind in DEEP if kind != "signed"])
def test_values_that_fill_a_range_need_no_stated_range(kind, caplog):
    data, _, expected = DEEP[kind]
    write_tar("x.tar", {"a.png": data, "a.cls": b"0"})
    write("raw/a/1.png", data)
    streamtta.pack("raw", "packed")
    assert all(
        (pixels == expected).all()
        for pixels in played(a={"shards": "x.tar"}, b={"shards": "packed"})
    )
    assert not caplog.records


def grey(values):
    return deep_tiff(values.astype(np.float32 if values.dtype.kind == "f" else np.int32))


@pytest.mark.parametrize(
    ("values", "advised"),
    [
        (GREY * 8 - 1024, "-1024 1016"),
        (GREY * 10, "0 4095"),
        (GREY + 29000, "29000 29255"),
        (GREY / 51, "0 7"),
    ],
    ids=["signed", "dark or 12 bits", "thermal", "float"],
)
def test_an_unclear_range_stops_until_it_is_stated(values, advised):
    write("raw/a/1.tif", grey(values))
    with pytest.raises(streamtta.InputError, match=f"--pixel-range {advised}`"):
        streamtta.pack("raw", "packed")
    write_tar("x.tar", {"a.tif": grey(values), "a.cls": b"0"})
    with pytest.raises(streamtta.InputError, match=f"--pixel-range {advised}`"):
        played(d={"shards": "x.tar"})
    ends = [values.min().item(), values.max().item()]
    assert (played(d={"shards": "x.tar", "pixel_range": ends})[0] == GREY).all()


def test_a_dark_domain_stays_dark():
    day, night = ([value_spread(grey(GREY * gain))] for gain in (16, 3))
    assert infer_pixel_ranges({"day": day, "night": night}) == {
        "day": (0, 4095),
        "night": (0, 4095),
    }


def test_domains_that_fill_different_ranges_are_refused():
    day, ten_bits = ([value_spread(grey(GREY * gain))] for gain in (16, 4))
    with pytest.raises(streamtta.InputError, match=r"'day' run up to 4095 .* 'other' up to 1023"):
        infer_pixel_ranges({"day": day, "other": ten_bits})


def test_a_lone_image_is_read_only_where_one_range_is_possible():
    for values in GREY * 257, GREY / 255, GREY * 1.0:
        opened = Image.open(io.BytesIO(grey(values)))
        assert (np.asarray(decode(grey(values))) == GREY).all()
        assert (np.asarray(as_rgb(opened)) == GREY).all()
    with pytest.raises(streamtta.InputError, match=r"`pixel_range: \[0, 4095\]`"):
        decode(grey(GREY * 16))


def test_deep_colour_in_planes_is_refused_and_not_scrambled():
    with pytest.raises(UnreadableImageError, match="separate planes"):
        decode(deep_tiff(np.uint16(COLOUR), planar=True))
