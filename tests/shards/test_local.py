import json
import os
import subprocess
import tarfile
import time
from pathlib import Path

import pytest
from helpers import encoded, write, write_domain, write_tar

from streamtta import InputError
from streamtta.shards import index
from streamtta.shards.index import NO_LABEL, Members
from streamtta.shards.manifest import Manifest
from streamtta.shards.samples import Samples


def contents(*patterns, **members):
    samples = Samples(patterns, ".", Members(**members))
    return [samples.read(number)[:3] for number in range(len(samples))]


def test_ccc_shards_keep_their_order_though_keys_restart():
    for n in range(2):
        sample = {"input.jpg": encoded(n, "JPEG"), "output.cls": b"%d" % n, "info": b"x"}
        write_tar(
            f"serial_0000{n}.tar", {f"sample_0.{kind}": data for kind, data in sample.items()}
        )
    assert contents("serial_*.tar") == [("sample_0", n, encoded(n, "JPEG")) for n in range(2)]


@pytest.mark.parametrize("pattern", ["d", "d/*.tar", "d/{0..10}.tar"])
def test_numbered_shards_come_in_natural_order(pattern):
    for n in range(11):
        write_tar(f"d/{n}.tar", {"s.webp": encoded(n, "WEBP"), "s.cls": b"%d\n" % n})
    assert [label for _, label, _ in contents(pattern)] == list(range(11))


def test_members_are_found_by_convention_or_by_name():
    write_tar("timm.tar", {"s.png": encoded(), "s.json": json.dumps({"label": 3, "y": 1}).encode()})
    assert contents("timm.tar")[0][1] == 3
    assert contents("timm.tar", label_field="y")[0][1] == 1
    write_tar("two.tar", {"s.rgb.png": encoded(1), "s.depth.png": encoded(2), "s.y": b"2"})
    assert contents("two.tar", image="rgb.png", label="y") == [("s", 2, encoded(1))]
    with pytest.raises(InputError, match="2 image members"):
        contents("two.tar")


def test_a_plain_tar_in_a_read_only_folder(tmp_path):
    files = {
        "a.png": encoded(1),
        "b.png": encoded(2),
        "._a.png": b"mac",
        "b.cls": b"1",
        "a.cls": b"0",
        "README": b"",
    }
    for name, data in files.items():
        write(name, data)
    (tmp_path / "d").mkdir()
    subprocess.run(["tar", "cf", "d/x.tar", *(f"./{name}" for name in files)], check=True)
    (tmp_path / "d").chmod(0o555)
    assert contents("d") == [("a", 0, encoded(1)), ("b", 1, encoded(2))]
    assert os.listdir("d") == ["x.tar"]


@pytest.mark.parametrize("length", [0, 700, 2048, 4096])
def test_a_cut_shard_is_refused_wherever_it_was_cut(length):
    write_domain("d", 8)
    os.truncate("d/0.tar", length)
    with pytest.raises(InputError, match="cut short"):
        contents("d")


def test_shards_are_indexed_once_and_again_when_they_change(monkeypatch):
    write_domain("d", 4)
    built, build = [], index.build_index
    monkeypatch.setattr(index, "build_index", lambda *given: built.append(1) or build(*given))
    assert contents("d") == contents("d")
    assert len(built) == 1
    write_domain("d", 9)
    assert len(contents("d")) == 9


def test_the_digest_follows_content_and_not_shard_size():
    for name, options in {
        "d": {},
        "split": {"shard_size": 3},
        "other": {"label": lambda n: 0},
    }.items():
        write_domain(name, 10, **options)
    digests = [Samples([name], ".").digest for name in ("d", "split", "other")]
    assert digests[0] == digests[1] != digests[2]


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
        contents(pattern)
    assert os.listdir() == []


def test_checksums_tell_which_samples_two_domains_share():
    write_domain("d", 10)
    write_domain("part", 4, shard_size=3, label=lambda n: 0)
    write_domain("other", 10, seed=1)
    whole, part, other = (set(Samples([name], ".").checksums) for name in ("d", "part", "other"))
    assert (len(whole), len(whole & part), len(whole & other)) == (10, 4, 0)


def test_a_key_list_chooses_and_orders_samples():
    write_domain("d", 20)
    samples = Samples(["d"], ".").listed_in(write("keys.txt", "\ufeff00017.JPEG\r\n\r\n00002"))
    assert [samples.read(n).key for n in range(len(samples))] == ["00017", "00002"]
    with pytest.raises(InputError, match="lack: 00099"):
        Samples(["d"], ".").listed_in(write("keys.txt", "00099"))


def test_a_key_list_names_one_sample_on_each_line():
    write_domain("d", 2)
    with pytest.raises(InputError, match=r"more than once: 00001, 00001\.png"):
        Samples(["d"], ".").listed_in(write("keys.txt", "00001\n00000\n00001.png"))
    with pytest.raises(InputError, match="several samples share: 00001"):
        Samples(["d", "d"], ".").listed_in(write("keys.txt", "00001"))


