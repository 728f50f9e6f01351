"""Local shards are read as one sequence of samples, and any change to them is noticed."""

import json
import os
import subprocess
import tarfile
import time

import pytest
from helpers import encoded, write, write_domain, write_tar

from streamtta import InputError
from streamtta.shards import index
from streamtta.shards.index import NO_LABEL, Members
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


def test_members_are_found_by_convention_or_by_name():
    write_tar("timm.tar", {"s.png": encoded(), "s.json": json.dumps({"label": 3, "y": 1}).encode()})
    assert contents("timm.tar")[0][1] == 3
    assert contents("timm.tar", label_field="y")[0][1] == 1
    write_tar("two.tar", {"s.rgb.png": encoded(1), "s.depth.png": encoded(2), "s.y": b"2"})
    assert contents("two.tar", image="rgb.png", label="y") == [("s", 2, encoded(1))]
    with pytest.raises(InputError, match="2 image members"):
        contents("two.tar")


def test_a_plain_tar_is_read_in_a_read_only_folder(tmp_path):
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
    write_domain("d", 10)
    write_domain("split", 10, shard_size=3)
    write_domain("other", 10, label=lambda n: 0)
    digests = [Samples([name], ".").digest for name in ("d", "split", "other")]
    assert digests[0] == digests[1] != digests[2]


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
    time.sleep(0.02)  # The file system's clock must tick first.
    relabel_in_place("d/0.tar")
    after = Samples(["d"], ".")
    assert (after.labels[0], before.labels[0]) == (3, 0)
    assert after.digest != before.digest
    assert len(before) == 4
    with pytest.raises(InputError, match="has changed since it was indexed"):
        before.read(0)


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
