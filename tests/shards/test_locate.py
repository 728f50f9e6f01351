"""A pattern finds all the local shards that it stands for, or it is refused."""

import os
from pathlib import Path

import pytest
from helpers import encoded, write, write_domain, write_tar

from streamtta import InputError
from streamtta.shards.manifest import Manifest
from streamtta.shards.samples import Samples

WHOLE_FOLDER = ["d", "d/*.tar", "d*", "d/{0..9999}.tar"]


def keys(pattern):
    return [key.decode() for key in Samples([pattern], ".").keys]


@pytest.mark.parametrize("pattern", ["d", "d/*.tar", "d/{0..10}.tar", "d/{0..9999}.tar"])
def test_numbered_shards_come_in_natural_order(pattern):
    for n in range(11):
        write_tar(f"d/{n}.tar", {"s.webp": encoded(n, "WEBP"), "s.cls": b"%d\n" % n})
    assert Samples([pattern], ".").labels.tolist() == list(range(11))


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("pipe:touch ran", "is a command"),
        ("{pipe,x}:touch ran", "is a command"),
        ("simplecache::file:///x.tar", "a URL is one of"),
        ("{0..999999999999}.tar", "more than 100,000"),
        ("{a,b}" * 40, "more than 100,000"),
        ("{0..3.tar", "do not pair up"),
        ("missing.tar", "there is no shard"),
    ],
)
def test_bad_patterns_are_refused(pattern, message):
    with pytest.raises(InputError, match=message):
        keys(pattern)
    assert os.listdir() == []


@pytest.mark.parametrize("pattern", WHOLE_FOLDER)
def test_fewer_shards_than_nshards_says_are_refused(pattern):
    write_domain("d", 2, shard_size=1)
    write("d/nshards.txt", "2\n")
    assert len(keys(pattern)) == 2
    write("d/nshards.txt", "5\n")
    with pytest.raises(InputError, match=r"says 5 shards, but 2 were found.*name them in `shards`"):
        keys(pattern)
    assert len(keys("d/{0..1}.tar")) == 2


@pytest.mark.parametrize("pattern", [*WHOLE_FOLDER, "d/{0..3}.tar"])
def test_a_gap_in_the_numbers_is_refused(pattern):
    write_domain("d", 4, shard_size=1)
    os.remove("d/2.tar")
    with pytest.raises(InputError, match=r"lacks number 2|no shard at .*/2\.tar"):
        keys(pattern)
    assert keys("d/{0,1,3}.tar") == ["00000", "00001", "00003"]


def test_a_glob_is_checked_only_for_the_series_that_it_takes_whole():
    for name in "a0", "a1", "a10", "b0", "b2", "c-0-of-2":
        write_tar(f"d/{name}.tar", {f"{name}.png": encoded(), f"{name}.cls": b"0"})
    assert keys("d/a1*.tar") == ["a1", "a10"]
    with pytest.raises(InputError, match=r"lacks number 1 of b\*\."):
        keys("d/b*.tar")
    with pytest.raises(InputError, match="lacks 1 of the 2 files c-"):
        keys("d/c*.tar")


@pytest.mark.parametrize("pattern", WHOLE_FOLDER)
def test_a_packed_folder_holds_just_the_shards_of_its_manifest(pattern):
    write_domain("d", 3, shard_size=1)
    Manifest(None, {f"{n}.tar": 1 for n in range(4)}).write(Path("d"))
    with pytest.raises(InputError, match=r"lacks 3\.tar, which `pack` wrote"):
        keys(pattern)
    assert len(keys("d/[01].tar")) == 2
    Manifest(None, {f"{n}.tar": 1 for n in range(2)}).write(Path("d"))
    with pytest.raises(InputError, match=r"holds 2\.tar, which `pack` did not write"):
        keys(pattern)


def test_a_compressed_shard_is_not_passed_over_unless_its_tar_is_there():
    write_domain("d", 2, shard_size=1)
    write("d/1.tar.gz", b"")
    assert len(keys("d")) == 2
    write("d/2.tar.gz", b"")
    with pytest.raises(InputError, match=r"holds 2\.tar\.gz, but only"):
        keys("d")
    assert len(keys("d/*.tar")) == 2


def test_an_open_range_tells_where_it_ended():
    write_domain("d", 4, shard_size=1)
    samples = Samples(["d/{0..9999}.tar"], ".")
    assert samples.range_ends == [("d/{0..9999}.tar", "3.tar", 4)]
    assert samples.digest == Samples(["d"], ".").digest


def test_an_open_range_notices_a_shard_far_past_a_gap():
    write_domain("d", 3, shard_size=1)
    os.rename("d/2.tar", "d/9000.tar")
    with pytest.raises(InputError, match=r"no shard at .*/2\.tar, though 9000\.tar is there"):
        keys("d/{0..9999}.tar")


def test_an_open_range_ignores_the_shards_before_its_start():
    write_domain("d", 3, shard_size=1)
    assert keys("d/{1..9999}.tar") == ["00001", "00002"]


def test_an_open_range_in_a_missing_folder_names_its_first_shard():
    with pytest.raises(InputError, match=r"no shard at .*/d/0\.tar$"):
        keys("d/{0..9999}.tar")
