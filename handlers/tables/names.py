"""Finds the declared columns among those that a request names."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

from ..errors import BadInput
from .layout import listed, shown

_INVISIBLE = dict.fromkeys((0xFEFF, 0x200B, 0x200E, 0x200F))


def loose(name: Any) -> str:
    """A name without what people change unawares: case, spaces and the way accents are stored."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).translate(_INVISIBLE).casefold().split())


def places(wanted: Sequence[str], found: Sequence[Any]) -> list[int]:
    """Where each wanted name is in `found`. An exact match wins over a loose one."""
    exact = {name: place for place, name in enumerate(found)}
    if len(exact) == len(found) and all(name in exact for name in wanted):
        return [exact[name] for name in wanted]
    taken = set(wanted)
    candidates: dict[tuple[bool, str], list[int]] = {}
    for place, name in enumerate(found):
        candidates.setdefault((True, name) if name in taken else (False, loose(name)), []).append(place)
    chosen, missing = [], []
    for name in wanted:
        matches = candidates.pop((True, name), None) or candidates.pop((False, loose(name)), [])
        if len(matches) > 1:
            numbers = " and ".join(str(place + 1) for place in matches[:2])
            raise BadInput(f"column {name!r} appears twice, as columns {numbers}")
        chosen += matches
        missing += [] if matches else [name]
    if missing:
        which = f"column {missing[0]!r} is" if len(missing) == 1 else f"columns {listed(missing)} are"
        raise BadInput(f"{which} missing; found {listed(found) or 'none'}")
    return chosen


def check_names(names: Sequence[Any]) -> None:
    """For a table with no declared columns, all of whose names reach the model."""
    seen = set()
    for name in names:
        if type(name) not in (str, int):
            raise BadInput(f"a column's name must be text or a whole number, not {shown(name)}")
        if name in seen:
            raise BadInput(f"column {shown(name)} appears twice")
        seen.add(name)
