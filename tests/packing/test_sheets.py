"""Tables are read as they were written, or refused."""

import csv
import io
from pathlib import Path

import openpyxl
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamtta import InputError
from streamtta.packing.sheets import read_list, read_sheet

# The profile in conftest.py fixes the seed.
seeded = settings(
    max_examples=150,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
cells = st.text("ab0 ,;\t|\"'\n\\é猫\u2028#", max_size=6).map(str.strip)
headers = st.lists(st.sampled_from(["label", "a, b", "x;y", "é"]), unique=True).flatmap(
    lambda others: st.permutations(["Path", *others])
)
tables = headers.flatmap(
    lambda header: st.tuples(
        st.just(header), st.lists(st.tuples(*[cells] * len(header)).filter(any), max_size=4)
    )
)
titles = st.lists(st.sampled_from([[], ["March log"], ["Each path, by day"], ["", ""]]), max_size=3)


def columns_of(header, rows):
    return {name: [row[number] for row in rows] for number, name in enumerate(header)}


@seeded
@given(
    tables,
    titles,
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_text_is_read_as_written_or_refused(table, above, delimiter, ending, quoting, encoding):
    header, rows = table
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=ending, quoting=quoting)
    writer.writerows([*above, header, *rows])
    Path("log.csv").write_bytes(text.getvalue().encode(encoding))
    try:
        assert read_sheet(Path("log.csv"), "path").columns == columns_of(header, rows)
    except InputError:
        # A cell of several lines may look like a stray quote, and one column shows no delimiter.
        assert len(header) == 1 or any("\n" in cell for row in rows for cell in row)


@settings(seeded, max_examples=30)
@given(tables, titles)
def test_a_workbook_is_read_as_written(table, above):
    header, rows = table
    book = openpyxl.Workbook()
    for row in [*above, header, *rows]:
        book.active.append(row)
    book.save("log.xlsx")
    assert read_sheet(Path("log.xlsx"), "path").columns == columns_of(header, rows)


@seeded
@given(
    st.lists(
        st.tuples(st.text('ab1 ,;"/', max_size=6).map("x{}.jpg".format), st.integers(-1, 999)),
        min_size=1,
        max_size=4,
    ),
    st.sampled_from(",;\t "),
    st.sampled_from([[], [("path", "label")], [("filename", "class_id")]]),
    st.sampled_from([int, float]),
)
def test_a_list_is_read_as_written(entries, delimiter, header, kind):
    with open("list.txt", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [*header, *((p, kind(n)) for p, n in entries)]
        )
    columns = read_list(Path("list.txt")).columns
    assert list(zip(columns["path"], map(int, columns["label"]), strict=True)) == entries
