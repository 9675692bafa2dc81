"""How far apart two results for one row are."""

from __future__ import annotations

import math
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct

from .session import Problem

# Rounding errors come from the options of a sum, so a result near zero is given the room of one this large.
SMALLEST_SIZE = 0.1

Place = tuple[str | int, ...]


class Difference(Struct, frozen=True):
    relative: float = 0.0  # Infinite where anything but floats differs.
    place: Place = ()
    values: tuple[Any, Any] = (None, None)

    def told(self, first_time: str, second_time: str) -> str:
        where = "the result" + (" at " + "".join(f"[{step!r}]" for step in self.place) if self.place else "")
        first, second = (
            f"an error ({value.message})" if isinstance(value, Problem) else f"{value!r:.100}"
            for value in self.values
        )
        return f"{where} is {first} {first_time}, but {second} {second_time}"

    @property
    def amount(self) -> str:
        first, second = self.values
        if self.relative == 0:
            return "0"
        if self.relative < math.inf:
            return f"{abs(first - second):.3g} ({self.relative:.3g} of the value's size)"
        is_numeric = type(first) in (int, float) and type(second) in (int, float)
        return f"{abs(first - second)}" if is_numeric else "not a matter of rounding"


class Ruler:
    """Measures a float's change against its own size, or what is usual in its place if that is more."""

    def __init__(self, results: Iterable[Any]) -> None:
        by_place: dict[Place, list[float]] = defaultdict(list)
        for result in results:
            for place, value in _floats(result, ()):
                by_place[place].append(abs(value))
        largest: dict[Place, float] = defaultdict(float)  # By field: a vector's numbers count together.
        for place, sizes in by_place.items():
            largest[_field(place)] = max(largest[_field(place)], *sizes)
        self._usual = {
            place: max(statistics.median_low(sizes), min(largest[_field(place)], SMALLEST_SIZE))
            for place, sizes in by_place.items()
        }

    def measure(self, first: Any, second: Any, place: Place = ()) -> Difference:
        """The largest difference anywhere in the two."""
        kinds = {type(first), type(second)}
        if float in kinds and kinds <= {int, float}:
            if first == second or (first != first and second != second):
                return _SAME
            if abs(first) <= sys.float_info.max >= abs(second):  # Not NaN or infinite.
                size = max(abs(first), abs(second), self._usual.get(place, 0.0))
                return Difference(abs(first - second) / size, place, (first, second))
        elif kinds == {list} and len(first) == len(second):
            return _SAME if first == second else self._worst(first, second, range(len(first)), place)
        elif kinds == {dict} and first.keys() == second.keys():
            return self._worst(first, second, first, place)
        elif len(kinds) == 1 and first == second:
            return _SAME
        return Difference(math.inf, place, (first, second))

    def _worst(self, first: Any, second: Any, steps: Iterable[Any], place: Place) -> Difference:
        found = (self.measure(first[step], second[step], (*place, step)) for step in steps)
        return max(found, key=lambda difference: difference.relative, default=_SAME)


_SAME = Difference()


def _floats(value: Any, place: Place) -> Iterator[tuple[Place, float]]:
    if type(value) is float and math.isfinite(value):
        yield place, value
    elif type(value) in (list, dict):
        for step, item in value.items() if type(value) is dict else enumerate(value):
            yield from _floats(item, (*place, step))


def _field(place: Place) -> Place:
    return tuple(step for step in place if isinstance(step, str))
