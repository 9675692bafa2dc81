"""Reads long JSON a step at a time, since a parser holds the GIL until it returns.

The text is cut at commas, at any depth. Each step gets the brackets that make it a document of its own, and
what it parses to is grafted onto the containers that the step before left open.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from .memory import DICT_BYTES, LIST_BYTES, TEXT_BYTES, VALUE_BYTES, give_way

STEP_BYTES = 256 << 10

_NOT_MARKS = bytes(set(range(256)) - set(b'[]{}",:'))
_IN_STRING = re.compile(rb'(?s)(?:[^"\\]++|\\.)*+')
_KEY_BYTES = 24
_LIST = ord("[")

# Stands where a container was cut. No caller can guess it.
_SEAM = secrets.token_hex(16)
_REOPEN = {_LIST: b"[", ord("{"): b'{"<%b":' % _SEAM.encode()}
_CLOSE = {_LIST: b',"%b"]' % _SEAM.encode(), ord("{"): b',"%b":0}' % _SEAM.encode()}


class Step(NamedTuple):
    start: int
    stop: int
    opened: bytes  # The brackets that are open at its start,
    left_open: bytes  # and at its end.
    nbytes: int  # Once parsed.
    has_brackets: bool

    @property
    def lead(self) -> bytes:
        """What goes before its text, which starts with a comma."""
        return b"".join(map(_REOPEN.__getitem__, self.opened)) + b"0" if self.opened else b""

    def document(self, body: bytes) -> bytes:
        ending = map(_CLOSE.__getitem__, reversed(self.left_open))
        return b"".join([self.lead, memoryview(body)[self.start : self.stop], *ending])

    def place(self, body: bytes, line: int, column: int) -> tuple[int, int]:
        """A line and column of its document, as those of the body."""
        if line == 1:
            before = body[body.rfind(b"\n", 0, self.start) + 1 : self.start]
            column += len(before.decode(errors="replace")) - len(self.lead)
        return line + body.count(b"\n", 0, self.start), column


def parsed_bytes(text: bytes) -> int:
    """About what this JSON takes as Python objects."""
    return _measure(text)[0]


def steps(body: bytes, max_depth: int) -> Iterator[Step]:
    """Any fault is left for the parser to find, in the step that holds it."""
    start, opened = 0, b""
    while start < len(body):
        stop, nbytes, marks = _extent(body, start)
        left_open = b"" if stop == len(body) else _unclosed(opened + marks, max_depth)
        if not left_open or left_open.strip(b"[{"):  # The end, or a fault.
            yield Step(start, min(len(body), stop + 1), opened, b"", nbytes, bool(marks))
            return
        yield Step(start, stop, opened, left_open, nbytes, bool(marks))
        start, opened = stop, left_open


def _extent(body: bytes, start: int) -> tuple[int, int, bytes]:
    """Where a step ends, what it takes once parsed, and its brackets."""
    stop = _next_comma(body, start + STEP_BYTES)
    nbytes, brackets, position, in_string = 0, [], start, False
    while position < stop:  # More than once only for a long string, or a comma in a string.
        give_way()
        end = min(stop, position + 2 * STEP_BYTES)
        text = body[position:end]
        if end < stop and (len(text) - len(text.rstrip(b"\\"))) % 2:
            text += body[end : end + 1]  # An escape stays whole.
        size, marks, in_string = _measure(b'"' + text if in_string else text)
        nbytes, position = nbytes + size, position + len(text)
        brackets.append(marks.translate(None, b",:"))
        if position >= stop and in_string:
            stop = _next_comma(body, _string_end(body, position))
    return stop, nbytes, b"".join(brackets)


def _next_comma(body: bytes, position: int) -> int:
    found = body.find(b",", position)
    return len(body) if found < 0 else found


def _string_end(body: bytes, position: int) -> int:
    while (run := _IN_STRING.match(body, position, position + STEP_BYTES + 2)) and run.end() > position:
        position = run.end()
    return position + 1


def _measure(text: bytes) -> tuple[int, bytes, bool]:
    """Its size once parsed, the punctuation outside its strings, and whether it ends inside one."""
    size = len(text) if text.isascii() else 2 * len(text)
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = text.translate(None, _NOT_MARKS)
    if quotes := marks.count(b'"'):
        marks = b"".join(marks.replace(b'""', b"").split(b'"')[::2])
    keys = marks.count(b":")
    size += marks.count(b",") * VALUE_BYTES + marks.count(b"[") * LIST_BYTES + marks.count(b"{") * DICT_BYTES
    size += keys * _KEY_BYTES + max(0, quotes // 2 - keys) * (TEXT_BYTES - VALUE_BYTES)
    return size, marks, quotes % 2 == 1


def _unclosed(brackets: bytes, max_depth: int) -> bytes:
    for _ in range(max_depth):
        before, brackets = len(brackets), brackets.replace(b"[]", b"").replace(b"{}", b"")
        if len(brackets) == before:
            break
    return brackets if len(brackets) <= max_depth else b""


class Grafting:
    """Builds the whole value from those of its steps."""

    def __init__(self) -> None:
        self.value: Any = None
        self._open: list[Any] = []  # Outermost first.

    def add(self, piece: Any, step: Step) -> list[Any]:
        """Returns the parts of the piece that were copied into the whole."""
        now_open = _take_seams(piece, len(step.left_open))
        if not step.opened:
            self.value, self._open = piece, now_open
            return []
        parts = []
        for depth, container in enumerate(self._open):
            if depth < len(now_open) and now_open[depth] is piece:
                now_open[depth] = container
            inner = piece.pop(0) if type(piece) is list else piece.pop(f"<{_SEAM}")
            (container.extend if type(piece) is list else container.update)(piece)
            parts.append(piece)
            piece = inner
        self._open = now_open
        return parts


def _take_seams(container: Any, depth: int) -> list[Any]:
    """The containers that were cut, outermost first, with their seams removed."""
    found: list[Any] = []
    for _ in range(depth):
        if found:  # A repeated key keeps its first place, so the one that was cut may not be last.
            children = reversed(container if type(container) is list else container.values())
            container = next(filter(_has_seam, children))
        del container[-1 if type(container) is list else _SEAM]
        found.append(container)
    return found


def _has_seam(value: Any) -> bool:
    return value[-1:] == [_SEAM] if type(value) is list else type(value) is dict and _SEAM in value
