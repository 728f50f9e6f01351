"""The shards, the manifest and the stream file say exactly what was packed."""

import io
import json
import os

import pytest
import webdataset
from helpers import encoded, write, write_tar
from packing_helpers import NOT_UTF8, contents, played, samples_in, write_images, write_table
from PIL import Image

from streamtta import InputError, pack


def test_webdataset_reads_the_shards():
    write_images("d/cat/1.png", "d/dog/a.b.png")
    pack("d", "out")
    samples = list(webdataset.WebDataset("out/shard-000000.tar", shardshuffle=False))
    assert [(each["__key__"], int(each["cls"]), each["png"]) for each in samples] == [
        ("cat/1", 0, encoded(0)),
        ("dog/a_b", 1, encoded(1)),
    ]
    assert json.loads(samples[1]["json"]) == {"path": "dog/a.b.png"}


def test_a_key_that_is_taken_gets_a_number():
    write_images("d/dog/a.b.png", "d/dog/a_b.jpg")
    pack("d", "out")
    assert contents("out") == [("dog/a_b", 0, encoded(0)), ("dog/a_b~2", 0, encoded(1))]


def test_all_bad_images_are_named_at_once_and_nothing_is_written():
    write_images("good.png")
    write("bad.png", encoded()[:80])
    listed = write("list.txt", "bad.png 0\ngood.png 0\ngone.png 0")
    with pytest.raises(InputError, match=r"(?s)list.txt:1: bad.png.*list.txt:3: gone.png"):
        pack(listed, "out")
    assert sorted(os.listdir()) == ["bad.png", "good.png", "list.txt"]
    assert pack(listed, "out", skip_unreadable=True) == {"out": 1}


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP"])
def test_a_file_with_several_frames_gets_a_warning(kind, caplog):
    frames, buffer = [Image.new("L", (12, 12), level) for level in (10, 200)], io.BytesIO()
    frames[0].save(buffer, kind, save_all=True, append_images=frames[1:], lossless=True)
    write(f"d/a/stack.{kind}", buffer.getvalue())
    pack("d", "out")
    assert f"only the first is played: d/a/stack.{kind}" in caplog.text
    assert played()[0].images.unique().tolist() == [10]


def test_no_domain_name_leads_outside_the_output_folder():
    pack(write_table("t.parquet", [0], domain=["../up"]), "deep/out")
    assert os.listdir("deep") == ["out"]


def test_the_stream_runs_whatever_the_domains_are_called():
    names = ["a\xa0b", "a b", "~", "~root", "each", "<<", "null", "1e3", "$x", "{a,b}", "[a]*", " "]
    names += [
        "Ж" * 100,
        "x" * 200,
        "x" * 201,
        NOT_UTF8,
        "a\nb",
        "a: #b",
        "stream.yaml",
        "pipe:x",
        "=",
    ]
    write_images(*(f"d/{name}/{NOT_UTF8}/{NOT_UTF8}.png" for name in names))
    sizes = pack("d", "out")
    assert [batch.domains for batch in played()] == [[name] for name in sizes]
    assert len({batch.images.numpy().tobytes() for batch in played()}) == len(names)
    assert {"~", "Ж" * 100, "th%E9"} <= set(sizes)
    assert samples_in("out/null").class_names == ("th%E9",)


def test_a_missing_or_swapped_shard_contradicts_the_manifest():
    write_images("d/a/1.png", "d/a/2.png", "d/b/1.png")
    pack("d", "out", shard_size=2)
    os.replace("out/shard-000001.tar", "out/shard-000000.tar")
    with pytest.raises(InputError, match=r"lacks shard-000001\.tar"):
        samples_in("out")
    with pytest.raises(InputError, match="holds 1 samples, but `pack` wrote 2"):
        samples_in("out/shard-000000.tar")


def test_a_label_that_is_lost_later_is_not_taken_for_one_that_was_never_there():
    pack(write_table("t.parquet", [1, -1]), "out")
    write_tar("out/shard-000000.tar", {"0.png": encoded(0), "1.png": encoded(1)})
    with pytest.raises(InputError, match="2 samples without a label, but `pack` wrote 1"):
        played()
