"""This module parses a date and time as people and programs write it, in a log or a setting.

The grammar is strict on purpose. Lenient parsers fill in a missing year, swap the day and the month
from one cell to the next, and invert the sign of `UTC+2`.
"""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import cache, lru_cache
from typing import Literal, NamedTuple, get_args
from unicodedata import normalize
from zoneinfo import ZoneInfo, available_timezones

from streamtta.errors import InputError

DateOrder = Literal["dmy", "mdy", "ymd"]
TimeUnit = Literal["seconds", "milliseconds", "days"]

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_MONTH = "|".join([*_MONTHS, "sept", *(name[:3] for name in _MONTHS)])
_YEAR = r"(?:19|20)\d\d"
# A two-digit last field must end at a separator, or the 14 of `Mar 1 14:10:05` would be a year.
_LAST_FIELD = rf"(?:{_YEAR}(?!\d)|\d\d?(?=[,t_]|\.?(?:\s|$)))"
# The alternatives match `20240301`, `2024-03-01`, `1/3/24`, `1 mar 2024` and `mar 1, 2024`.
_DATE = rf"""(?P<date>
      {_YEAR} \d{{4}}
    | {_YEAR} (?P<mark>[-/.:_\s]) \s? \d\d? (?P=mark) \s? \d\d? (?!\d)
    | \d\d? (?P<other_mark>[-/.]) \s? \d\d? (?P=other_mark) \s? {_LAST_FIELD}
    | (?:{_YEAR}|\d\d?) [-/.\s]* (?:{_MONTH}) [-/.,\s]* {_LAST_FIELD}
    | (?:{_MONTH}) [-/.\s]* \d\d? [-/.,\s]+ {_LAST_FIELD}
)"""
# The alternatives match `14:30:05`, `14-30-05`, `143005`, `2 pm` and the bare hour of `t14z`.
_CLOCK = r"""(?P<clock>
      \d\d? : \d\d? (?: : \d\d? (?:[.,]\d+)? )?
    | \d\d? (?P<stop>[-._h]) \d\d (?: (?P=stop) \d\d (?:[.,]\d+)? )? (?!-)
    | \d{4} (?: \d\d (?:[.,]\d+)? )?
    | \d\d? (?=\s?[ap]\.?\s?m)
    | (?<=[t\s]) \d\d (?=z|$)
) (?: \s? (?P<am_pm>[ap]) \.? \s? m \.? )?"""
_CLOCK_FIELDS = re.compile(r"(\d\d?)\D?(\d\d?)?\D?(\d\d?)?\D?(\d+)?")
# A zone has a name, an offset or both, and perhaps a remark, as in `gmt+0100 (central european)`.
_ZONE = r"""
    (?: \s? (?P<zone>[a-z]{1,5}) )?
    (?: \s? (?P<sign>[-+]) (?P<hours>\d\d?) (?: :? (?P<minutes>[0-5]\d) )?
        (?: \s? (?: \([a-z\s]+\) | \[[\w/]+\] | [a-z]{3,5} ) )? )?"""
_FLAGS = re.VERBOSE | re.ASCII
_DATE_FIRST = re.compile(rf"{_DATE} (?: \.? | [-\s,.:t_]* {_CLOCK} {_ZONE} )", _FLAGS)
_CLOCK_FIRST = re.compile(rf"(?=\d\d?:) {_CLOCK} {_ZONE} [\s,]+ {_DATE}", _FLAGS)
# Weekdays, `at`, `of` and the endings of ordinal numbers add nothing to a date.
_FILLERS = re.compile(
    r"\b(?:(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b[.,]*|at\b|of\b)"
    r"|(?<=\d)(?:st|nd|rd|th)\b"
)
_YEAR_AFTER_CLOCK = re.compile(rf"^((?:{_MONTH}) \d\d?) (\d\d?:.*) ({_YEAR})$")
_NUMBER = re.compile(r"[0-9]{1,19}(?:[.,][0-9]+)?")
_DIGITS_OF_A_DATE = re.compile(r"(?:199\d|20\d\d)(?:0[1-9]|1[0-2])[0-3]\d(?:\d\d){0,3}")
_UNIX_SECONDS = range(631_152_000, 2_208_988_800)  # These are the years 1990 to 2039.
_TICKS_PER_SECOND = {"seconds": 1, "milliseconds": 1000}
_UNIX_START = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_START = datetime(1899, 12, 30)


