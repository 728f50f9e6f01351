"""A log's columns are found by their usual names, and a doubtful one stops `pack`."""

import pytest
from helpers import rows, write
from packing_helpers import pack_log, samples_in, write_images

from streamtta import InputError, pack


@pytest.fixture(autouse=True)
def images(in_a_fresh_folder):
    write_images("im/a.png", "im/b.png", "im/c.png")


@pytest.mark.parametrize(
    "header",
    ["path,predicted_class", "filename,predicted_label", "image;modelLabel", "file,y_pred"],
)
@pytest.mark.parametrize("days", [["mon"], ["mon", "tue"]])
def test_predictions_are_not_labels(header, days):
    row = "im/a.png;1" if ";" in header else "im/a.png,1"
    pack([write(f"{day}.csv", f"{header}\n{row}") for day in days], "out")
    samples = samples_in("out")
    assert samples.labels.tolist() == [-1] * len(days)
    assert samples.log.column(1).to_pylist() == ["1"] * len(days)


@pytest.mark.parametrize(
    "header",
    [
        "path,class,timestamp,note",
        "File Name,Ground truth,DateTimeOriginal,class",
        "image_path,class_name,captured_at,predicted_class",
        "filename,category,date,name",
    ],
)
def test_a_lone_candidate_for_a_column_is_used(header, caplog):
    samples = pack_log(f"{header}\nim/a.png,dog,2024-03-02,x\nim/b.png,cat,2024-03-01,x")
    assert rows(samples.log, "path", "label") == [("im/b.png", "cat"), ("im/a.png", "dog")]
    assert samples.labels.tolist() == [0, 1]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("path,class,category", "labels may be in 'class' or 'category'.*--label-column"),
        ("path,label,true_label", "labels may be in 'label' or 'true_label'"),
        ("path,class,confidence", "'class' may hold true labels.*--label-column none"),
        ("path,resnet_label,note", "'resnet_label' may hold true labels"),
        ("path,timestamp,created_at", "times may be in 'timestamp' or 'created_at'"),
    ],
)
def test_a_doubtful_column_stops_until_it_is_chosen(header, message):
    text = f"{header}\nim/a.png,1,0"
    with pytest.raises(InputError, match=message):
        pack_log(text)
    assert pack_log(text, label_column="none", time_column="none").labels.tolist() == [-1]
    second = header.split(",")[1]
    assert pack_log(text, "chosen", label_column=second, time_column="none").labels.tolist() == [1]
