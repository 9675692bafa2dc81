"""From a CSV file's bytes to its records: quotes and line ends."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from ..errors import BadInput, TooLarge, UnsupportedMedia
from .layout import MAX_COLUMNS

NO_SEPARATOR = "\n"  # For a file of one column.
PADDING = " \t"

_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_PLAIN_LINE = re.compile(r'([^\r\n"]*+)(?:\r\n|\n|\r|\Z)')


def refuse_binary(body: bytes) -> None:
    if body.startswith(_WORKBOOKS):
        raise UnsupportedMedia(
            "the body is a zip archive, or a workbook that is old, locked, cut short or of another kind; "
            "save the sheet as CSV or .xlsx"
        )
    if body.startswith(b"\x1f\x8b"):
        raise UnsupportedMedia("the file is compressed; send it as the body, with Content-Encoding: gzip")
    if body.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise UnsupportedMedia("the body is a pickle, which is never read; send CSV, JSON or Parquet")


@lru_cache(maxsize=32)
def _cell_patterns(separator: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    padding, mark = f"[{PADDING.replace(separator, '')}]*+", re.escape(separator)
    end = rf"(\r\n|\n|\r|\Z|{mark})"
    quoted, bare = r'"([^"]*+(?:""[^"]*+)*)"', rf"([^{mark}\r\n]*+)"
    return re.compile(rf'{padding}(?:{quoted}{padding}|(?!"){bare}){end}'), re.compile(
        rf"{padding}(){bare}{end}"
    )


def records(
    text: str, separator: str, position: int = 0, line: int = 1
) -> Iterator[tuple[int, list[str], int]]:
    """Each record's first line, cells and end. Spaces around a cell are dropped, unless inside its quotes.

    A blank record has no cells. The csv module cannot say which cells were quoted, and limits their size.
    """
    cell_pattern, literal_pattern = _cell_patterns(separator)
    padding = PADDING.replace(separator, "")
    while position < len(text):
        first_line = line
        if plain := _PLAIN_LINE.match(text, position):
            content = plain[1]
            cells = content.split(separator, MAX_COLUMNS)
            if " " in content or padding[-1] in content:
                cells = [cell.strip(PADDING) for cell in cells]
            position, blank = plain.end(), not any(cells)
        else:
            cells, end = [], separator
            while not cells or (end == separator != NO_SEPARATOR and len(cells) <= MAX_COLUMNS):
                match = cell_pattern.match(text, position)
                if match is not None and match[1] is not None:
                    quoted = match[1]
                    cells.append(quoted.replace('""', '"'))
                    line += quoted.count("\n") or quoted.count("\r")
                else:
                    # Tab-separated files often have no quoting, so a cell may just start with a quote.
                    match = match or (literal_pattern.match(text, position) if separator == "\t" else None)
                    if match is None:
                        raise _bad_quote(text, position, line, len(cells) + 1)
                    cells.append(match[2].rstrip(PADDING))
                position, end = match.end(), match[3]
            blank = len(cells) > 1 and not any(cells)  # A lone "" is how writers keep an empty row.
        if len(cells) > MAX_COLUMNS:
            raise TooLarge(f"line {first_line} has more than {MAX_COLUMNS} columns")
        line += 1
        yield first_line, [] if blank else cells, position


def first_records(
    text: str, separator: str, position: int, line: int, count: int
) -> list[tuple[int, list[str], int]]:
    """As many of the first records as can be read with this separator."""
    found = []
    try:
        for record in islice(records(text, separator, position, line), count):
            found.append(record)
    except BadInput:
        pass
    return found


def _bad_quote(text: str, position: int, line: int, column: int) -> BadInput:
    closed = text.find('"', text.index('"', position) + 1) >= 0
    cause = (
        'text follows a closing quote; write a quote inside quotes as ""'
        if closed
        else "a quote is never closed"
    )
    return BadInput(f"line {line}, column {column}: {cause}")
