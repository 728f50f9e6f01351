"""Times are read as they were meant, or refused."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamtta import InputError
from streamtta.packing.time_column import TimeOptions, parse_time_column

seeded = settings(max_examples=200)  # The profile in conftest.py fixes the seed.
moments = st.datetimes(datetime(1991, 1, 1), datetime(2039, 1, 1)).map(
    lambda moment: moment.replace(microsecond=0, fold=0)
)
DATES = {
    "ymd": ["%Y-%m-%d", "%Y/%m/%d", "%Y:%m:%d", "%Y%m%d", "%y/%m/%d", "%y-%b-%d", "%Y年%m月%d日"],
    "dmy": ["%d.%m.%Y", "%d/%m/%y", "%d-%b-%y", "%d %B %Y", "%a, %d %b %Y", "%d%b%Y", "%d. %m. %Y"],
    "mdy": ["%m/%d/%Y", "%m-%d-%y", "%b %d, %Y", "%A, %B %d, %Y"],
}
CLOCKS = [" %H:%M:%S", "T%H:%M:%S.000", ", %I:%M:%S %p", "_%H-%M-%S", " at %H.%M.%S", "_%H%M%S"]
PIECES = ["2024-03-01", "1/2/24", "14:30", "1", "07", "99", "Mar", "PM", "UTC", *"-/.:+ ,TZ٣"]
forms = st.sampled_from([(order, form) for order in DATES for form in DATES[order]])


def read(cells, **options):
    return parse_time_column(cells, TimeOptions(**options), lambda row: f"line {row}").to_pylist()


def times(*cells, **options):
    return [moment and moment.isoformat(" ") for moment in read(cells, **options)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("2024/3/1 14:30", "14:30:00"),
        ("2024:03:01 14:30:05", "14:30:05"),
        ("2024-03-01_14-30-05", "14:30:05"),
        ("20240301", "00:00:00"),
        ("20240301143005", "14:30:05"),
        ("20240301T143005Z", "14:30:05+00:00"),
        ("1 Mar 2024 2:30 pm", "14:30:00"),
        ("March 1st, 2024 at 12:30\u202fa.m.", "00:30:00"),
        ("14:30 2024-03-01", "14:30:00"),
        ("Fri Mar  1 14:30:05 UTC 2024", "14:30:05+00:00"),
        ("01/Mar/2024:14:30:05 +0100", "14:30:05+01:00"),
        ("Fri Mar 01 2024 14:30:05 GMT+0100 (Central European Time)", "14:30:05+01:00"),
        ("2024-03-01 14:30:05,123456789", "14:30:05.123456"),
        ("2024-03-01 14:30:05.25-05:00", "14:30:05.250000-05:00"),
        ("2024-03-01 14:30 UTC+2", "14:30:00+02:00"),
        ("2024-03-01 14:30 UTC +2", "14:30:00+02:00"),
        ("2024-03-01 14:30:00 EST-0500", "14:30:00-05:00"),
        ("1709303405", "14:30:05+00:00"),
        ("1709303405250", "14:30:05.250000+00:00"),
    ],
)
def test_the_usual_ways_to_write_a_time_are_read(cell, expected):
    assert times(cell) == [f"2024-03-01 {expected}"]


def test_the_option_settles_the_date_order():
    assert times("01/02/2024", date_order="mdy") == ["2024-01-02 00:00:00"]
    assert times("24-Mar-01", date_order="ymd") == ["2024-03-01 00:00:00"]
    assert times("24/03/31", "24/04/01", date_order="ymd") == [
        "2024-03-31 00:00:00",
        "2024-04-01 00:00:00",
    ]


def test_one_clear_date_settles_the_order_of_the_others():
    assert times("01/02/2024", "13/02/2024") == ["2024-02-01 00:00:00", "2024-02-13 00:00:00"]


def test_times_with_different_offsets_are_kept_in_utc():
    assert times("2024-10-27 02:45+02:00", "2024-10-27 02:15+01:00") == [
        "2024-10-27 00:45:00+00:00",
        "2024-10-27 01:15:00+00:00",
    ]


def test_the_option_gives_every_time_its_zone():
    berlin = times("2024-07-01 12:00", "2024-07-01 10:00Z", zone="Europe/Berlin")
    assert berlin == ["2024-07-01 12:00:00+02:00"] * 2


def test_an_abbreviation_settles_a_repeated_hour():
    assert times("2024-10-27 02:30 CEST", "2024-10-27 02:30 CET", zone="Europe/Berlin") == [
        "2024-10-27 02:30:00+02:00",
        "2024-10-27 02:30:00+01:00",
    ]


def test_the_size_of_a_unix_time_shows_its_unit():
    assert times("1709303405", "1709303406000") == [
        "2024-03-01 14:30:05+00:00",
        "2024-03-01 14:30:06+00:00",
    ]


def test_the_option_gives_small_numbers_their_unit():
    assert times("45352,5", unit="days") == ["2024-03-01 12:00:00"]
    assert times("90.5", unit="seconds") == ["1970-01-01 00:01:30.500000+00:00"]


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["01/01/2024", "01/02/2024"], {}, "line 1: the date '01/02/2024' is ambiguous.*dmy.*mdy"),
        (["13/01/2024", "01/13/2024"], {}, "line 1: '01/13/2024' is not a date in the order"),
        (["24/03/30", "24/03/31", "24/04/01"], {}, "24 March 2030.*dmy.*30 March 2024.*ymd"),
        (["24-Mar-01"], {}, "ambiguous.*dmy.*ymd"),
        (["13/01/2024"], {"date_order": "mdy"}, "the order that --date-order gives"),
        (["10:15:00"], {}, "not a date and time"),
        (["March 1"], {}, "not a date and time"),
        (["Mar 1 14:10:05"], {}, "not a date and time"),
        (["1.71E+09"], {}, "not a date and time"),
        (["45352.6"], {}, "--time-unit seconds, milliseconds or days"),
        (["1709303405", "0"], {}, "line 1: 0 may count seconds"),
        (["2024030114"], {}, "a date and an hour, or seconds since 1970"),
        (["1709303405", "1709303405000"], {"unit": "milliseconds"}, "in several units"),
        (["2024-03-01 10:00 EST+5"], {}, "not a date and time"),
        (["2024-03-01 10:00 IST"], {}, "'IST'.*--time-zone"),
        (["2024-03-01 10:00 EST"], {"zone": "Europe/Berlin"}, "is called CET and not EST"),
        (["2024-03-01 10:00Z", "2024-03-01 11:00"], {}, "line 1.*names no time zone"),
        (["2024-10-27 02:30"], {"zone": "Europe/Berlin"}, "skip or repeat"),
        ([], {"zone": "Berlin"}, "unknown time zone"),
    ],
)
def test_doubtful_times_are_refused_with_the_reason(cells, options, message):
    with pytest.raises(InputError, match=message):
        times(*cells, **options)


@seeded
@given(st.lists(moments, min_size=1, max_size=4), forms, st.sampled_from(CLOCKS))
def test_a_column_is_read_as_meant_or_called_ambiguous(meant, form, clock):
    order, date_form = form
    cells = [moment.strftime(date_form + clock) for moment in meant]
    assert read(cells, date_order=order) == meant
    try:
        assert read(cells) == meant
    except InputError as error:
        assert "is ambiguous" in str(error)


@seeded
@given(moments, st.integers(-48, 56), st.sampled_from(["", " ", " UTC", " UTC ", " GMT"]))
def test_an_offset_keeps_its_sign(moment, quarters, before):
    meant = moment.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    sign, hours, minutes = "+-"[quarters < 0], abs(quarters) // 4, abs(quarters) % 4 * 15
    offsets = [f"{meant:%z}", f"{sign}{hours}:{minutes:02}", *[f"{sign}{hours}"] * (not minutes)]
    assert read([f"{moment}{before}{offset}" for offset in offsets]) == [meant] * len(offsets)


@seeded
@given(st.lists(st.tuples(moments, st.sampled_from([0, 3, 6, 9])), min_size=1, max_size=4))
def test_unix_times_are_read_in_any_mix_of_units(pairs):
    meant = [moment.replace(tzinfo=UTC) for moment, _ in pairs]
    cells = [
        f"{m.timestamp():.0f}" + "0" * zeros for m, (_, zeros) in zip(meant, pairs, strict=True)
    ]
    try:
        assert read(cells) == meant
    except InputError as error:
        assert "may be a date and an hour" in str(error)


@seeded
@given(moments, st.sampled_from(["%b %d", "%d %B", "%m-%d", "%d.%m."]), st.sampled_from(CLOCKS))
def test_a_missing_year_is_never_made_up(moment, date_form, clock):
    for order in DATES:
        with pytest.raises(InputError):
            read([moment.strftime(date_form + clock)], date_order=order)


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text())
def test_any_text_is_read_or_refused(text):
    with suppress(InputError):
        (moment,) = read([text])
        assert moment is None if not text else 1900 <= moment.year < 2100
