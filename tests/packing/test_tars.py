"""Compressed tars are converted into shards."""

import pytest
from helpers import encoded, write_tar
from packing_helpers import contents, labels_by_key

from streamtta import InputError, pack


def test_a_compressed_tar_is_refused_in_place_and_can_be_packed():
    members = {"a.png": encoded(1), "b.png": encoded(2), "a.cls": b"3", "b.cls": b"0"}
    write_tar("x.tar.gz", members, "w:gz")
    with pytest.raises(InputError, match="is compressed"):
        contents("x.tar.gz")
    pack("x.tar.gz", "out")
    assert contents("out") == [("a", 3, encoded(1)), ("b", 0, encoded(2))]


def test_unlabelled_lets_a_tar_lack_labels():
    pack(write_tar("x.tar.gz", {"a.png": encoded()}, "w:gz"), "out", unlabelled=True)
    assert labels_by_key("out") == {"a": -1}
