"""Works out a CSV file's separator, header row and decimal mark from its first lines."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..errors import BadInput
from .csv_sections import refuse_table_above
from .csv_text import NO_SEPARATOR, first_records, records
from .layout import Declared, listed
from .names import loose, places, words
from .numbers import NumberStyle, decimal_marks, is_missing, is_number
from .times import is_date_or_time

HEAD_RECORDS = 100
TRUTHS = {"true": True, "false": False}
_SEPARATORS = ("\t", ";", ",", "|")  # In a tie the first wins: cells hold commas more often than tabs.
_SEP_LINE = re.compile(r'"?sep=([^\w\r\n"])"?[,;\t]*(?:\r\n|\n|\r)', re.IGNORECASE)
# An amount or a share, an e-mail or web address, a UUID.
_NO_NAME = re.compile(
    r"-?[$\u20ac\xa3\xa5] ?[0-9.,]+|-?[0-9.,]+ ?[%$\u20ac\xa3\xa5]|[\w.+-]+@[\w-]+\.[\w.-]+|https?://\S+"
    r"|[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"
)
_MARKS = {"point": ".", "comma": ","}
_FIX = "say which by adding ;decimal=point or ;decimal=comma to the Content-Type"

_Record = tuple[int, list[str], int]


class Header(NamedTuple):
    separator: str
    names: list[str] | None  # None if the file starts with data.
    position: int  # Where the data starts.
    line: int
    sample: list[list[str]]  # The first rows of data.
    style: NumberStyle = NumberStyle()


def find_header(
    head: str, parameters: Mapping[str, str], declared: Declared | None, matrix: bool = False
) -> Header:
    """A `matrix` holds only numbers, and so needs no header."""
    stated, decimal = parameters.get("header", "").lower(), parameters.get("decimal", "").lower()
    if stated not in ("", "present", "absent") or decimal not in ("", *_MARKS):
        raise BadInput("in a CSV Content-Type, header is present or absent, and decimal is point or comma")
    position, line = 0, 1
    separators = [separator for separator in _SEPARATORS if separator in head] or [","]
    if told := _SEP_LINE.match(head):
        position, line, separators = told.end(), 2, [told[1]]
    readings = {
        separator: [
            record for record in first_records(head, separator, position, line, HEAD_RECORDS) if record[1]
        ]
        for separator in separators
    }
    if not any(readings.values()):
        if not any(cells for _, cells, _ in records(head, separators[0], position, line)):
            raise BadInput("the CSV is empty; expected a header and at least one row")
        raise BadInput(f"the CSV starts with more than {HEAD_RECORDS} empty lines")
    readings = {separator: rows for separator, rows in readings.items() if rows}
    found = None if declared is None or stated == "absent" else _by_names(readings, declared)
    if found is None:
        separator = max(readings, key=lambda separator: _regularity(readings[separator]))
        rows = readings[separator]
        if matrix and not stated and _starts_with_values(rows):
            stated = "absent"
        if stated == "absent" or (not stated and declared is not None and _is_data(rows[0][1], declared)):
            sample = [cells for _, cells, _ in rows]
            if decimal == "comma" and separator == "," and '"' not in head and max(map(len, sample)) == 2:
                separator, sample = NO_SEPARATOR, [[",".join(cells)] for cells in sample]
            return Header(separator, None, position, line, sample, _style(separator, sample, decimal))
        found = separator, _first_header(rows)
        if declared is not None:
            _explain_missing(rows[found[1]], declared)
        if not stated:
            _check_is_header(rows, found[1])
    separator, place = found
    first_line, names, position = readings[separator][place]
    above = [cells for _, cells, _ in readings[separator][:place]]
    refuse_table_above(above, names, first_line, declared is not None)
    line = first_line + 1 + sum(name.count("\n") for name in names)
    sample = [cells for _, cells, _ in readings[separator][place + 1 :]]
    if len(names) == 1:
        whole = [
            cells for _, cells, _ in first_records(head, NO_SEPARATOR, position, line, HEAD_RECORDS) if cells
        ]
        # With one column, a comma in a line belongs to the cell, unless this may be a title.
        only_ends_rows = bool(sample) and all(row[1:] == [""] for row in sample)
        if not only_ends_rows and (
            declared is not None
            or all(len(row) == 1 for row in sample)
            or all(is_number(row[0]) for row in whole)
        ):
            separator, sample = NO_SEPARATOR, whole
    return Header(separator, names, position, line, sample, _style(separator, sample, decimal))


def _by_names(readings: dict[str, list[_Record]], declared: Declared) -> tuple[str, int] | None:
    """The first record that holds every declared name."""
    matches = [_by_spelling(readings, declared, spelling) for spelling in (loose, words)]
    return min(filter(None, matches), key=lambda match: match[1], default=None)


def _by_spelling(
    readings: dict[str, list[_Record]], declared: Declared, spelling: Callable[[str], str]
) -> tuple[str, int] | None:
    wanted = {spelling(name) for name, _ in declared}
    for place in range(HEAD_RECORDS):
        matches = [
            separator
            for separator, rows in readings.items()
            if place < len(rows)
            and len(rows[place][1]) >= len(wanted)
            and wanted <= set(map(spelling, rows[place][1]))
        ]
        if matches:
            return matches[0], place
    return None


def _explain_missing(record: _Record, declared: Declared) -> None:
    try:
        places([name for name, _ in declared], record[1])
    except BadInput as error:
        raise BadInput(f"line {record[0]}, the header: {error}") from None


def _is_data(cells: list[str], declared: Declared) -> bool:
    """Whether a first row can only be values: numbers wherever the declared columns may hold numbers."""
    if len(cells) == len(declared) + 1 and not cells[-1]:  # The line ends in a separator.
        cells = cells[:-1]
    if len(cells) != len(declared) or (len(cells) > 1 and _counts_from_zero(cells)):
        return False
    numeric = [
        cell
        for cell, (_, name) in zip(cells, declared, strict=True)
        if name is None or name.lower().startswith(("float", "int", "uint", "decimal"))
    ]
    return any(numeric) and all(is_number(cell) or not cell for cell in numeric)


def _starts_with_values(rows: list[_Record]) -> bool:
    line, cells, _ = rows[0]
    if len(rows) > 1 and _counts_from_zero(cells):
        raise BadInput(
            f"line {line} counts from 0, so it may be a header or a row; "
            "add ;header=present or ;header=absent to the Content-Type"
        )
    if _first_header(rows):
        return False
    return any(map(is_number, cells)) or all(is_missing(cell) or cell.lower() in TRUTHS for cell in cells)


def _numbers_are_names(numbers: list[str]) -> bool:
    """Whether these may head columns, as years and running numbers do."""
    if not all(number.isdecimal() for number in numbers):
        return False
    values = list(map(int, numbers))
    is_run = values == list(range(values[0], values[0] + len(values))) and (len(values) > 1 or values == [0])
    return is_run or all(1800 <= value <= 2200 for value in values)


def _counts_from_zero(cells: list[str]) -> bool:
    """The header that pandas writes for columns with no names."""
    names = cells if cells[0] else cells[1:]
    return names == [str(number) for number in range(len(names))]


def _regularity(rows: list[_Record]) -> tuple[bool, bool, int, bool, int]:
    """Orders separators: best is one that cuts a header and all rows below it into equally many cells."""
    place = _first_header(rows)
    width = len(rows[place][1])
    regular = all(len(cells) >= width and not any(cells[width:]) for _, cells, _ in rows[place:])
    return (
        width > 1,
        regular and len(rows) > place + 1,
        -rows[place][0],
        all(map(is_number, rows[-1][1][:8])),
        width,
    )


def _first_header(rows: list[_Record]) -> int:
    """The place of the header: the first record, unless it is plainly a title or a note."""
    widths = Counter(len(cells) for _, cells, _ in rows)
    width = max(widths, key=lambda width: (widths[width], width))
    for place, (line, cells, _) in enumerate(rows):
        if _is_comment(cells):
            continue
        below = [row for _, row, _ in rows[place + 1 :] if len(row) == width]
        unnamed = (column for column in range(1, width) if column >= len(cells) or not cells[column])
        if any(row[column] for column in unnamed for row in below):
            continue
        if place == 0 or not below or any(is_number(cell) for cell in cells):
            return 0
        after_gap = line > rows[place - 1][0] + 1 or _is_comment(rows[place - 1][1])
        lone_title = place == 1 and width > 2 and sum(map(bool, rows[0][1])) == 1
        return place if after_gap or lone_title or _numbers_below(cells, below) else 0
    return 0


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(cells[1:])


def _numbers_below(cells: list[str], below: list[list[str]]) -> list[int]:
    """The columns in which this row has a word, and the rows below have numbers alone."""
    return [
        column
        for column, cell in enumerate(cells)
        if not is_missing(cell)
        and not is_number(cell)
        and any(column < len(row) and is_number(row[column]) for row in below[:10])
        and all(column >= len(row) or is_missing(row[column]) or is_number(row[column]) for row in below)
    ]


def _check_is_header(rows: list[_Record], place: int) -> None:
    """With no declared names to look for, refuses a file whose header could be another row."""
    line, names, _ = rows[place]
    names = names[:-1] if len(names) > 1 and not names[-1] else names
    numbers = [name for name in names if is_number(name)]
    if (
        numbers
        and not _counts_from_zero(names)
        and (len(numbers) == len(names) or not _numbers_are_names(numbers))
    ):
        raise BadInput(
            f"line {line} holds numbers ({listed(numbers)}) where the column names should be; add a header, "
            "or add ;header=absent or ;header=present to the Content-Type"
        )
    if values := _values_among(names, [cells for _, cells, _ in rows[place + 1 :]]):
        raise BadInput(
            f"line {line} holds values ({listed(values)}) where the column names should be; add a header, "
            "or add ;header=absent or ;header=present to the Content-Type"
        )
    for later in range(place + 1, min(place + 8, len(rows) - 1)):
        line, cells, _ = rows[later]
        after_gap = line > rows[later - 1][0] + 1 or not any(rows[later - 1][1])
        if (later > place + 1 and not after_gap) or any(map(is_number, cells)):
            continue
        below = [row for _, row, _ in rows[later + 1 :]]
        if units := [cells[column] for column in _numbers_below(cells, below)]:
            raise BadInput(
                f"line {line} has {listed(units)} above columns of numbers, like units or a second header; "
                "keep one header row, or add ;header=present to the Content-Type if this line is data"
            )


def _values_among(names: list[str], below: list[list[str]]) -> list[str]:
    """The names that are values like those under them. A date may well head a column of numbers."""
    if all(map(is_missing, names)):
        return names
    values = []
    for column, name in enumerate(names):
        cells = [row[column] for row in below if column < len(row) and not is_missing(row[column])]
        for is_kind in (is_date_or_time, _is_truth, _NO_NAME.fullmatch):
            if is_kind(name) and all(map(is_kind, cells)):
                values.append(name)
        if name.lower() == "nan" and all(map(is_number, cells)):
            values.append(name)
    return values


def _is_truth(cell: str) -> bool:
    return cell.lower() in TRUTHS


def _style(separator: str, sample: list[list[str]], decimal: str) -> NumberStyle:
    if decimal:
        return NumberStyle(_MARKS[decimal], decimal == "comma", _FIX)
    cells = {cell for row in sample for cell in row}
    if separator != ";" and not any("," in cell and is_number(cell) for cell in cells):
        points = any("." in cell and decimal_marks([cell]) for cell in cells)
        return NumberStyle("." if points else None, False, _FIX)
    marks = decimal_marks(cells)
    if marks == {"."} or (separator == "," and "." in marks):
        return NumberStyle(".", False, _FIX)
    if marks == {","} and separator != ",":
        return NumberStyle(",", True, _FIX)
    return NumberStyle(None, separator == ";" or "," in marks, _FIX)
