"""From a CSV file's bytes to its records: encodings, quotes and line ends."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice

from ..errors import BadInput, TooLarge, UnsupportedMedia
from ..jsonio import decode_text
from .layout import MAX_COLUMNS

NO_SEPARATOR = "\n"  # For a file of one column.
PADDING = " \t"

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
# What Western text in Windows-1252 does not hold, but text in other code pages or in part UTF-8 does.
_NOT_1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\x9f\xa1-\xff]{4}|[\xc0-\xff]{3}|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
    rb"|[A-Za-z][\x82-\x84\x86-\x8c\x8e\x98\x9b\x9f](?![A-Z])|[a-z][\xa3\xa5\xb3\xb9\xbf][a-z]"
)
_PLAIN_LINE = re.compile(r'([^\r\n"]*+)(?:\r\n|\n|\r|\Z)')
_STEP = 1 << 20


def as_utf8(body: bytes, charset: str | None) -> bytes:
    """The file in UTF-8, with no byte order mark."""
    if body.startswith(_WORKBOOKS):
        raise UnsupportedMedia("the body is an Excel workbook or a zip archive; save the sheet as CSV")
    if body.startswith(b"\x1f\x8b"):
        raise UnsupportedMedia("the file is compressed; send it as the body, with Content-Encoding: gzip")
    if body.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        raise UnsupportedMedia("the body is a pickle, which is never read; send CSV, JSON or Parquet")
    if body.startswith(codecs.BOM_UTF8):
        body, charset = body[3:], "utf-8"
    elif body.startswith(_MARKS):
        return decode_text(body).encode()
    elif charset is None and (zeros := body[:256].count(0)) and zeros >= len(body[:256]) // 4:
        charset = "utf-16-le" if body[1:256:2].count(0) * 2 > zeros else "utf-16-be"
    if (charset is None or charset.lower() in ("utf-8", "utf8")) and _is_utf8(body):
        return body
    if charset is not None:
        # As on the web, whoever says Latin-1 means Windows-1252.
        latin = charset.lower() in ("iso-8859-1", "latin-1", "latin1") and not _NOT_1252.search(body)
        return decode_text(body, "cp1252" if latin else charset).encode()
    for start in range(0, len(body), _STEP // 16):
        if odd := _NOT_1252.search(body, start, start + _STEP // 16 + 4):
            line = body.count(b"\n", 0, odd.start()) + 1
            raise BadInput(
                f"line {line}: the file's encoding is neither UTF-8 nor Windows-1252; save it as UTF-8, or "
                "name the encoding, as in Content-Type: text/csv; charset=windows-1251"
            )
    return body.decode("cp1252").encode()


def _is_utf8(body: bytes) -> bool:
    if body.isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(body), _STEP):
            decoder.decode(body[start : start + _STEP], final=start + _STEP >= len(body))
    except UnicodeDecodeError:
        return False
    return True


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
