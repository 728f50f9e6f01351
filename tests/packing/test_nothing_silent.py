"""No file, label or pixel range is dropped, renumbered or squashed without a word."""

import io
import json
import logging
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import REPOSITORY, encoded, write, write_tar
from PIL import Image

import streamtta
from streamtta import InputError, pack
from streamtta.shards.samples import Samples

NFC, NFD, LATIN = "caf\xe9", "cafe\u0301", os.fsdecode(b"th\xe9")


def write_images(*paths):
    for seed, path in enumerate(paths):
        write(path, encoded(seed))


def write_table(path, labels, names=None, **columns):
    images = [{"bytes": encoded(n), "path": f"{n}.png"} for n in range(len(labels))]
    features = {"label": {"names": names}} if names else {}
    table = pa.table({"image": images, "label": labels, **columns})
    described = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(table.replace_schema_metadata(described), write(path, b""))
    return path


def labels_by_key(folder):
    samples = Samples([folder], ".")
    return dict(samples.read(number)[:2] for number in range(len(samples)))


def played(folder="out"):
    stream = {"stream": f"{folder}/stream.yaml"}
    return list(streamtta.batches(stream, overrides={"stream.order": "stored"}))


@pytest.mark.parametrize("layout", ["folders", "strings", "declared"])
@pytest.mark.parametrize(("order", "of_2"), [(None, 4), ("alphabetical", 4), ("numeric", 2)])
def test_numbered_classes_have_two_orders(layout, order, of_2):
    names = sorted(map(str, range(12)))
    if layout == "folders":
        write_images(*(f"d/{name}/a.png" for name in names))
    else:
        write_table("d/t.parquet", *([names] if layout == "strings" else [range(12), names]))
    pack("d", "out", class_order=order)
    samples = Samples(["out"], ".")
    assert samples.labels[names.index("2")] == samples.class_names.index("2") == of_2
    assert samples.settled is (order is not None)


def test_numeric_order_keeps_each_folders_own_number():
    write_images("d/1/a.png", "d/2/a.png", "d/5/a.png", "e/c10/a.png", "e/c9/a.png")
    pack("d", "own", class_order="numeric", first_label=1)
    assert labels_by_key("own") == {"1/a": 0, "2/a": 1, "5/a": 4}
    pack("e", "natural", class_order="numeric")
    assert labels_by_key("natural") == {"c9/a": 0, "c10/a": 1}


def test_healthy_folders_get_no_warning(caplog):
    write_images(*(f"d/{domain}/{name}/a.PNG" for domain in "xy" for name in "012"))
    write_images("d/.DS_Store", "d/x/0/Thumbs.db", "d/x/0/._a.PNG", "d/x/0/@eaDir/a/thumb.jpg")
    write("d/README.md", "text"), write("d/x/0/a.xml", "<a/>"), write("d/x/0/a.CR2", "raw")
    assert pack("d", "out") == {"x": 3, "y": 3}
    assert len(played()) == 2
    assert not caplog.records


def test_whatever_may_be_an_image_is_packed_or_stops_the_packing(caplog):
    caplog.set_level(logging.INFO, "streamtta")
    write_images("d/a/photo.jpe", "d/a/b.JFIF", "d/a/x.jpg/c.png", "d/a/.hidden.png", "d/a/bare")
    for name in "scan.dcm", "LICENSE", *(f"{n}.xmp" for n in range(9)):
        write(f"d/a/{name}", "no image")
    os.symlink("..", "d/a/loop")
    os.symlink("self", "d/a/self")
    with pytest.raises(InputError, match=r"cannot read 1 of the images.*\n.*scan\.dcm"):
        pack("d", "out", depth=0)
    pack("d", "out", depth=0, skip_unreadable=True)
    assert list(labels_by_key("out")) == ["a/b_JFIF", "a/bare", "a/photo_jpe", "a/x_jpg/c"]
    for said in "11 of the files", "scan.dcm", "a/LICENSE", ".hidden.png", "a/loop":
        assert said in caplog.text


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_further_frames_are_named(kind, caplog):
    frames, buffer = [Image.new("L", (12, 12), level) for level in (10, 200)], io.BytesIO()
    frames[0].save(buffer, kind, save_all=True, append_images=frames[1:], lossless=True)
    write(f"d/a/stack.{kind}", buffer.getvalue())
    pack("d", "out")
    assert f"only the first is played: d/a/stack.{kind}" in caplog.text
    assert played()[0].images.unique().tolist() == [10]


