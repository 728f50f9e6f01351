"""Whatever is written into a tar is read back as it was meant, or the tar is refused."""

import io
import json
import tarfile
import tempfile

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from streamtta import InputError
from streamtta.shards.index import IndexRow, Members, build_index

FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
LETTERS = st.characters(codec="utf-8", exclude_characters="./\0")
PARTS = st.text(LETTERS, min_size=1, max_size=12) | st.text("aé猫 ", min_size=60, max_size=120)
KEYS = st.lists(PARTS, min_size=1, max_size=3).map("/".join)
# Images may look like a tar's end, and may fill their last block or not.
IMAGES = st.binary(max_size=40) | st.sampled_from([511, 512, 513, 2048]).map(bytes)
SAMPLES = st.dictionaries(
    KEYS, st.tuples(st.integers(0, 2**31 - 1), IMAGES), min_size=1, max_size=5
)


def tar_of(entries, kind=tarfile.PAX_FORMAT):
    """Return a tar and where its members end. Each entry is a name and bytes or header fields."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=kind, encoding="utf-8") as t:
        for name, content in entries:
            info = tarfile.TarInfo(name)
            for field, value in content.items() if isinstance(content, dict) else ():
                setattr(info, field, value)
            info.size = len(content) if isinstance(content, bytes) else 0
            t.addfile(info, io.BytesIO(content) if info.size else None)
        end = t.offset
    return file.getvalue(), end


def read_back(data):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(data)
        file.seek(0)
        rows = map(IndexRow._make, build_index(file, Members(), "it").tolist())
        return [(row.key.decode(), (row.label, row.read_image(file))) for row in rows]


@st.composite
def tars(draw):
    """Return a tar, where its members end, and its samples in the order of their first members."""
    samples, prefix = draw(SAMPLES), draw(st.sampled_from(["", "./"]))
    entries = [(None, "README", b"text"), (None, "._a.png", b"mac"), (None, "info.json", b"{}")]
    entries.append((None, "folder.png", {"type": tarfile.DIRTYPE}))
    assume(not samples.keys() & {"README", "info"})
    for key, (label, image) in samples.items():
        labels = [("cls", b"%d\n" % label), ("json", json.dumps({"label": label}).encode())]
        suffix = draw(st.sampled_from(["png", "JPEG", "input.jpg"]))
        for extension, content in (suffix, image), draw(st.sampled_from(labels)):
            entries.append((key, f"{prefix}{key}.{extension}", content))
    entries = draw(st.permutations(entries))
    try:
        data, end = tar_of([entry[1:] for entry in entries], draw(FORMATS))
    except ValueError:  # The ustar format cannot hold the longest names.
        assume(False)
    order = dict.fromkeys(key for key, _, _ in entries if key)
    return data, end, [(key, samples[key]) for key in order]


@given(tars())
def test_a_tar_is_read_back_as_it_was_written(tar):
    data, _, samples = tar
    assert read_back(data) == samples


@given(tars(), st.data())
def test_a_cut_tar_is_refused_unless_only_padding_was_lost(tar, data):
    whole, end, samples = tar
    blocks = st.integers(0, len(whole) // 512).map(lambda count: count * 512)
    for length in data.draw(st.lists(st.integers(0, len(whole)) | blocks, min_size=5)):
        if length >= end + 1024:
            assert read_back(whole[:length]) == samples
        else:
            with pytest.raises(InputError, match="cut short"):
                read_back(whole[:length])


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_is_refused_at_every_byte_before_its_end(kind):
    key = "é" * 60
    whole, end = tar_of([(f"{key}.png", bytes(1024)), (f"{key}.cls", b"1")], kind)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(whole)
        for length in reversed(range(end + 1024)):
            file.truncate(length)
            file.seek(0)
            with pytest.raises(InputError, match="cut short"):
                build_index(file, Members(), "it")


@settings(max_examples=10)
@given(tars(), tars())
def test_tars_joined_by_cat_are_not_read_as_the_first_alone(first, second):
    with pytest.raises(InputError, match="joined by `cat`"):
        read_back(first[0] + second[0])


FIRST = [("a.png", b"A"), ("a.cls", b"0")]


@pytest.mark.parametrize("damage", [b"x" * 512, bytes(1024)])
def test_a_damaged_header_does_not_end_a_tar_early(damage):
    data, _ = tar_of([*FIRST, ("b.png", b"B"), ("b.cls", b"1")])
    with pytest.raises(InputError, match="it is damaged"):
        read_back(data[:2048] + damage + data[2048 + len(damage) :])


def test_a_download_that_was_left_as_zeros_is_refused():
    with pytest.raises(InputError, match="it is damaged"):
        read_back(tar_of(FIRST)[0] + bytes(2 << 20))


@pytest.mark.parametrize(
    ("kind", "target"), [(tarfile.LNKTYPE, "a.png"), (tarfile.SYMTYPE, "../a.png")]
)
def test_a_link_is_followed_inside_the_tar_and_refused_outside(kind, target):
    linked = [("d/b.png", {"type": kind, "linkname": target}), ("d/b.cls", b"1")]
    assert read_back(tar_of(FIRST + linked)[0]) == [("a", (0, b"A")), ("d/b", (1, b"A"))]
    with pytest.raises(InputError, match="'d/b' of it is a link to a file outside"):
        read_back(tar_of(linked)[0])


def test_a_json_label_without_its_image_is_refused():
    entries = [("a.png", b"A"), ("a.json", b'{"label": 0}'), ("b.json", b'{"label": 1}')]
    with pytest.raises(InputError, match="'b' of it has a label, but no image"):
        read_back(tar_of(entries)[0])
