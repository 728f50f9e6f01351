import os
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded, rows, write, write_tar

import streamtta
from streamtta import InputError, pack
from streamtta.packing.times import Clock
from streamtta.shards.samples import Samples

CLEAN = """path,label,time,camera
im/a.png,dog,2024-03-15 14:30:00,007
im/b.png,,2024-03-02 09:05:00,"north, gate"
im/c.png,cat,2024-03-15 14:30:00,
"""


@pytest.fixture(autouse=True)
def images(in_a_fresh_folder):
    for seed, name in enumerate("abc"):
        write(f"im/{name}.png", encoded(seed))


def packed(text, out="out", **options):
    pack(write("log.csv", text), out, **options)
    return Samples([out], ".")


def times(*cells, **clock):
    read = Clock(**clock).read(cells, lambda row: f"line {row}")
    return [moment and moment.isoformat(" ") for moment in read.to_pylist()]


def test_a_log_plays_in_time_order_and_keeps_its_columns():
    samples = packed(CLEAN)
    assert samples.class_names == ("cat", "dog")
    assert rows(samples.log, "path", "time", "camera") == [
        ("im/b.png", datetime(2024, 3, 2, 9, 5), "north, gate"),
        ("im/a.png", datetime(2024, 3, 15, 14, 30), "007"),
        ("im/c.png", datetime(2024, 3, 15, 14, 30), None),
    ]
    (batch,) = streamtta.batches({"stream": "out/stream.yaml"})
    assert (batch.keys, batch.labels.tolist()) == (["im/b", "im/a", "im/c"], [-1, 1, 0])
    assert samples.read(0).image == encoded(1)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsep=;\r\nMarch;;;\r\n\r\n Path ;LABEL;Time;camera;\r\nim/a.png;dog ;15.03.2024"
        " 14:30;007;\r\n;;;;\r\nim/b.png;NA;2.3.2024 9:05;north, gate\r\n"
        "im/c.png;cat;15.03.2024 14:30",
        "path\tlabel\ttime\tcamera\nim/a.png\tdog\t3/15/24 2:30 PM\t007\n"
        "im/b.png\t-1\t3/2/24 9:05 AM\tnorth, gate\npath\tlabel\ttime\tcamera\n"
        "im/c.png\tcat\t3/15/24 2:30 PM\n",
    ],
)
def test_a_log_reads_the_same_as_spreadsheets_save_it(text):
    ours, clean = packed(text), packed(CLEAN, "clean")
    assert ours.log.drop_columns("label") == clean.log.drop_columns("label")
    assert ours.labels.tolist() == [-1, 1, 0]


def test_parquet_gives_the_same_shards_as_csv():
    moments = [datetime(2024, 3, day, tzinfo=UTC) for day in (2, 1)]
    columns = {"PATH": ["im/a.png", "im/b.png"], "Label": [1.0, None], "time": moments, "n": [3, 4]}
    pq.write_table(pa.table(columns), "log.parquet")
    pack("log.parquet", "table")
    text = "path,label,time,n\nim/a.png,1,2024-03-02T00:00Z,3\nim/b.png,,2024-03-01T00:00Z,4"
    assert Samples(["table"], ".").digest == packed(text).digest
    assert packed(text.replace(",4", ",5"), "other").digest != Samples(["out"], ".").digest


def test_rows_without_a_time_keep_the_tables_order(caplog):
    assert packed("path,label\nim/c.png,0\nim/a.png,1").log["path"][0].as_py() == "im/c.png"
    samples = packed("path,time\nim/a.png,2024-03-02\nim/b.png,\nim/c.png,2024-03-01", "some")
    assert samples.log["path"].to_pylist() == ["im/c.png", "im/a.png", "im/b.png"]
    assert "log.csv:3; each plays after the row above" in caplog.text


def test_several_files_are_one_log_and_columns_can_be_named():
    one = write("im/1.csv", "file,Date,at\na.png,2024-03-02,10:00")
    other = write("2.csv", "File,date,at\nim/b.png,2024-03-02,9:00")
    pack([one, other], "out", image_column="file", time_column="at")
    assert rows(Samples(["out"], ".").log, "path", "time") == [
        ("im/b.png", datetime(2024, 3, 2, 9)),
        ("a.png", datetime(2024, 3, 2, 10)),
    ]


def test_several_files_of_paths_and_numbers_stay_a_domain_each():
    files = [write(f"{name}.csv", f"path,label\nim/{name}.png,0") for name in "ab"]
    assert pack(files, "lists") == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024/3/1 14:30", "14:30:00"),
        ("2024:03:01 14:30:05", "14:30:05"),
        ("2024-03-01_14-30-05", "14:30:05"),
        ("20240301143005", "14:30:05"),
        ("20240301T143005Z", "14:30:05+00:00"),
        ("1 Mar 2024 2:30 pm", "14:30:00"),
        ("2024-03-01 14:30:05.25-05:00", "14:30:05.250000-05:00"),
        ("2024-03-01 14:30 UTC+2", "14:30:00+02:00"),
        ("1709303405", "14:30:05+00:00"),
        ("1709303405250", "14:30:05.250000+00:00"),
    ],
)
def test_times_as_they_are_written(cell, expected):
    assert times(cell) == [f"2024-03-01 {expected}"]


