"""This module parses a log's column of times as a whole.

A cell's date order or time zone may be ambiguous. The other cells or the user's options must then
decide it, since nothing is guessed. `streamtta.times` parses the single cells.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pyarrow as pa

from streamtta.errors import InputError, describe_unknown
from streamtta.packing.sheets import PlaceOfRow
from streamtta.times import (
    DateOrder,
    ParsedTime,
    TimeUnit,
    localize_time,
    parse_time,
    unix_ticks_per_second,
)

T = TypeVar("T")


@dataclass(frozen=True)
class TimeOptions:
    """These are the options `--date-order`, `--time-zone` and `--time-unit`."""

    date_order: DateOrder | None = None
    zone: str | None = None
    unit: TimeUnit | None = None

    def __post_init__(self) -> None:
        if self.date_order not in (None, *get_args(DateOrder)):
            raise InputError(
                describe_unknown("date order", str(self.date_order), get_args(DateOrder))
            )
        if self.unit not in (None, *get_args(TimeUnit)):
            raise InputError(describe_unknown("time unit", str(self.unit), get_args(TimeUnit)))
        try:
            if self.zone:
                ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                f"unknown time zone {self.zone!r}; give one such as Europe/Berlin or UTC"
            ) from None


def parse_time_column(cells: Sequence[str], options: TimeOptions, place: PlaceOfRow) -> pa.Array:
    """Return a timestamp for each cell, and null for an empty one."""
    texts = list(dict.fromkeys(filter(None, cells)))

    def place_of(text: str) -> str:
        return place(cells.index(text))

    def convert_each(convert: Callable[[str], T]) -> dict[str, T]:
        converted = {}
        for text in texts:
            try:
                converted[text] = convert(text)
            except InputError as error:
                raise InputError(f"{place_of(text)}: {error}") from None
        return converted

    if options.unit and len(set(map(unix_ticks_per_second, texts)) - {None}) > 1:
        raise InputError("the times are in several units; leave out --time-unit")
    parsed = convert_each(lambda text: parse_time(text, options.unit))
    order = _find_date_order(parsed, options.date_order, place_of)
    has_offsets = any(each.time_of_day.tzinfo for each in parsed.values())
    moments = convert_each(lambda text: _resolve(parsed[text], order, options.zone, has_offsets))
    zone = options.zone or _common_zone(moments.values())
    return pa.array([moments.get(cell) for cell in cells], pa.timestamp("us", zone))


def _find_date_order(
    parsed: dict[str, ParsedTime], given: DateOrder | None, place_of: Callable[[str], str]
) -> DateOrder:
    """Return an order in which all the dates are valid. Raise `InputError` if it is ambiguous."""
    orders: Sequence[DateOrder] = [given] if given else get_args(DateOrder)
    for text, each in parsed.items():
        possible = [order for order in orders if order in each.dates]
        if not possible:
            whose = "that --date-order gives" if given else "of the dates above it"
            raise InputError(
                f"{place_of(text)}: {text!r} is not a date in the order {whose} "
                f"({' or '.join(orders)}); write it as 2024-03-01"
            )
        orders = possible
    for text, each in parsed.items():
        readings = {each.dates[order]: order for order in reversed(orders)}
        if len(readings) > 1:
            choices = [f"{day:%d %B %Y} (--date-order {order})" for day, order in readings.items()]
            raise InputError(
                f"{place_of(text)}: the date {text!r} is ambiguous; say whether it is "
                + " or ".join(reversed(choices))
            )
    return orders[0]


def _resolve(
    parsed: ParsedTime, order: DateOrder, zone: str | None, column_has_offsets: bool
) -> datetime:
    """Return the moment that a cell means. Raise `InputError` if its time zone is ambiguous."""
    moment = parsed.to_datetime(order)
    if moment.tzinfo:
        return moment
    if zone:
        return localize_time(moment, ZoneInfo(zone), parsed.zone_name).astimezone(UTC)
    if parsed.zone_name:
        raise InputError(
            f"{parsed.zone_name!r} may mean several time zones; name the zone, as with "
            "--time-zone Europe/Berlin"
        )
    if column_has_offsets:
        raise InputError(
            f"{moment} names no time zone, and other times do; say which it is in with --time-zone"
        )
    return moment


def _common_zone(moments: Iterable[datetime]) -> str | None:
    """Return the offset that all the times have, UTC if they differ, and None if they have none."""
    offsets = {moment.utcoffset(): moment for moment in moments}
    if not offsets.keys() - {None}:
        return None
    offset = f"{next(iter(offsets.values())):%z}"
    return "UTC" if len(offsets) > 1 or offset == "+0000" else f"{offset[:3]}:{offset[3:5]}"
