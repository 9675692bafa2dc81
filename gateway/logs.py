"""The server's log: where it goes, and how users' text and floods are kept from spoiling it."""

from __future__ import annotations

import logging
import re
import time
from typing import Any

log = logging.getLogger("carpool")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class TextFormatter(logging.Formatter):
    """Indents every line but the first, so that quoted text can never pass for an entry."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], super().format(record))
        return text.rstrip("\n").replace("\n", "\n    ")


def configure_logging(level: str) -> None:
    """Log to standard error, unless the program has set up logging itself."""
    log.setLevel(level.upper())
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(TextFormatter("%(asctime)s %(levelname)s %(message)s"))
        log.addHandler(handler)
        log.propagate = False


class Throttle:
    """Passes a bounded number of entries a second, and says how many it held back."""

    def __init__(self, per_second: int = 50) -> None:
        self._per_second = per_second
        self._second = 0
        self._seen = 0

    def log(self, level: int, message: str, *args: object, **fields: Any) -> None:
        second = int(time.monotonic())
        if second != self._second:
            if self._seen > self._per_second:
                log.warning("%d entries were left out of the log", self._seen - self._per_second)
            self._second, self._seen = second, 0
        self._seen += 1
        if self._seen <= self._per_second:
            log.log(level, message, *args, extra=fields)
