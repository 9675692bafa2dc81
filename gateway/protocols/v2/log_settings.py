"""Triton's log settings, applied to the server's own log."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from ...logs import log

_SWITCHES = {"log_info": logging.INFO, "log_warning": logging.WARNING, "log_error": logging.ERROR}
_TIME_FORMATS = {"default": None, "ISO8601": "%Y-%m-%dT%H:%M:%S%z"}


class LogSettings:
    def __init__(self) -> None:
        self._changed: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        switches = {name: log.isEnabledFor(level) for name, level in _SWITCHES.items()}
        verbose = int(log.isEnabledFor(logging.DEBUG))
        return {
            "log_file": "",
            **switches,
            "log_verbose_level": verbose,
            "log_format": "default",
        } | self._changed

    def update(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """If one is refused, none changes."""
        settings = self.settings()
        for name, value in changes.items():
            _check(name, value, settings)
        self._changed.update(settings, **changes)
        # The level lets through all that a switch might want, and the filter applies the switches.
        log.setLevel(logging.DEBUG if self._changed["log_verbose_level"] else logging.INFO)
        log.addFilter(self._is_wanted)
        if "log_format" in changes:
            for handler in log.handlers:
                handler.formatter = handler.formatter or logging.Formatter()
                handler.formatter.datefmt = _TIME_FORMATS[changes["log_format"]]
        return self.settings()

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        return all(self._changed[name] for name, level in _SWITCHES.items() if level == record.levelno)


def _check(name: str, value: Any, settings: Mapping[str, Any]) -> None:
    if name not in settings:
        raise BadInput(f"there is no log setting {show(name)}; there are {', '.join(settings)}")
    if name == "log_file" and value != "":
        raise BadInput("log_file cannot be changed: the log goes to standard error")
    if name == "log_format" and value not in list(_TIME_FORMATS):
        raise BadInput(f"log_format is {show(value)}; expected {' or '.join(_TIME_FORMATS)}")
    if name == "log_verbose_level" and not (type(value) is int and 0 <= value < 1 << 32):
        raise BadInput(f"log_verbose_level is {show(value)}; expected a whole number, 0 or more")
    if name in _SWITCHES and type(value) is not bool:
        raise BadInput(f"{name} is {show(value)}; expected true or false")