class ParsedTime(NamedTuple):
    """A parsed time holds every meaning of a text whose date order or zone may be ambiguous."""

    dates: dict[DateOrder, date]
    """This holds the date for each order of day, month and year that fits the text."""
    time_of_day: time
    """The time has a `tzinfo` if the text gives an offset from UTC."""
    zone_name: str | None = None
    """This is a zone's abbreviation that came without an offset. It may be ambiguous, as IST is."""

    def to_datetime(self, order: DateOrder) -> datetime:
        return datetime.combine(self.dates[order], self.time_of_day)


def parse_time(text: str, unit: TimeUnit | None = None) -> ParsedTime:
    """Parse a text in every date order that fits it. `unit` applies if the text is a number."""
    with suppress(ValueError, OverflowError):
        is_date = _DIGITS_OF_A_DATE.fullmatch(text) and not unit
        if is_date and unix_ticks_per_second(text):
            raise InputError(
                f"{text} may be a date and an hour, or seconds since 1970; write dates as "
                "2024-03-01 14:00, or give --time-unit seconds"
            )
        if _NUMBER.fullmatch(text) and not is_date:
            moment = _parse_number(text, unit)
            return ParsedTime(dict.fromkeys(get_args(DateOrder), moment.date()), moment.timetz())
        simplified = _simplify(text)
        match = _DATE_FIRST.fullmatch(simplified) or _CLOCK_FIRST.fullmatch(simplified)
        if match and (dates := _parse_date(match["date"])):
            offset = _parse_offset(match, year=next(iter(dates.values())).year)
            zone_name = match["zone"].upper() if match["zone"] and not offset else None
            return ParsedTime(dates, _parse_clock(match).replace(tzinfo=offset), zone_name)
    raise InputError(f"{text!r} is not a date and time; write it as 2024-03-01 14:30:00")


def parse_unambiguous_time(text: str) -> datetime:
    """Parse a time given in a setting. Raise `InputError` unless it has exactly one meaning."""
    with suppress(InputError):
        parsed = parse_time(text.strip())
        if len(set(parsed.dates.values())) == 1 and not parsed.zone_name:
            return parsed.to_datetime(next(iter(parsed.dates)))
    raise InputError(
        f"{text!r} is ambiguous or not a date; write it as 2024-03-01, 2024-03-01 14:30 or "
        "2024-03-01 14:30+02:00"
    )