def test_each_split_of_a_data_set_is_a_domain(caplog):
    for name in "train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001":
        write_table(f"hub/data/{name}.parquet", [0, 1], ["cat", "dog"])
    write_images("hub/assets/figure.png", "hub/.gitattributes")
    sizes = {"test": 2, "train": 4}
    assert pack("hub", "out") == pack("hub/data", "by", domain_column="split") == sizes
    assert pack("hub/data", "folder") == pack(sorted(Path("hub/data").iterdir()), "files") == sizes
    assert [(batch.domains[0], len(batch.keys)) for batch in played()] == list(sizes.items())
    assert pack(sorted(Path("hub/data").glob("train*")), "one") == {"one": 4}
    assert not caplog.records


def test_splits_in_a_column_or_beside_a_column_of_domains_are_kept_apart():
    table = write_table("t.parquet", [0, 1, 0], split=["train", "test", "train"])
    assert pack(table, "out") == {"train": 2, "test": 1}
    files = [write_table(f"{name}.parquet", [0, 1], domain=["x", "y"]) for name in ("val", "test")]
    assert list(pack(files, "both")) == ["val-x", "val-y", "test-x", "test-y"]


def test_a_data_sets_predictions_are_not_taken_for_its_labels():
    described = {"info": {"features": {"predicted": {"names": ["cat", "dog"]}}}}
    table = pa.table({"image": [encoded()], "predicted": [1]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(described)}), "t.parquet"
    )
    with pytest.raises(InputError, match="say with --label-column"):
        pack("t.parquet", "out")
    pack("t.parquet", "out", unlabelled=True)
    assert played()[0].labels.tolist() == [-1]


def test_subsets_are_domains_too():
    for name in "fog/test/0000", "fog/test/0001", "snow/test-00000-of-00001":
        write_table(f"hub/{name}.parquet", [0, 1])
    assert pack("hub", "out") == {"fog-test": 4, "snow-test": 2}


@pytest.mark.parametrize(
    ("values", "names"),
    [
        ([1, -1, 0], ["cat", "dog"]),
        ([1, None, 0], None),
        ([1.0, float("nan"), 0.0], None),
        (["1", "-1", "0"], None),
        (["dog", None, "cat"], None),
    ],
)
def test_samples_without_a_label_are_packed_as_such(values, names, caplog):
    caplog.set_level(logging.INFO, "streamtta")
    pack(write_table("t.parquet", values, names), "out")
    assert played()[0].labels.tolist() == [1, -1, 0]
    assert "1 samples without a label" in caplog.text
    with tarfile.open("out/shard-000000.tar") as tar:
        assert "00000001.cls" not in tar.getnames()


def test_a_label_that_is_lost_later_is_not_taken_for_one_that_was_never_there():
    pack(write_table("t.parquet", [1, -1]), "out")
    write_tar("out/shard-000000.tar", {"0.png": encoded(0), "1.png": encoded(1)})
    with pytest.raises(InputError, match="2 samples without a label, but `pack` wrote 1"):
        played()


def test_two_classes_of_one_name_keep_their_numbers():
    pack(write_table("t.parquet", [0, 1, 2], ["crane", "ant", "crane"]), "out")
    assert played()[0].labels.tolist() == [0, 1, 2]


def test_labels_from_1_are_settled_by_a_flag_or_by_the_list_of_classes():
    pack(write_table("t.parquet", [1, 2]), "out", first_label=1)
    pack("t.parquet", "listed", classes=write("two.txt", "cat\ndog"))
    assert played()[0].labels.tolist() == played("listed")[0].labels.tolist() == [0, 1]
    with pytest.raises(InputError, match="say which with --first-label"):
        pack("t.parquet", "unclear", classes=write("three.txt", "cat\ndog\nowl"))


