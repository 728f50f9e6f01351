"""Hugging Face data sets are packed with their splits, subsets and classes kept apart."""

import json
import logging
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded
from packing_helpers import contents, labels_by_key, played, samples_in, write_images, write_table

from streamtta import InputError, pack


def test_a_column_of_domains_makes_domains_that_share_the_declared_classes():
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
    assert samples_in("out/art").class_names == ("zebra", "ant")
    assert contents("out/art") == expected


@pytest.fixture
def hub(in_a_fresh_folder):
    for name in "train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001":
        write_table(f"hub/data/{name}.parquet", [0, 1], ["cat", "dog"])
    write_images("hub/assets/figure.png", "hub/.gitattributes")


@pytest.mark.parametrize(
    ("source", "options"), [("hub", {}), ("hub/data", {}), ("hub/data", {"domain_column": "split"})]
)
def test_each_split_of_a_data_set_is_a_domain(hub, source, options, caplog):
    assert pack(source, "out", **options) == {"test": 2, "train": 4}
    assert [batch.domains for batch in played()] == [["test"] * 2, ["train"] * 4]
    assert not caplog.records


def test_named_files_make_a_domain_of_each_split_if_there_are_several(hub, caplog):
    assert pack(sorted(Path("hub/data").iterdir()), "all") == {"test": 2, "train": 4}
    assert pack(sorted(Path("hub/data").glob("train*")), "one") == {"one": 4}
    assert not caplog.records


def test_a_column_of_splits_makes_domains():
    table = write_table("t.parquet", [0, 1, 0], split=["train", "test", "train"])
    assert pack(table, "out") == {"train": 2, "test": 1}


def test_a_column_of_domains_divides_each_split():
    files = [write_table(f"{name}.parquet", [0, 1], domain=["x", "y"]) for name in ("val", "test")]
    assert list(pack(files, "out")) == ["val-x", "val-y", "test-x", "test-y"]


def test_subsets_are_domains_too():
    for name in "fog/test/0000", "fog/test/0001", "snow/test-00000-of-00001":
        write_table(f"hub/{name}.parquet", [0, 1])
    assert pack("hub", "out") == {"fog-test": 4, "snow-test": 2}


def test_a_data_sets_predictions_are_not_taken_for_its_labels():
    metadata = {"info": {"features": {"predicted": {"names": ["cat", "dog"]}}}}
    table = pa.table({"image": [encoded()], "predicted": [1]})
    pq.write_table(
        table.replace_schema_metadata({"huggingface": json.dumps(metadata)}), "t.parquet"
    )
    with pytest.raises(InputError, match="say with --label-column"):
        pack("t.parquet", "out")
    pack("t.parquet", "out", unlabelled=True)
    assert played()[0].labels.tolist() == [-1]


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


def test_unlabelled_lets_a_table_lack_labels():
    pq.write_table(pa.table({"image": [encoded()]}), "t.parquet")
    pack("t.parquet", "out", unlabelled=True)
    assert labels_by_key("out") == {"00000000": -1}


def test_two_classes_of_one_name_keep_their_numbers():
    pack(write_table("t.parquet", [0, 1, 2], ["crane", "ant", "crane"]), "out")
    assert played()[0].labels.tolist() == [0, 1, 2]
