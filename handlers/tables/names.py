"""Finds the declared columns among those that a request names."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import BadInput
from .layout import listed, shown

_INVISIBLE = dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F))
_JOINT = re.compile(r"(?<=[^\W_])[_.-](?=[^\W_])|(?<=[a-z])(?=[A-Z])")


def loose(name: Any) -> str:
    """A name without what people change unawares: case, spaces, how accents are stored."""
    text = unicodedata.normalize("NFKC", str(name)).translate(_INVISIBLE).casefold()
    return " ".join(text.split())


def words(name: Any) -> str:
    """Looser still: `order_id`, `order-id`, `orderId` and `Order Id` are the same two words."""
    return loose(_JOINT.sub(" ", str(name)))


_SPELLINGS: tuple[Callable[[Any], Any], ...] = (lambda name: name, loose, words)  # Strictest first.


def places(wanted: Sequence[str], found: Sequence[Any]) -> list[int]:
    """Where each wanted name is in `found`. An exact match wins over a loose one."""
    exact = {name: place for place, name in enumerate(found)}
    if len(exact) == len(found) and all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    chosen: dict[str, int] = {}
    for spelling in _SPELLINGS:
        taken = set(chosen.values())
        candidates: dict[Any, list[int]] = {}
        for place, name in enumerate(found):
            if place not in taken:
                candidates.setdefault(spelling(name), []).append(place)
        rivals = Counter(spelling(name) for name in wanted if name not in chosen)
        for name in wanted:
            if name in chosen or rivals[spelling(name)] > 1:
                continue
            matches = candidates.get(spelling(name), [])
            if len(matches) > 1:
                numbers = " and ".join(str(place + 1) for place in matches[:2])
                raise BadInput(f"column {name!r} appears twice, as columns {numbers}")
            if matches:
                chosen[name] = matches[0]
        if len(chosen) == len(wanted):
            return [chosen[name] for name in wanted]
    missing = [name for name in wanted if name not in chosen]
    which = f"column {missing[0]!r} is" if len(missing) == 1 else f"columns {listed(missing)} are"
    raise BadInput(f"{which} missing; found {listed(found) or 'none'}")


def check_names(names: Sequence[Any]) -> None:
    """For a table with no declared columns, all of whose names reach the model."""
    seen = set()
    for name in names:
        if type(name) not in (str, int):
            raise BadInput(f"a column's name must be text or a whole number, not {shown(name)}")
        if name in seen:
            raise BadInput(f"column {shown(name)} appears twice")
        seen.add(name)
