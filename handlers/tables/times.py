"""Reads the cells of declared date and datetime columns."""

from __future__ import annotations

import re
from datetime import UTC, date, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np

from .layout import BadCell, Column, packed_dtype, steps
from .numbers import is_missing, is_number
from .zones import offset_zone, zone_named

_NAT = -(1 << 63)
_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_ENGLISH = "january february march april may june july august september october november december"
_MONTHS = {name[:size]: month for month, name in enumerate(_ENGLISH.split(), 1) for size in (3, 4, 9)}
_DATE = re.compile(
    r"(?P<first>[0-9]{1,4}|[a-z]{3,9})(?P<mark>[-/. ]) ?(?P<second>[0-9]{1,2}|[a-z]{3,9})(?:(?P=mark)|[,.]) ?"
    r"(?P<third>[0-9]{1,4})"
    r"(?:(?:t|,? +)(?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{2})"
    r"(?::(?P<seconds>[0-9]{2})(?:[.,](?P<fraction>[0-9]+))?)?"
    r"\s?(?P<half>[ap]m)? ?(?P<zone>z|utc|gmt|[+-][0-9]{2}(?::?[0-9]{2})?)?)?"
)
_CLOCK = re.compile(r"[0-9]{1,2}:[0-9]{2}(:[0-9]{2}([.,][0-9]+)?)?\s?([ap]m)? ?(z|[+-][0-9:]{2,5})?")
_ISO_SHAPES = re.compile(r"0000-00-00([T ]00:00(:00(\.0{1,6})?)?)?,")
_AS_ZEROS = str.maketrans("123456789", "0" * 9)
_FIX = "write it as 2024-01-31 or 2024-01-31T09:30:00"


class Instants(NamedTuple):
    """Times that came with a zone."""

    utc: Any  # A datetime64 array.
    zone: str


def is_date_or_time(cell: str) -> bool:
    """By its shape alone."""
    cell = cell.lower()
    if match := _DATE.fullmatch(cell):
        return all(part.isdigit() or part in _MONTHS for part in (match["first"], match["second"]))
    return _CLOCK.fullmatch(cell) is not None


def to_dates(values: list[Any]) -> Column:
    dates: list[date | None] = []
    for row, found in enumerate(_moments(values)):
        if found is not None and (any(found[0].timetuple()[3:6]) or found[0].microsecond or found[1]):
            raise BadCell(row, values[row], "has a time of day, but the column holds dates")
        dates.append(None if found is None else found[0].date())
    return Column("date", dates)