def relabel_in_place(path):
    before = os.stat(path)
    with tarfile.open(path) as tar:
        offset = tar.getmember("00000.cls").offset_data
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"3")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_changed_label_is_noticed_though_size_and_time_are_the_same():
    write_domain("d", 4)
    before = Samples(["d"], ".")
    time.sleep(0.02)  # past the tick of the file system's clock
    relabel_in_place("d/0.tar")
    after = Samples(["d"], ".")
    assert (after.labels[0], before.labels[0]) == (3, 0)
    assert after.digest != before.digest
    len(before)
    with pytest.raises(InputError, match="has changed since it was indexed"):
        before.read(0)


WHOLE_FOLDER = ["d", "d/*.tar", "d*", "d/{0..9999}.tar"]


@pytest.mark.parametrize("pattern", WHOLE_FOLDER)
def test_fewer_shards_than_nshards_says_are_refused(pattern):
    write_domain("d", 2, shard_size=1)
    write("d/nshards.txt", "2\n")
    assert len(contents(pattern)) == 2
    write("d/nshards.txt", "5\n")
    with pytest.raises(InputError, match=r"says 5 shards, but 2 were found.*name them in `shards`"):
        contents(pattern)
    assert len(contents("d/{0..1}.tar")) == 2


@pytest.mark.parametrize("pattern", [*WHOLE_FOLDER, "d/{0..3}.tar"])
def test_a_gap_in_the_numbers_is_refused(pattern):
    write_domain("d", 4, shard_size=1)
    os.remove("d/2.tar")
    with pytest.raises(InputError, match=r"lacks number 2|no shard at .*/2\.tar"):
        contents(pattern)
    assert [key for key, _, _ in contents("d/{0,1,3}.tar")] == ["00000", "00001", "00003"]


def test_a_glob_is_checked_only_for_the_series_that_it_takes_whole():
    for name in "a0", "a1", "a10", "b0", "b2", "c-0-of-2":
        write_tar(f"d/{name}.tar", {f"{name}.png": encoded(), f"{name}.cls": b"0"})
    assert [key for key, _, _ in contents("d/a1*.tar")] == ["a1", "a10"]
    with pytest.raises(InputError, match=r"lacks number 1 of b\*\."):
        contents("d/b*.tar")
    with pytest.raises(InputError, match="lacks 1 of the 2 files c-"):
        contents("d/c*.tar")


@pytest.mark.parametrize("pattern", WHOLE_FOLDER)
def test_a_packed_folder_holds_just_the_shards_of_its_manifest(pattern):
    write_domain("d", 3, shard_size=1)
    Manifest(None, {f"{n}.tar": 1 for n in range(4)}).write(Path("d"))
    with pytest.raises(InputError, match=r"lacks 3\.tar, which `pack` wrote"):
        contents(pattern)
    assert len(contents("d/[01].tar")) == 2
    Manifest(None, {f"{n}.tar": 1 for n in range(2)}).write(Path("d"))
    with pytest.raises(InputError, match=r"holds 2\.tar, which `pack` did not write"):
        contents(pattern)


def test_a_compressed_shard_is_not_passed_over_unless_its_tar_is_there():
    write_domain("d", 2, shard_size=1)
    write("d/1.tar.gz", b"")
    assert len(contents("d")) == 2
    write("d/2.tar.gz", b"")
    with pytest.raises(InputError, match=r"holds 2\.tar\.gz, but only"):
        contents("d")
    assert len(contents("d/*.tar")) == 2


def test_an_open_range_tells_where_it_ended():
    write_domain("d", 4, shard_size=1)
    samples = Samples(["d/{0..9999}.tar"], ".")
    assert samples.range_ends == [("d/{0..9999}.tar", "3.tar", 4)]
    assert samples.digest == Samples(["d"], ".").digest


@pytest.mark.parametrize(
    "label", [{}, {"b.cls": b"-1"}, {"b.json": b'{"label": null}'}, {"b.json": b"{}"}]
)
def test_a_sample_is_unlabelled_only_if_its_domain_says_so(label):
    write_tar("x.tar", {"a.png": encoded(1), "a.cls": b"2", "b.png": encoded(2), **label})
    with pytest.raises(InputError, match="`unlabelled: true`"):
        contents("x.tar")
    assert [label for _, label, _ in contents("x.tar", unlabelled=True)] == [2, NO_LABEL]


def test_the_digest_follows_the_images_of_unlabelled_samples():
    for n in range(2):
        write_tar(f"{n}.tar", {"a.png": encoded(n)})
    assert len({Samples([f"{n}.tar"], ".", Members(unlabelled=True)).digest for n in (0, 1)}) == 2


def test_members_with_rare_suffixes_are_images():
    members = {"a.jpe": encoded(1, "JPEG"), "b.png": encoded(2), "b.mask.pbm": b"x"}
    write_tar("x.tar", members | {"a.json": b'{"label": 1}', "b.cls": b"0"})
    assert contents("x.tar") == [("a", 1, encoded(1, "JPEG")), ("b", 0, encoded(2))]
