"""Time zones, by the names that pandas and Arrow give them."""

from __future__ import annotations

import re
from datetime import UTC, timedelta, timezone, tzinfo

_OFFSET = re.compile(r"(?:UTC)?([+-][0-9]{2}:[0-9]{2})")


def zone_named(name: str) -> tzinfo | None:
    if not name or name == "UTC":
        return UTC if name else None
    if offset := _OFFSET.fullmatch(name):
        return offset_zone(offset[1])
    from zoneinfo import ZoneInfo

    return ZoneInfo(name)


def known_zone(name: str) -> bool:
    try:
        return zone_named(name) is not None
    except (ValueError, LookupError, OSError):
        return False


def offset_zone(text: str) -> tzinfo:
    """From +02, +0200 or +02:00."""
    digits = text[1:].replace(":", "")
    offset = timedelta(hours=int(digits[:2]), minutes=int(digits[2:] or 0))
    return timezone(-offset if text[0] == "-" else offset)