def to_datetimes(values: list[Any], type_name: str) -> Column:
    """A time with an offset becomes UTC. One without is in the column's zone, if it has one."""
    dtype: Any = np.dtype(packed_dtype(type_name))
    zone = zone_named(type_name.partition(", ")[2][:-1])
    unit = _NANOSECONDS[np.datetime_data(dtype)[0]]
    if zone in (None, UTC) and unit > 1 and (quick := _iso_array(values)) is not None:
        return Column(type_name, quick.astype(dtype))
    ticks = []
    for row, found in enumerate(_moments(values)):
        if found is None:
            ticks.append(_NAT)
            continue
        moment, nanoseconds = found
        if moment.tzinfo is None and zone is not None:
            moment = moment.replace(tzinfo=zone)
            if moment.utcoffset() != moment.replace(fold=1).utcoffset():
                raise BadCell(
                    row, values[row], f"is skipped or repeated when clocks change in {zone}; add an offset"
                )
        elapsed = moment.replace(tzinfo=None) - _EPOCH - (moment.utcoffset() or timedelta())
        ticks.append((elapsed // _MICROSECOND * 1000 + nanoseconds) // unit)
        if not _NAT < ticks[-1] < -_NAT:
            raise BadCell(row, values[row], f"is outside the range of {dtype}")
    return Column(type_name, np.array(ticks, np.int64).view(dtype))


def as_text(source: Any) -> list[str | None]:
    """A datetime64 array, or `Instants`, as ISO 8601."""
    array, suffix = (source.utc, "Z") if isinstance(source, Instants) else (source, "")
    texts = (text for piece in steps(array) for text in np.datetime_as_string(piece).tolist())
    return [None if text == "NaT" else text + suffix for text in texts]


def _iso_array(values: list[Any]) -> Any:
    """The quick way, for a long column whose cells are all ISO 8601 of one shape and with no offset."""
    if len(values) < 16 or type(values[0]) is not str:
        return None
    shape = values[0].translate(_AS_ZEROS) + ","
    if not _ISO_SHAPES.fullmatch(shape):
        return None
    arrays = []
    try:
        for piece in steps(values):
            if (",".join(piece) + ",").translate(_AS_ZEROS) != shape * len(piece) or min(piece) < "0001":
                return None
            arrays.append(np.array(piece, "datetime64[us]"))
    except (TypeError, ValueError):
        return None
    return np.concatenate(arrays)


def _moments(values: list[Any]) -> list[tuple[datetime, int] | None]:
    """Each value as a datetime and its nanoseconds."""
    moments: list[tuple[datetime, int] | None] = []
    day_first: set[bool] | None = None
    for row, value in enumerate(values):
        if value is None or value != value or (isinstance(value, str) and is_missing(value)):
            moments.append(None)
        elif isinstance(value, datetime):
            moment = datetime.combine(value.date(), value.timetz())
            moments.append((moment, getattr(value, "nanosecond", 0)))
        elif isinstance(value, date):
            moments.append((datetime(value.year, value.month, value.day), 0))
        elif isinstance(value, str) and (match := _DATE.fullmatch(value.strip().lower())):
            if day_first is None and _either_order(match):
                day_first = _orders(values)
            try:
                moments.append(_moment(match, day_first or set()))
            except _Unclear as error:
                raise BadCell(row, value, f"is ambiguous: {error}; {_FIX}") from None
            except (ValueError, KeyError):
                raise BadCell(row, value, f"is not a real date or time; {_FIX}") from None
        elif type(value) is int and _is_epoch_ms(value):
            moments.append((_EPOCH + timedelta(milliseconds=value), 0))
        elif type(value) in (int, float) or (isinstance(value, str) and is_number(value)):
            raise BadCell(row, value, f"is a number, which could count days, seconds or milliseconds; {_FIX}")
        else:
            raise BadCell(row, value, f"is not a date; {_FIX}")
    return moments


def _is_epoch_ms(count: int) -> bool:
    """Milliseconds since 1970, as pandas' `to_json` writes, where no other unit gives a likely date.

    The lower bounds rule out seconds, and digits that spell a time, such as 202401310930.
    """
    return 10**10 <= abs(count) < 10**13 and (not 0 < count < 3 * 10**11 or count % 86_400_000 == 0)


class _Unclear(Exception):
    pass


def _either_order(match: re.Match[str]) -> bool:
    first, second = match["first"], match["second"]
    return len(first) <= 2 and second.isdigit()


def _orders(values: list[Any]) -> set[bool]:
    """Whether the day comes first, according to each cell that can be read only one way."""
    orders = set()
    for value in values:
        if (
            isinstance(value, str)
            and (match := _DATE.fullmatch(value.strip().lower()))
            and _either_order(match)
        ):
            if int(match["first"]) > 12 or int(match["second"]) > 12:
                orders.add(int(match["first"]) > 12)
            elif match["mark"] == ".":  # Nobody writes the month first with points.
                orders.add(True)
    return orders


def _moment(match: re.Match[str], day_first: set[bool]) -> tuple[datetime, int]:
    first, second, third = match["first"], match["second"], match["third"]
    if len(first) == 4 and first.isdigit():
        year, month, day = first, second, third
    elif len(third) != 4:
        raise _Unclear("its year needs four digits")
    elif not _either_order(match):
        year, month, day = (third, second, first) if first.isdigit() else (third, first, second)
    elif len(day_first) == 1 or int(first) == int(second):
        year, month, day = (third, second, first) if True in day_first else (third, first, second)
    else:
        both = "the column has both day-first and month-first dates"
        raise _Unclear(both if day_first else "either number could be the month")
    hour = int(match["hour"] or 0)
    if match["half"]:
        if not 1 <= hour <= 12:
            raise ValueError(hour)
        hour = hour % 12 + (12 if match["half"] == "pm" else 0)
    zone = match["zone"] and (UTC if match["zone"].isalpha() else offset_zone(match["zone"]))
    microseconds, nanoseconds = divmod(int((match["fraction"] or "")[:9].ljust(9, "0")), 1000)
    numbered = int(month) if month.isdigit() else _MONTHS[month]
    clock = hour, int(match["minute"] or 0), int(match["seconds"] or 0), microseconds
    return datetime(int(year), numbered, int(day), *clock, zone or None), nanoseconds
