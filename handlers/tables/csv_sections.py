"""Finds a second table in a CSV file. Read as one, two tables lose rows or gain a header as a row."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ..errors import BadInput
from .names import words
from .numbers import is_missing, is_number
from .times import is_date_or_time

ONE_TABLE = "send one table at a time"
_ROWS_AFTER_A_GAP = 3  # A header may stand under a title of its own.
_ROWS_COMPARED = 10


def refuse_table_above(above: list[list[str]], names: list[str], line: int, is_declared: bool) -> None:
    """`above` are the rows over the header, which are dropped as titles and notes."""
    filled = [[cell for cell in row if cell] for row in above]
    rows = [row for row in filled if len(row) > 1 and not row[0].startswith("#") and not row[0].endswith(":")]
    known = {words(name) for name in names if name}
    shares_names = any(len(known.intersection(map(words, row))) > 1 for row in rows[:-1])
    # Notes come as a label and a value. A table that lacks the declared columns was not meant for the model.
    outgrows_notes = len(rows) > 2 or any(len(row) > 2 or all(map(is_number, row)) for row in rows[1:])
    if shares_names or (outgrows_notes and not is_declared):
        raise BadInput(f"line {line} looks like the header of a second table; {ONE_TABLE}")


def has_gap(body: bytes, start: int, separator: str) -> bool:
    """Whether a blank row lies between two others, outside quotes."""
    filler = separator.encode() + b' \t\r"'
    end = len(body.rstrip(filler + b"\n"))
    quotes = 0
    for gap in re.compile(rb"\n[%s]*+\n" % re.escape(filler)).finditer(body, start, end):
        quotes += body.count(b'"', start, gap.start())
        start = gap.start()
        if quotes % 2 == 0:
            return True
    return False


def second_header(columns: list[list[str]], names: list[str], gaps: Sequence[int]) -> int | None:
    """The first row that reads as a header, of those that follow the blank lines before rows `gaps`."""
    count = len(columns[0])
    if 2 * len(gaps) > count:  # Double spacing divides nothing.
        return None
    known = [words(name) for name in names]
    for gap in gaps:
        above = [column[max(gap - _ROWS_COMPARED, 0) : gap] for column in columns]
        for row in range(gap, min(gap + _ROWS_AFTER_A_GAP, count)):
            cells = [column[row] for column in columns]
            if any(map(_is_value, cells)):
                break
            if _repeats_names(cells, known) or (row + 1 < count and _breaks_columns(cells, names, above)):
                return row
    return None


def _is_value(cell: str) -> bool:
    return is_number(cell) or is_date_or_time(cell)


def _repeats_names(cells: list[str], known: list[str]) -> bool:
    found = [words(cell) for cell in cells]
    in_place = any(name and name == cell for name, cell in zip(known, found, strict=True))
    return in_place or len(set(found).intersection(known) - {""}) > 1


def _breaks_columns(cells: list[str], names: list[str], above: list[list[str]]) -> bool:
    """Whether there is a word under numbers or dates, or in a column that the table does not use."""
    if sum(map(bool, cells)) < 2:
        return False
    for cell, name, column in zip(cells, names, above, strict=True):
        present = [earlier for earlier in column if not is_missing(earlier)]
        if not is_missing(cell) and (present or not name) and all(map(_is_value, present)):
            return True
    return False


def repeated_header(columns: list[Any], names: list[str]) -> int | None:
    """A row that holds all the names again, in any order, as where two files were joined."""
    named = [name for name in names if name]
    texts = [column for column in columns if type(column) is list]
    if len(named) < 2 or len(texts) < len(named):
        return None
    wanted, last = set(named), named[-1]
    for column in texts:
        if last not in column:
            continue
        for row, cell in enumerate(column):
            if cell == last and wanted <= {other[row].lstrip("\ufeff") for other in texts}:
                return row
    return None
