"""Reads numbers as people and spreadsheets write them, and refuses those that could mean two things."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from .layout import BadCell, steps

# These mean "missing" among numbers, times and booleans. Among text they are text.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "nat", "null", "none", "\\n"})

_TO_ASCII = str.maketrans(
    {0xFF10 + digit: str(digit) for digit in range(10)}
    | {0x2212: "-", 0xFF0D: "-", 0xFF0B: "+", 0xFF0E: ".", 0xFF0C: ",", 0x2019: "'"}
    | dict.fromkeys((0xA0, 0x2009, 0x202F), "\xa0")
)
_READINGS = {
    mark: re.compile(
        rf"([+-]?)([0-9]*|[1-9][0-9]{{0,2}}([{group} '\xa0])(?:[0-9]{{3}}\3|[0-9]{{2}}(?=,)\3)*[0-9]{{3}})"
        rf"(?:[{mark}]([0-9]*))?([eE][+-]?[0-9]{{1,4}})?"
    )
    for mark, group in ((".", ","), (",", "."))
}
_INFINITY = re.compile(r"[+-]?inf(inity)?", re.IGNORECASE)
_ACCOUNTING = re.compile(r"\(([0-9.,' \xa0]+)\)|([0-9.,' \xa0]+)-")
# A postcode, an account or a telephone number: reading it as a number would lose characters.
_CODE = re.compile(r"[+-]?0[0-9]|\+[0-9 ]{7,}$|[0-9]{1,3}(\.[0-9]{1,3}){3}$|[0-9]+( [0-9]+)+$|[0-9]{310}")
_SHEET_ERROR = re.compile(r"#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!|SPILL!|CALC!|ERROR!|#{3,})|Err:5[0-9]{2}")
_DRESSED = re.compile(r"(?:[-~<>\u2248$\u20ac\xa3\xa5] ?)*[0-9][0-9.,]*\s?[%$\u20ac\xa3\xa5]?")
_decode_plain = msgspec.json.Decoder(list[int | float | None]).decode
_MAX_LENGTH = 1100  # Room for any float written out in full.

Number = int | float | None


class NumberStyle(NamedTuple):
    """What the rest of a file says about how its numbers are written."""

    mark: str | None = None  # The decimal mark, if known.
    doubt_points: bool = False  # Whether 1.234 may be a thousand and more.
    fix: str = "send it as a plain number"


def reading(cell: str, mark: str) -> str | None:
    """The number in Python's spelling, if the cell is one when `mark` is the decimal mark."""
    if len(cell) > _MAX_LENGTH:
        return None
    cell = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()
    if negative := _ACCOUNTING.fullmatch(cell):
        cell = f"-{negative[1] or negative[2]}"
    match = _READINGS[mark].fullmatch(cell)
    if match is None:
        return cell if _INFINITY.fullmatch(cell) else None
    sign, whole, group, fraction, exponent = match.groups()
    if not whole and not fraction:
        return None
    whole = whole.replace(group, "") if group else whole
    return f"{sign}{whole}{'' if fraction is None else '.' + fraction}{exponent or ''}"


def is_number(cell: str) -> bool:
    return reading(cell, ".") is not None or reading(cell, ",") is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that these cells prove: 12.5 proves the point, and 1.234 proves nothing."""
    marks = set()
    for cell in cells:
        if "," in cell or "." in cell:
            for mark, other in (".,", ",."):
                if mark in cell and reading(cell, mark) and not reading(cell, other):
                    marks.add(mark)
    return marks


def plain_numbers(cells: list[str], style: NumberStyle) -> list[Number] | None:
    """The quick way, for cells that are all empty or spelled as in JSON."""
    numbers: list[Number] = []
    for piece in steps(cells):
        text = ",".join([cell or "null" for cell in piece] if "" in piece else piece)
        if style.doubt_points and "." in text:
            return None
        try:
            found = _decode_plain(f"[{text}]")
        except (msgspec.DecodeError, ValueError):
            return None
        if len(found) != len(piece):
            return None
        numbers += found
    return numbers


def spellings(cells: list[str], style: NumberStyle) -> list[str | None]:
    """Each cell in Python's spelling, or None if it is missing. A column has one decimal mark."""
    readings: dict[str, list[str | None]] = {".": [], ",": []}
    for row, cell in enumerate(cells):
        if is_missing(cell):
            for found in readings.values():
                found.append(None)
            continue
        for mark in list(readings):
            if (number := reading(cell, mark)) is not None:
                readings[mark].append(number)
            else:
                del readings[mark]
        if not readings:
            raise BadCell(row, cell, _why_not(cell))
    if len(readings) == 1:
        return readings.popitem()[1]
    if style.mark:
        return readings[style.mark]
    for row, (by_point, by_comma) in enumerate(zip(readings["."], readings[","], strict=True)):
        if by_point != by_comma and (style.doubt_points or "." not in cells[row]):
            raise BadCell(row, cells[row], f"is ambiguous: it could be {by_point} or {by_comma}; {style.fix}")
    return readings["."]


def _why_not(cell: str) -> str:
    if _SHEET_ERROR.fullmatch(cell):
        return "is a spreadsheet error, not a number"
    return "has another decimal mark than the rows above it" if is_number(cell) else "is not a number"


def read_numbers(cells: list[str], style: NumberStyle) -> list[Number]:
    """The cells of a column that is declared to hold numbers."""
    numbers = plain_numbers(cells, style)
    if numbers is None:
        numbers = [_number(row, text) for row, text in enumerate(spellings(cells, style))]
    return numbers


def _number(row: int, text: str | None) -> Number:
    if text is None:
        return None
    if text.lstrip("+-").isdigit():
        return int(text)
    number = float(text)
    if math.isinf(number) and not _INFINITY.fullmatch(text):
        raise BadCell(row, text, "is too large for a 64-bit float")
    return number


def guess_numbers(cells: list[str], style: NumberStyle) -> list[Number] | None:
    """The cells of an undeclared column as numbers, or None if it holds text."""
    numbers = plain_numbers(cells, style) if plain_numbers(cells[:8], style) is not None else None
    if numbers is not None and any(number is not None for number in numbers):
        return numbers
    found = False
    odd = None
    for row, cell in enumerate(cells):
        if is_missing(cell):
            continue
        if _CODE.match(cell):
            return None
        if is_number(cell) and not (_ACCOUNTING.fullmatch(cell) and "." not in cell and "," not in cell):
            found = found or not cell.isalpha()  # A column of "Inf" and "Infinity" alone is words.
        elif _SHEET_ERROR.fullmatch(cell) or _DRESSED.fullmatch(cell) or _ACCOUNTING.fullmatch(cell):
            if not cell.strip("0123456789.,"):  # A version or a list, such as 1.2.3.
                return None
            odd = row if odd is None else odd
        else:
            return None
    if not found or (style.mark == "." and "," in decimal_marks(cells)):
        return None
    if odd is not None:
        cause = "is a spreadsheet error" if _SHEET_ERROR.fullmatch(cells[odd]) else "is not a plain number"
        raise BadCell(
            odd, cells[odd], f"{cause}, in a column of numbers; correct it, or declare the column's type"
        )
    return read_numbers(cells, style)