def test_date_orders_and_time_zones():
    assert times("01/02/2024", date_order="mdy") == ["2024-01-02 00:00:00"]
    assert times("01/02/2024", "13/02/2024")[0] == "2024-02-01 00:00:00"
    assert times("2024-10-27 02:45+02:00", "2024-10-27 02:15+01:00") == [
        "2024-10-27 00:45:00+00:00",
        "2024-10-27 01:15:00+00:00",
    ]
    berlin = times("2024-07-01 12:00", "2024-07-01 10:00Z", zone="Europe/Berlin")
    assert berlin == ["2024-07-01 12:00:00+02:00"] * 2


@pytest.mark.parametrize(
    ("cells", "clock", "message"),
    [
        (["01/01/2024", "01/02/2024"], {}, "line 1: the date '01/02/2024' is ambiguous.*dmy.*mdy"),
        (["13/01/2024", "01/13/2024"], {}, "line 1: '01/13/2024' is no date in the order"),
        (["24-03-01"], {}, "ambiguous.*ymd"),
        (["10:15:00"], {}, "no date and time"),
        (["March 1"], {}, "no date and time"),
        (["1.71E+09"], {}, "no date and time"),
        (["2024-03-01 10:00 IST"], {}, "'IST'.*--time-zone"),
        (["2024-03-01 10:00Z", "2024-03-01 11:00"], {}, "line 1.*names no time zone"),
        (["2024-10-27 02:30"], {"zone": "Europe/Berlin"}, "skip or repeat"),
        ([], {"zone": "Berlin"}, "unknown time zone"),
    ],
)
def test_doubtful_times_are_named(cells, clock, message):
    with pytest.raises(InputError, match=message):
        times(*cells, **clock)


def test_labels_are_names_or_numbers():
    text = "path,label\nim/a.png,Dog\nim/b.png,2E+00\nim/c.png,"
    assert packed(text, classes=write("c.txt", "dog\ncat\nfox")).labels.tolist() == [0, 2, -1]
    with pytest.raises(InputError, match=r"log\.csv:2: the list given with --classes lacks Dog"):
        packed(text, "typo", classes=write("c.txt", "cat\nfox\nowl"))
    limits = write("limits.txt", "30\n50")
    assert packed("path,label\nim/a.png,50", "signs", classes=limits).labels.tolist() == [1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\nim/a.png,dog\nim/b.png,1", r"log.csv:2 has a name.*log.csv:3 a number"),
        ("path,note\nim/a.png,one,two", "log.csv:2 has more cells"),
        ('path,note\nim/a.png,"one\nim/b.png,two', "log.csv:2 opens a quote"),
        ("path,Note,note\nim/a.png,,", "two columns called 'note'"),
        ("path,note\nim/a.png,\n,total", "log.csv:3: the row has no path"),
        ("where,camera\nim/a.png,north", "a log needs a header with a column `path`"),
        ("path,label\n", "holds no images"),
    ],
)
def test_a_bad_log_is_refused_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        packed(text)


def test_a_path_finds_its_file_in_either_unicode_spelling():
    write("im/caf\u00e9.png", encoded(7))
    assert packed("path\nim/cafe\u0301.png").read(0).image == encoded(7)


def test_columns_stay_with_their_samples():
    text = "path,n\nim/a.png,1\nim/gone.png,2\nim/c.png,3\nim/a.png,4"
    packed(text, skip_unreadable=True, shard_size=1)
    assert rows(Samples(["out/shard-00000{2,1}.tar"], ".").log, "n") == [("4",), ("3",)]
    Path("out/shard-000000.tar").write_bytes(Path("out/shard-000001.tar").read_bytes())
    with pytest.raises(InputError, match="does not hold the samples of"):
        Samples(["out"], ".")
    os.remove("out/log.parquet")
    with pytest.raises(InputError, match=r"log\.parquet is missing"):
        Samples(["out"], ".")


def test_images_without_classes():
    write("site/north/0.png", encoded()), write("site/south/0.png", encoded())
    write_tar("x.tar.gz", {"a.png": encoded()}, "w:gz")
    pq.write_table(pa.table({"image": [encoded()]}), "t.parquet")
    assert pack("im", "loose") == {"loose": 3}
    assert pack("site", "cameras", depth=1) == {"north": 1, "south": 1}
    for number, source in enumerate(["site", "x.tar.gz", "t.parquet"]):
        pack(source, str(number), unlabelled=True)
    for out in "loose", "cameras/north", "0", "1", "2":
        assert set(Samples([out], ".").labels) == {-1}
    assert next(streamtta.batches({"stream": "loose/stream.yaml"})).keys == ["a", "b", "c"]
