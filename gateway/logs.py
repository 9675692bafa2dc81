"""The server's log: where it goes, and how users' text and floods are kept from spoiling it."""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Iterator
from typing import Any

from . import output

log = logging.getLogger("carpool")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_EXCEPTION = re.compile(r"([\w.<>]+)(: |$)")
_FRAME = re.compile(r'  File "[^"]*", line \d+, in \S+')
_GROUP_MARGIN = re.compile(r"^ +[|+] ")
_NEXT_EXCEPTION = re.compile(
    r"The above exception was the direct cause of the following exception:"
    r"|During handling of the above exception, another exception occurred:"
    r"| +(\+-)?\+-{16} \d+ -{16}"
)
_TRACEBACK_STARTS = ("Traceback (most", "  + Exception Group Traceback", '  File "')


class Quoted(str):
    """Marks a log argument that may repeat a caller's input. The JSON log leaves it out."""


class TextFormatter(logging.Formatter):
    """Indents every line but the first, so that quoted text can never pass for an entry."""

    def format(self, record: logging.LogRecord) -> str:
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], super().format(record))
        return text.rstrip("\n").replace("\n", "\n    ")


class JsonFormatter(logging.Formatter):
    """One object a line, in ASCII. Exceptions' messages often quote an input, so only debug has them."""

    def format(self, record: logging.LogRecord) -> str:
        discreet, args = not log.isEnabledFor(logging.DEBUG), record.args
        trace = self.formatException(record.exc_info) if record.exc_info else None
        if isinstance(args, tuple) and args:
            if discreet:
                args = tuple("(left out)" if isinstance(arg, Quoted) else arg for arg in args)
            if hasattr(record, "ends_in_cause") and _is_exception(args[-1]):
                args, trace = (*args[:-1], "see traceback"), str(args[-1])
        message = str(record.msg) % args if args else str(record.msg)
        if discreet and record.name == "asyncio":  # It goes on to a callback's arguments or a task's result.
            message = re.split(r"[(\n]", message, maxsplit=1)[0]
        entry = {
            "time": json_time(record.created),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": message,
            **getattr(record, "carpool_fields", {}),
        }
        if trace is not None:
            entry["traceback"] = "\n".join(_outline(trace)) if discreet else trace
        return json.dumps(entry, default=str, separators=(",", ":"))


def json_time(moment: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(moment))}.{int(moment % 1 * 1000):03d}Z"


def _is_exception(cause: object) -> bool:
    return isinstance(cause, str) and (cause.startswith(_TRACEBACK_STARTS) or bool(_EXCEPTION.match(cause)))


def _outline(trace: str) -> Iterator[str]:
    """A traceback's frames and exception types. It comes as text, since it was made in a worker."""
    in_message = False
    for whole in trace.split("\n"):
        line = _GROUP_MARGIN.sub("", whole)
        if in_message:
            in_message = not _NEXT_EXCEPTION.fullmatch(line)
        elif _FRAME.fullmatch(line):
            yield line
        elif found := _EXCEPTION.match(line):
            in_message = True
            yield found[1]


class _ToStandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            output.write(2, self.format(record) + "\n")
        except Exception:
            self.handleError(record)


_handler = _ToStandardError()


def configure_logging(level: str, form: str = "text") -> None:
    """Log to standard error. A program that has set up logging keeps its own, unless it asks for JSON."""
    log.setLevel(level.upper())
    if form == "text" and log.hasHandlers() and _handler not in log.handlers:
        return
    formatter = JsonFormatter() if form == "json" else TextFormatter("%(asctime)s %(levelname)s %(message)s")
    _handler.setFormatter(formatter)
    log.addHandler(_handler)
    log.propagate = False
    # It takes the warnings and errors of every logger with no handler: asyncio's and uvicorn's, for one.
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(formatter)
    if form == "json":
        logging.captureWarnings(True)
        logging.getLogger("py.warnings").addHandler(_handler)


def own_formatter(logger: logging.Logger) -> logging.Formatter | None:
    """Our formatter, if this child logger's entries go to standard error and nowhere else."""
    is_untouched = logger.propagate and not (logger.handlers or logger.filters or logger.disabled)
    return _handler.formatter if is_untouched and log.handlers == [_handler] and not log.propagate else None


def json_entry(message: str, **fields: Any) -> str:
    """A line like those of the JSON log, to be printed whatever the level."""
    record = log.makeRecord(log.name, logging.INFO, "", 0, message, (), None, extra=with_fields(fields))
    return JsonFormatter().format(record)


def with_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """An entry's `extra`, by which these become keys of its JSON object."""
    return {"carpool_fields": fields}


class Throttle:
    """For entries that requests cause: passes a bounded number a second, and says how many it held back.

    A traceback goes in the last argument, where the JSON log looks for it.
    """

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
            log.log(level, message, *args, extra={"ends_in_cause": True, **with_fields(fields)})