def localize_time(moment: datetime, zone: tzinfo, name: str | None = None) -> datetime:
    """Attach a zone to a local time. Raise `InputError` if a clock change skips or repeats it.

    If a `name` such as `CEST` is given, the zone must have that abbreviation at that time.
    """
    readings = [moment.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
    named = [reading for reading in readings if name in (None, reading.tzname())]
    if not named:
        problem = f"the zone {zone} is called {readings[0].tzname()} and not {name} at {moment}"
    elif len({reading.utcoffset() for reading in named}) > 1:
        problem = f"the clocks of {zone} skip or repeat {moment}"
    else:
        return named[0]
    raise InputError(f"{problem}; write it with its offset, as in 2024-10-27 02:30:00+02:00")


def unix_ticks_per_second(text: str) -> int | None:
    """Infer a Unix time's ticks per second, assuming a year from 1990 to 2039, or return None."""
    if not _NUMBER.fullmatch(text):
        return None
    whole = int(re.split("[.,]", text)[0])
    rates = 1, 10**3, 10**6, 10**9
    return next((ticks for ticks in rates if whole // ticks in _UNIX_SECONDS), None)


def _parse_number(text: str, unit: TimeUnit | None) -> datetime:
    number = Decimal(text.replace(",", "."))
    if unit == "days":
        return _SPREADSHEET_START + timedelta(seconds=round(number * 86400))
    ticks = _TICKS_PER_SECOND[unit] if unit else unix_ticks_per_second(text)
    if ticks is None:
        raise InputError(
            f"{text} may count seconds, or a spreadsheet's days since 1900; say which with "
            "--time-unit seconds, milliseconds or days, or give --time-column none if the column "
            "does not say when the images came"
        )
    return _UNIX_START + timedelta(microseconds=int(number * 10**6 / ticks))


def _simplify(text: str) -> str:
    """Return a text in lower case, with plain dashes and single spaces, and no filler words."""
    if not text.isascii():
        text = re.sub("[年月] ?|[\u2010-\u2015\u2212]", "-", normalize("NFKC", text))
        text = text.replace("日", " ")
    text = " ".join(_FILLERS.sub("", text.lower().removeprefix("'")).split())
    return _YEAR_AFTER_CLOCK.sub(r"\1 \3 \2", text)


@lru_cache(4096)
def _parse_date(text: str) -> dict[DateOrder, date]:
    """Read the text in each order of day, month and year, and return the dates that are valid."""
    fields = [text[:4], text[4:6], text[6:]] if text.isdigit() else re.findall(r"\d+|[a-z]+", text)
    # These forms show their own order, whatever order the rest of their column has.
    own_order = None
    if fields[0].isalpha():
        own_order = "mdy"
    elif len(fields[0]) == 4:
        own_order = "ymd"
    elif fields[1].isalpha() and len(fields[2]) == 4:
        own_order = "dmy"
    dates = {}
    for order in get_args(DateOrder):
        parts = dict(zip(own_order or order, fields, strict=True))
        year, month, day = (parts[letter] for letter in "ymd")
        if month.isalpha():
            month = str([name[:3] for name in _MONTHS].index(month[:3]) + 1)
        with suppress(ValueError):
            form = "%Y %m %d" if len(year) == 4 else "%y %m %d"
            dates[order] = datetime.strptime(f"{year} {month} {day}", form).date()
    return dates


def _parse_clock(match: re.Match[str]) -> time:
    fields = _CLOCK_FIELDS.fullmatch(match["clock"] or "0")
    assert fields
    hour, minutes, seconds = (int(field or 0) for field in fields.groups()[:3])
    microseconds = int((fields[4] or "").ljust(6, "0")[:6])
    if match["am_pm"] == "a" and hour > 12:
        raise ValueError
    if match["am_pm"] and hour <= 12:
        hour = hour % 12 + (12 if match["am_pm"] == "p" else 0)
    return time(hour, minutes, seconds, microseconds)


def _parse_offset(match: re.Match[str], year: int) -> timezone | None:
    """Return the offset from UTC, if there is one. Raise `ValueError` if it cannot be right."""
    names_utc = match["zone"] in ("z", "utc", "gmt")
    if not match["sign"]:
        return UTC if names_utc else None
    offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    if offset > timedelta(hours=14):
        raise ValueError
    if match["sign"] == "-":
        offset = -offset
    # POSIX writes EST+5 for what others write as EST-0500, so the offset must fit the name.
    name = None if names_utc else match["zone"]
    if name and (name.upper(), offset) not in _zone_abbreviations(year):
        raise ValueError
    return timezone(offset)


@cache
def _zone_abbreviations(year: int) -> set[tuple[str | None, timedelta | None]]:
    """List the names that zones have in winter and in summer, each with its offset."""
    zones = map(ZoneInfo, available_timezones())
    moments = (datetime(year, month, 15, tzinfo=zone) for zone in zones for month in (1, 7))
    return {(moment.tzname(), moment.utcoffset()) for moment in moments}
