"""Folders of images are packed, and no file is dropped silently."""

import logging
import os

import pytest
from helpers import encoded, rows, write
from packing_helpers import NOT_UTF8, contents, labels_by_key, played, samples_in, write_images

import streamtta
from streamtta import InputError, pack


def test_class_folders_are_copied_unchanged_in_natural_order():
    write_images("d/cat/10.png", "d/cat/9.png", "d/dog/1.png")
    assert pack("d", "out") == {"out": 3}
    assert samples_in("out").class_names == ("cat", "dog")
    assert contents("out") == [
        ("cat/9", 0, encoded(1)),
        ("cat/10", 0, encoded(0)),
        ("dog/1", 1, encoded(2)),
    ]


def test_clutter_makes_no_sample_and_no_class():
    write_images("d/cat/9.png", "d/dog/1.png")
    for name in ".DS_Store", "cat/._9.png", ".ipynb_checkpoints/x.png", "cat/Thumbs.db":
        write(f"d/{name}", b"junk")
    write("d/docs/a.txt", b"junk")
    assert pack("d", "out") == {"out": 2}
    assert samples_in("out").class_names == ("cat", "dog")


def test_a_tree_shares_one_class_map_and_gets_a_stream_file():
    write_images("c/fog/5/n01/a.JPEG", "c/fog/5/n02/a.JPEG", "c/no/1/n02/a.JPEG")
    assert pack("c", "out") == {"fog-5": 2, "no-1": 1}
    batches = streamtta.batches({"stream": "out/stream.yaml"}, overrides={"stream.order": "stored"})
    assert [(b.domains[0], b.labels.tolist()) for b in batches] == [
        ("fog-5", [0, 1]),
        ("no-1", [1]),
    ]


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


def test_loose_images_have_no_labels():
    write_images("im/a.png", "im/b.png", "im/c.png")
    assert pack("im", "out") == {"out": 3}
    (batch,) = streamtta.batches({"stream": "out/stream.yaml"})
    assert (batch.keys, batch.labels.tolist()) == (["a", "b", "c"], [-1, -1, -1])


def test_depth_makes_domains_of_folders_that_look_like_classes():
    write_images("site/north/0.png", "site/south/0.png")
    assert pack("site", "out", depth=1) == {"north": 1, "south": 1}
    assert labels_by_key("out/north") == {"0": -1}


def test_unlabelled_takes_no_folder_for_a_class():
    write_images("site/north/0.png", "site/south/0.png")
    pack("site", "out", unlabelled=True)
    assert labels_by_key("out") == {"north/0": -1, "south/0": -1}


def test_a_loose_image_may_have_a_name_that_is_not_utf8():
    write_images(f"im/{NOT_UTF8}.png")
    pack("im", "out")
    assert rows(samples_in("out").log, "path") == [("th%E9.png",)]
    assert samples_in("out").read(0).image == encoded(0)