def test_an_option_that_would_be_ignored_is_refused():
    with pytest.raises(InputError, match="--depth does not apply to Parquet files"):
        pack(write_table("t.parquet", [0, 1]), "out", depth=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat/a.png 0\n./cat/a.png 1", "list.txt:2 gives ./cat/a.png the label 1, and list.txt:1"),
        ("cat/a.png 0\ncat/a.png 0", "list.txt:2 repeats list.txt:1"),
        ("dog/a.png 0\ncat/a.png 1", "gives dog/a.png the label 0, but with --classes 'dog' is 1"),
    ],
)
def test_a_list_that_repeats_or_contradicts_itself_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        pack(write("list.txt", text), "out", classes=write("classes.txt", "cat\ndog"))


def test_a_folder_that_lacks_some_of_its_files_is_refused():
    write_tar("d/0.tar", {"a.png": encoded(), "a.cls": b"0"})
    write("d/nshards.txt", "2")
    with pytest.raises(InputError, match="says 2 shards, but 1 were found"):
        pack("d", "out")
    write_table("hub/train-00000-of-00002.parquet", [0, 1])
    with pytest.raises(InputError, match="lacks 1 of the 2 files train-"):
        pack("hub", "out")


def test_the_stream_runs_whatever_the_domains_are_called():
    names = ["a\xa0b", "a b", "~", "~root", "each", "<<", "null", "1e3", "$x", "{a,b}", "[a]*", " "]
    names += ["Ж" * 100, "x" * 200, "x" * 201, LATIN, "a\nb", "a: #b", "stream.yaml", "pipe:x", "="]
    write_images(*(f"d/{name}/{LATIN}/{LATIN}.png" for name in names))
    sizes = pack("d", "out")
    assert [batch.domains for batch in played()] == [[name] for name in sizes]
    assert len({batch.images.numpy().tobytes() for batch in played()}) == len(names)
    assert {"~", "Ж" * 100, "th%E9"} <= set(sizes)
    assert Samples(["out/null"], ".").class_names == ("th%E9",)


def test_two_spellings_of_a_class_are_one_class():
    write_images(f"d/linux/{NFC}/a.png", f"d/mac/{NFD}/a.png")
    pack("d", "out")
    assert [batch.labels.tolist() for batch in played()] == [[0], [0]]
    pack("d/mac", "mac"), pack("d/mac", "listed", classes=write("classes.txt", f"tea\n{NFC}"))
    assert Samples(["out/linux", "mac"], ".").class_names == (NFC,)
    assert labels_by_key("listed") == {f"{NFD}/a": 1}


UNDER_C = r"""
import os, streamtta
from streamtta.shards.samples import Samples
streamtta.pack("d", "C/out"), streamtta.pack("list.txt", "C/listed")
streamtta.pack(os.fsdecode(b"\xc3\xa9"), "C/table")
print(ascii([Samples([name], "C").read(0).key for name in ("out/%D0%96", "../\u0416.tar")]))
"""


def test_the_locale_changes_nothing():
    write_images(f"d/Ж/{NFC}/я.png", "d/Ж/z/я.png")
    write("list.txt", f"d/Ж/{NFC}/я.png 0")
    write_table("é/t.parquet", ["я"])
    write_tar("Ж.tar", {"я.png": encoded(), "я.cls": b"0"})
    pack("d", "UTF/out"), pack("list.txt", "UTF/listed"), pack("é", "UTF/table")
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONPATH": str(REPOSITORY)}
    keys = subprocess.check_output([sys.executable, "-c", UNDER_C], env=env, text=True)
    assert keys.strip() == ascii([f"{NFC}/я", "я"])
    ours, theirs = (
        {path.relative_to(top): path.read_bytes() for path in Path(top).rglob("*.*")}
        for top in ("C", "UTF")
    )
    assert ours == theirs
