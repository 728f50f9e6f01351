"""Read a log's column of times. What one cell leaves open, the others or the user must settle."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TypeVar, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import pyarrow as pa

from streamtta.errors import InputError, unknown
from streamtta.packing.sheets import Place
from streamtta.times import (
    DateOrder,
    TimeUnit,
    WrittenTime,
    in_zone,
    parse_time,
    unix_ticks_per_second,
)

__all__ = ["Clock", "DateOrder", "TimeUnit"]

T = TypeVar("T")


@dataclass(frozen=True)
class Clock:
    """What the user said about the times."""

    date_order: DateOrder | None = None
    zone: str | None = None
    unit: TimeUnit | None = None

    def __post_init__(self) -> None:
        if self.date_order not in (None, *get_args(DateOrder)):
            raise InputError(unknown("date order", str(self.date_order), get_args(DateOrder)))
        if self.unit not in (None, *get_args(TimeUnit)):
            raise InputError(unknown("time unit", str(self.unit), get_args(TimeUnit)))
        try:
            if self.zone:
                ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InputError(
                f"unknown time zone {self.zone!r}; give one such as Europe/Berlin or UTC"
            ) from None

    def read(self, cells: Sequence[str], place: Place) -> pa.Array:
        """Return timestamps, which are null for empty cells."""

        def for_each(texts: Sequence[str], convert: Callable[[str], T]) -> dict[str, T]:
            converted = {}
            for text in texts:
                try:
                    converted[text] = convert(text)
                except InputError as error:
                    raise InputError(f"{where(text)}: {error}") from None
            return converted

        def where(text: str) -> str:
            return place(cells.index(text))

        texts = list(dict.fromkeys(filter(None, cells)))
        if self.unit and len(set(map(unix_ticks_per_second, texts)) - {None}) > 1:
            raise InputError("the times are in several units; leave out --time-unit")
        written = for_each(texts, lambda text: parse_time(text, self.unit))
        order = self._order(written, where)
        has_offsets = any(each.clock.tzinfo for each in written.values())
        moments = for_each(texts, lambda text: self._moment(written[text], order, has_offsets))
        zone = self.zone or _shared_zone(list(moments.values()))
        values = [moments.get(cell) for cell in cells]
        return pa.array(values, pa.timestamp("us", zone))

    def _order(self, written: dict[str, WrittenTime], where: Callable[[str], str]) -> DateOrder:
        """Find the one order in which all the dates exist, or any order if they all agree."""
        orders: Sequence[DateOrder] = [self.date_order] if self.date_order else get_args(DateOrder)
        for text, each in written.items():
            if not (fitting := [order for order in orders if order in each.dates]):
                whose = "that --date-order gives" if self.date_order else "of those above it"
                raise InputError(
                    f"{where(text)}: {text!r} is no date in the order {whose} "
                    f"({' or '.join(orders)}); write it as 2024-03-01"
                )
            orders = fitting
        for text, each in written.items():
            readings = {each.dates[order]: order for order in reversed(orders)}
            if len(readings) > 1:
                choices = [f"{day:%d %B %Y} (--date-order {how})" for day, how in readings.items()]
                raise InputError(
                    f"{where(text)}: the date {text!r} is ambiguous; say whether it is "
                    + " or ".join(reversed(choices))
                )
        return orders[0]

    def _moment(self, written: WrittenTime, order: DateOrder, has_offsets: bool) -> datetime:
        moment = written.moment(order)
        if moment.tzinfo:
            return moment
        if self.zone:
            return in_zone(moment, ZoneInfo(self.zone), written.zone_name).astimezone(UTC)
        if written.zone_name:
            raise InputError(
                f"{written.zone_name!r} is no certain time zone; name the zone, as with "
                "--time-zone Europe/Berlin"
            )
        if has_offsets:
            raise InputError(
                f"{moment} names no time zone, and other times do; say which it is in with "
                "--time-zone"
            )
        return moment


def _shared_zone(moments: list[datetime]) -> str | None:
    """Return the offset that all the times have, UTC if they differ, and None if they have none."""
    offsets = {moment.utcoffset() for moment in moments}
    if not offsets - {None}:
        return None
    shared = f"{moments[0]:%z}"
    return "UTC" if len(offsets) > 1 or shared == "+0000" else f"{shared[:3]}:{shared[3:5]}"
