import bz2
import os
from datetime import UTC, date, datetime, time
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import encoded, rows, write, write_tar

import streamtta
from streamtta import InputError, pack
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


def test_rows_without_a_time_keep_their_place_where_that_is_clear():
    assert packed("path,label\nim/c.png,0\nim/a.png,1").log["path"][0].as_py() == "im/c.png"
    text = "path,time\nim/c.png,2024-03-02\nim/b.png,\nim/a.png,2024-03-03"
    assert packed(text, "some").log["path"].to_pylist() == ["im/c.png", "im/b.png", "im/a.png"]
    batch = next(
        streamtta.batches(
            {"stream": "some/stream.yaml"}, overrides={"stream.domains.some.before": "2024-03-03"}
        )
    )
    assert batch.keys == ["im/c", "im/b"]
    unsorted = text.replace("03-03", "03-01")
    with pytest.raises(
        InputError, match=r"log.csv:3 \('im/b.png'\) has no time.*--time-column none"
    ):
        packed(unsorted, "unsorted")
    assert packed(unsorted, "asis", time_column="none").keys.tolist() == [b"im/c", b"im/b", b"im/a"]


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
        ('path,label\nim/a.png,"1,000"\nim/b.png,1', "a name as its label, '1,000'"),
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


@pytest.mark.parametrize(
    "header",
    ["path,predicted_class", "filename,predicted_label", "image;modelLabel", "file,y_pred"],
)
@pytest.mark.parametrize("days", [["mon"], ["mon", "tue"]])
def test_predictions_are_not_labels(header, days):
    row = "im/a.png;1" if ";" in header else "im/a.png,1"
    pack([write(f"{day}.csv", f"{header}\n{row}") for day in days], "out")
    samples = Samples(["out"], ".")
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
    samples = packed(f"{header}\nim/a.png,dog,2024-03-02,x\nim/b.png,cat,2024-03-01,x")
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
        packed(text)
    assert packed(text, label_column="none", time_column="none").labels.tolist() == [-1]
    second = header.split(",")[1]
    assert packed(text, "chosen", label_column=second, time_column="none").labels.tolist() == [1]


def test_one_image_has_one_label():
    text = "path,label\nim/a.png,1\nim/a.png,\n./im\\a.png,1.0\nim/b.png,0"
    assert packed(text).log["path"].to_pylist() == ["im/a.png"] * 3 + ["im/b.png"]
    with pytest.raises(
        InputError, match=r"csv:2 gives 'im/a.png' the label '1'.*csv:4 gives it '2'"
    ):
        packed(text.replace("1.0", "2"), "conflict")


def test_equal_paths_in_different_folders_are_different_images():
    for label, day in enumerate(["mon", "tue"]):
        write(f"{day}/0.png", encoded(label))
        write(f"{day}/log.csv", f"path,label,camera\n0.png,{label},north")
    pack(["mon/log.csv", "tue/log.csv"], "out")
    samples = Samples(["out"], ".")
    assert rows(samples.log, "path", "label") == [("mon/0.png", "0"), ("tue/0.png", "1")]
    assert samples.read(1).image == encoded(1)


def test_a_workbook_packs_as_its_csv_does():
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("March")
    sheet.append(["Camera log"])
    sheet.append(["path", "label", "date", "time", "camera"])
    sheet.append(["im/a.png", 1, date(2024, 3, 2), time(14, 30), "north"])
    sheet.append(["im/b.png", None, date(2024, 3, 1), time(9, 5)])
    sheet.merge_cells("E3:E4")
    book.save("log.xlsx")
    pack("log.xlsx", "book")
    text = "path,label,date,time,camera\nim/a.png,1,2024-03-02,14:30,north\n"
    assert Samples(["book"], ".").log == packed(f"{text}im/b.png,,2024-03-01,9:05,north").log
    book.copy_worksheet(sheet).title = "April"
    book.save("log.xlsx")
    with pytest.raises(InputError, match="each of the worksheets 'March', 'April'"):
        pack("log.xlsx", "both")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("clip.mp4", b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", r"is a video \(MP4\); save its frames"),
        ("one.png", encoded(), r"is an image \(PNG\); pack the folder"),
        ("log.csv.bz2", bz2.compress(b"path"), r"is an archive \(BZ2\); unpack it"),
        ("log.xlsx", b"path\nim/a.png", "is damaged, locked or no workbook"),
        ("log.csv", "path\nim/a.png".encode("utf-16"), "is not UTF-8 text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(name, content, message):
    with pytest.raises(InputError, match=message):
        pack(write(name, content), "out")


@pytest.mark.parametrize(
    "row", ["{},dog,", "im/a.png,{},", "im/a.png,dog,{}", "im/a.png,dog,\nim/a.png,{},"]
)
def test_escape_characters_in_a_cell_stay_text(row, caplog):
    caplog.set_level("INFO")
    try:
        packed("path,label,time\n" + row.format('"\x1b[2Jone\ntwo"'))
        said = " ".join(caplog.messages)
    except InputError as error:
        said = str(error)
    assert "\\x1b[2Jone\\ntwo" in said
    assert "\x1b" not in said
