import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset
from helpers import REPOSITORY, encoded, pixels, write, write_tar

import streamtta
from streamtta import InputError, pack
from streamtta.shards.samples import Samples
from streamtta.vision.decode import decode


def contents(folder):
    samples = Samples([folder], ".")
    return samples.class_names, [samples.read(number)[:3] for number in range(len(samples))]


def write_images(*paths):
    for seed, path in enumerate(paths):
        write(path, encoded(seed))


def test_class_folders_are_copied_unchanged_and_webdataset_reads_them():
    write_images("d/cat/10.png", "d/cat/9.png", "d/dog/a.b.png", "d/dog/a_b.jpg")
    for junk in (
        ".DS_Store",
        "cat/._9.png",
        ".ipynb_checkpoints/x.png",
        "cat/Thumbs.db",
        "docs/a.txt",
    ):
        write(f"d/{junk}", b"junk")
    assert pack("d", "out") == {"out": 4}
    expected = [("cat/9", 0, 1), ("cat/10", 0, 0), ("dog/a_b", 1, 2), ("dog/a_b~2", 1, 3)]
    expected = [(key, label, encoded(seed)) for key, label, seed in expected]
    assert contents("out") == (("cat", "dog"), expected)
    theirs = list(webdataset.WebDataset("out/shard-000000.tar", shardshuffle=False))
    assert [(each["__key__"], int(each["cls"]), each["png"]) for each in theirs] == expected
    assert json.loads(theirs[2]["json"]) == {"path": "dog/a.b.png"}


def test_a_tree_shares_one_class_map_and_gets_a_stream_file():
    write_images("c/fog/5/n01/a.JPEG", "c/fog/5/n02/a.JPEG", "c/no/1/n02/a.JPEG")
    assert pack("c", "out") == {"fog-5": 2, "no-1": 1}
    batches = streamtta.batches({"stream": "out/stream.yaml"}, overrides={"stream.order": "stored"})
    assert [(b.domains[0], b.labels.tolist()) for b in batches] == [
        ("fog-5", [0, 1]),
        ("no-1", [1]),
    ]


def test_domains_packed_with_other_classes_are_refused():
    write_images("a/cat/1.png", "a/dog/1.png", "b/dog/1.png")
    pack("a", "packed/a"), pack("b", "packed/b")
    stream = {"root": "packed", "domains": {n: {"shards": n} for n in "ab"}, "sequence": ["a", "b"]}
    with pytest.raises(InputError, match="class 0 is 'cat' in domain 'a', but 'dog' in domain 'b'"):
        streamtta.batches({"stream": stream})
    pack("b", "mended", classes=write("classes.txt", "cat\ndog\n"))
    assert contents("mended")[1][0][1] == 1


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("real/zebra/a b.png 0\nreal/ant/c.png 1\n", 0),
        ("\ufeffreal/zebra/a b.png\t0\r\n\r\nreal\\ant\\c.png  1", 0),
        ("real/zebra/a b.png,0\nreal/ant/c.png, 1.0\n", 0),
        ('File name;Label;\r\n"real/zebra/a b.png";"0";\r\n;;\r\nreal/ant/c.png;1;', 0),
        ("real/zebra/a b.png 1\nreal/ant/c.png 2\n", 1),
    ],
)
def test_list_files_keep_their_own_class_numbers(text, first):
    write_images("real/zebra/a b.png", "real/ant/c.png")
    pack(write("real_list.txt", text), "out", first_label=first)
    expected = [("real/zebra/a b", 0, encoded(0)), ("real/ant/c", 1, encoded(1))]
    assert contents("out") == (("zebra", "ant"), expected)


def test_no_name_leads_outside_the_output_folder():
    write_images("x.png")
    pack(write("lists/list.txt", "../x.png 0"), "out")
    assert contents("out")[1][0][0] == "__/x"
    pq.write_table(pa.table({"image": [encoded()], "label": [0], "domain": ["../up"]}), "t.parquet")
    pack("t.parquet", "deep/out")
    assert os.listdir("deep") == ["out"]


