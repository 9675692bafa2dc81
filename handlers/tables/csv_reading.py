"""Reads CSV, TSV and sheets as spreadsheets and people save them."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from .. import memory
from ..charsets import as_utf8
from ..contract import InputLimits
from ..errors import BadInput, TooLarge
from ..media_types import is_workbook
from .csv_bulk import read_bulk
from .csv_header import Header, find_header
from .csv_sections import ONE_TABLE, has_gap, repeated_header, second_header
from .csv_text import records, refuse_binary
from .layout import BadCell, Declared, check_growth, check_size, shown
from .names import loose, places
from .numbers import NumberStyle, read_numbers
from .orients import Table
from .values import Text

T = TypeVar("T")

BULK_BYTES = 256 << 10  # Longer files are worth importing pandas for.
_HEAD_BYTES = 64 << 10
_FENCE = re.compile(rb"\s*```\w*[ \t]*(?=[\r\n])")
_TOTAL = re.compile(r"(grand |sub)?(totals?|totale|sum|summe|gesamt|average|mean)\W{0,2}", re.IGNORECASE)


def read_csv(
    body: bytes,
    parameters: Mapping[str, str],
    declared: Declared | None,
    limits: InputLimits,
    finish: Callable[[Table], T],
    matrix: bool = False,
    as_text: Sequence[str] = (),
) -> T:
    if is_workbook(body):
        from .xlsx import sheet_as_csv

        body = sheet_as_csv(body, parameters, declared, limits)
        parameters = {"header": parameters.get("header", "")}
    refuse_binary(body)
    memory.reserve(2 * len(body))
    body = as_utf8(body, parameters.get("charset"))
    if body.endswith(b"\x1a"):  # The end-of-file mark of DOS.
        body = body[:-1]
    if (fence := _FENCE.match(body)) and body.rstrip().endswith(b"```"):
        body = body.rstrip()[fence.end() : -3]
    head = _head(body)
    header = find_header(head, parameters, declared, matrix)
    width = len(header.names or header.sample[0])
    if header.names is None and declared is not None and width == len(declared) + 1:
        width -= not any(row[-1] for row in header.sample)  # Every line ends in a separator.
    kept = list(range(width))
    types: Sequence[str | None] = [None] * width
    if declared is not None:
        if header.names is not None:
            kept = places([name for name, _ in declared], header.names)
        types = [name for _, name in declared] if len(kept) == len(declared) else types
    if as_text and declared is None and header.names is not None:
        types = ["str" if loose(name) in map(loose, as_text) else None for name in header.names]
    start = len(head[: header.position].encode())
    if matrix:
        _refuse_empty_rows(body, start, header, width)
    if len(body) > BULK_BYTES and width == len(header.names or header.sample[0]):
        columns = read_bulk(body, start, header, dict(zip(kept, types, strict=True)), limits)
        has_text = columns is not None and list in map(type, columns)
        if columns is not None and not (has_text and has_gap(body, start, header.separator)):
            try:
                return finish(_table(columns, kept, header, None))
            except TooLarge:
                raise
            except BadInput:
                pass  # Read it again, for a message that names the line.
    cells, lines, gaps = _read_cells(body[start:].decode(), header, width, limits)
    if header.names and (row := second_header(cells, header.names, gaps)) is not None:
        raise BadInput(
            f"line {lines[row]} looks like the header of a second table; {ONE_TABLE}, "
            "or remove the blank line above it if it is a row"
        )
    return finish(_table(cells, kept, header, lines))


def _refuse_empty_rows(body: bytes, start: int, header: Header, width: int) -> None:
    """Where rows have no label, a skipped row of missing values would shift every later result unseen."""
    separator = re.escape(header.separator.encode())
    empty = re.compile(rb"\n *\r?\n" if width == 1 else rb"\n(?: *%s)+ *\r?(?:\n|\Z)" % separator)
    if found := empty.search(body, max(start - 1, 0), len(body.rstrip()) if width == 1 else len(body)):
        line = body.count(b"\n", 0, found.start()) + 2
        state = "is blank" if width == 1 else "has only separators"
        raise BadInput(f"line {line} {state}; remove it, or write nan for a missing value")


def _head(body: bytes) -> str:
    """The first whole lines, of which there are several however wide the table is."""
    end = 0
    for _ in range(8):
        end = body.find(b"\n", end) + 1 or len(body)
    end = body.find(b"\n", max(end - 1, _HEAD_BYTES)) + 1 or len(body)
    return body[:end].decode()


def _read_cells(
    text: str, header: Header, width: int, limits: InputLimits
) -> tuple[list[Any], Sequence[int], Sequence[int]]:
    """The columns, the line of each row, and the rows that follow a blank line."""
    names = header.names or []
    needed = max((place + 1 for place, name in enumerate(names) if name), default=width)
    columns: list[list[str]] = [[] for _ in range(width)]
    lines, gaps = array("q"), array("q")
    cells: list[str] = []

    def flush() -> None:
        check_size(len(lines), width, limits)
        check_growth(8 * (len(lines) * width - len(text)), limits)  # Short rows are filled.
        memory.reserve_up_to(len(lines) * width * memory.TEXT_BYTES, "texts")
        for place, column in enumerate(columns):
            column += cells[place::width]
        cells.clear()

    for line, row, _ in records(text, header.separator, line=header.line):
        if len(row) != width:
            if not row:
                if lines and (not gaps or gaps[-1] != len(lines)):
                    gaps.append(len(lines))
                continue
            if len(row) < needed or any(row[width:]):
                raise _ragged(len(lines) + 1, line, row, header, width)
            row = (row + [""] * width)[:width]
        cells += row
        lines.append(line)
        if len(cells) > 1 << 15:
            flush()
    flush()
    return columns, lines, gaps


def _ragged(number: int, line: int, row: list[str], header: Header, width: int) -> BadInput:
    first = "header" if header.names else "first row"
    start = f"row {number} (line {line}) has {len(row)} cells, but the {first} has {width}"
    if len(row) > width:
        return BadInput(f"{start}; put quotes around a cell that holds {header.separator!r}")
    return BadInput(
        f"{start}: column {shown(header.names[len(row)]) if header.names else len(row) + 1} is missing"
    )


def _table(columns: list[Any], kept: list[int], header: Header, lines: Sequence[int] | None) -> Table:
    """`columns` are all of the file's: lists of cells, or arrays where pandas has read numbers."""
    rows = len(columns[0])
    where = Table(None, columns, rows, lines=lines).place
    if not rows:
        raise BadInput("the CSV has a header but no rows (curl keeps line ends only with --data-binary)")
    if _ends_with_totals(columns, header.style):
        raise BadInput(f"{where(rows - 1)} holds the totals of the rows above it; remove that row")
    names, index = header.names, None
    if names is not None:
        if (row := repeated_header(columns, names)) is not None:
            raise BadInput(f"{where(row)} repeats the header; {ONE_TABLE}")
        if not names[0] and any(columns[0]):  # How pandas and R write an index.
            index = [int(label) if _is_count(label) else label for label in columns[0]]
        for place in kept:
            if not names[place] and place and any(columns[place]):
                raise BadInput(
                    f"line {header.line - 1}, column {place + 1} has values but no name in the header"
                )
        kept = [place for place in kept if names[place]]
    sources = [
        Text(columns[place], header.style) if type(columns[place]) is list else columns[place]
        for place in kept
    ]
    return Table(names and [names[place] for place in kept], sources, rows, index, lines=lines)


def _is_count(label: str) -> bool:
    return label.isascii() and label.isdigit() and len(label) < 19 and (label == "0" or label[0] != "0")


def _ends_with_totals(columns: list[Any], style: NumberStyle) -> bool:
    """A label such as "Total" is not enough, since it may be a name: some number must be the sum too."""
    labels = [column[-1] for column in columns if type(column) is list and column[-1]]
    if len(columns[0]) < 3 or not labels or not _TOTAL.fullmatch(labels[0]):
        return False
    for column in columns:
        try:
            numbers = np.array(read_numbers(column, style) if type(column) is list else column, np.float64)
        except (BadCell, OverflowError):
            continue
        above = [number for number in numbers[:-1].tolist() if math.isfinite(number)]
        total = sum(above) / (len(above) if above and labels[0].lower().startswith(("av", "mean")) else 1)
        if total and math.isclose(total, numbers[-1], rel_tol=1e-3):
            return True
    return False