def test_cifar_arrays_split_into_five_severities():
    images = np.stack([pixels(n) for n in range(15)])
    os.mkdir("c")
    for name in "fog", "snow":
        np.save(f"c/{name}.npy", images)
    np.save("c/labels.npy", np.tile([2, 0, 1], 5).astype(np.uint8))
    assert pack("c", "out") == {f"{kind}-{n}": 3 for kind in ("fog", "snow") for n in range(1, 6)}
    _, label, image = contents("out/snow/4")[1][0]
    assert label == 2
    assert np.array_equal(decode(image), images[9])


def test_hugging_face_parquet_with_several_domains():
    table = pa.table(
        {
            "img": [{"bytes": encoded(n), "path": "same.png"} for n in range(3)],
            "kind": [1, 0, 0],
            "domain": ["art", "photo", "art"],
        }
    )
    features = {"info": {"features": {"kind": {"names": ["zebra", "ant"], "_type": "ClassLabel"}}}}
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(features)}), "t.parquet"
    )
    assert pack("t.parquet", "out") == {"art": 2, "photo": 1}
    expected = [("00000000", 1, encoded(0)), ("00000002", 0, encoded(2))]
    assert contents("out/art") == (("zebra", "ant"), expected)


def test_a_compressed_tar_is_refused_in_place_and_can_be_packed():
    write_tar(
        "x.tar.gz", {"a.png": encoded(1), "b.png": encoded(2), "a.cls": b"3", "b.cls": b"0"}, "w:gz"
    )
    with pytest.raises(InputError, match="is compressed"):
        contents("x.tar.gz")
    pack("x.tar.gz", "out")
    assert contents("out")[1] == [("a", 3, encoded(1)), ("b", 0, encoded(2))]


def test_all_bad_images_are_named_at_once_and_nothing_is_written():
    write_images("good.png")
    write("bad.png", encoded()[:80])
    listed = write("list.txt", "bad.png 0\ngood.png 0\ngone.png 0")
    with pytest.raises(InputError, match=r"(?s)list.txt:1: bad.png.*list.txt:3: gone.png"):
        pack(listed, "out")
    assert sorted(os.listdir()) == ["bad.png", "good.png", "list.txt"]
    assert pack(listed, "out", skip_unreadable=True) == {"out": 1}


def test_packing_is_reproducible_and_overwrites_nothing():
    write_images("d/a/1.png", "d/a/2.png", "d/b/1.png")
    pack("d", "1/out", shard_size=2)
    os.utime("d/a/1.png", (5, 5))
    pack("d", "2/out", shard_size=2)
    first, second = ({p.name: p.read_bytes() for p in Path(n, "out").iterdir()} for n in "12")
    assert first == second
    with pytest.raises(InputError, match="already holds something"):
        pack("d", "1/out")


def test_shards_must_match_what_pack_recorded():
    write_images("d/a/1.png", "d/a/2.png", "d/b/1.png")
    pack("d", "out", shard_size=2)
    os.replace("out/shard-000001.tar", "out/shard-000000.tar")
    with pytest.raises(InputError, match=r"lacks shard-000001\.tar"):
        contents("out")
    with pytest.raises(InputError, match="holds 1 samples, but `pack` wrote 2"):
        contents("out/shard-000000.tar")


KILLED = """
import os, signal, streamtta
from streamtta.packing.writer import DomainWriter
DomainWriter.write = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
streamtta.pack("d", "packed/out")
"""


def test_a_killed_pack_leaves_no_output_and_the_next_clears_what_it_left():
    write_images("d/a/1.png", "d/b/1.png")
    env = os.environ | {"PYTHONPATH": str(REPOSITORY)}
    assert subprocess.run([sys.executable, "-c", KILLED], env=env).returncode == -signal.SIGKILL
    assert list(Path("packed").glob(".*/out"))
    assert not Path("packed/out").exists()
    pack("d", "packed/out")
    assert os.listdir("packed") == ["out"]


def test_a_new_folder_is_private_and_one_that_the_user_made_keeps_its_mode():
    write_images("d/a/1.png", "d/b/1.png")
    os.mkdir("shared")
    os.chmod("shared", 0o755)
    pack("d", "new"), pack("d", "shared")
    assert [os.stat(name).st_mode & 0o777 for name in ("new", "shared")] == [0o700, 0o755]
