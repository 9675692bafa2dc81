"""Reads a sheet of an .xlsx workbook by the rules for CSV, through the optional python-calamine."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Mapping
from datetime import date, time, timedelta
from typing import Any
from xml.parsers.expat import ExpatError

from ..contract import InputLimits
from ..errors import BadInput, MissingExtra
from .csv_header import find_header
from .csv_text import PADDING
from .layout import Declared, check_growth, listed, shown
from .names import loose, places, words
from .xlsx_package import Package, Sheet, cell_name

_DIGITS_KEPT = 1e15  # A spreadsheet turns a longer number's last digits into zeros.
_HEAD_LINES = 200
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    ExpatError,
    EOFError,
    RuntimeError,
    OSError,
    ValueError,
    LookupError,
)


def sheet_as_csv(
    body: bytes, parameters: Mapping[str, str], declared: Declared | None, limits: InputLimits
) -> bytes:
    """The sheet that `parameters` name, or else the only one that can be meant. Line 1 is its row 1."""
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise MissingExtra("An .xlsx workbook", "xlsx") from error
    try:
        package = Package(body, limits)
        found: dict[str, str] = {}
        for name in _candidates(package, parameters.get("sheet")):
            sheet = package.sheet(name)
            workbook = calamine.CalamineWorkbook.from_filelike(io.BytesIO(sheet.archive))
            if text := _as_csv(_rows(workbook.get_sheet_by_name(name), sheet), sheet, declared):
                found[name] = text
                check_growth(sum(map(len, found.values())), limits)
    except BadInput:
        raise
    except (*_DAMAGE, OverflowError, calamine.CalamineError) as error:
        raise BadInput(f"the body is not a whole .xlsx workbook: {str(error)[:200]}") from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # How Rust fails. The class cannot be imported.
            raise
        raise BadInput("the body is not a whole .xlsx workbook: a cell's value is damaged") from None
    return _only_table(found, declared).encode()


def _candidates(package: Package, wanted: str | None) -> list[str]:
    if wanted is None:
        return [name for name in package.sheets if name not in package.hidden]
    if named := [name for name in package.sheets if loose(name) == loose(wanted)]:
        return named
    raise BadInput(f"the workbook has no sheet {shown(wanted)}; it has {listed(list(package.sheets))}")


def _only_table(sheets: dict[str, str], declared: Declared | None) -> str:
    if not sheets:
        raise BadInput("the workbook is empty; expected a header and at least one row")
    names = list(sheets)
    if len(names) > 1 and declared is not None:
        names = [name for name in names if _has_columns(sheets[name], declared)] or names
    if len(names) > 1:
        raise BadInput(
            f"the workbook has the sheets {listed(names)}; keep one, or add ;sheet=NAME to the Content-Type"
        )
    return sheets[names[0]]


def _has_columns(text: str, declared: Declared) -> bool:
    head = "\n".join(text.split("\n", _HEAD_LINES)[:_HEAD_LINES])
    try:
        places([name for name, _ in declared], find_header(head, {}, declared).names or ())
    except BadInput:
        return False
    return True


def _rows(cells: Any, sheet: Sheet) -> list[list[Any]]:
    """The values from cell A1 on, as a person sees them."""
    rows: list[list[Any]] = cells.to_python(skip_empty_area=False)
    for (row, column), error in sheet.errors.items():
        rows[row][column] = error
    for (row, column), code in sheet.padded.items():
        number = rows[row][column]
        if not code.strip("0") and type(number) in (int, float) and (digits := _spell(number)).isdigit():
            rows[row][column] = digits.zfill(len(code))
    room = sum(map(len, rows))
    for (top, column), (bottom, _) in cells.merged_cell_ranges or ():
        covered = rows[top : bottom + 1]
        room -= len(covered)
        if room < 0:
            raise ValueError("its merged cells overlap")
        # A title has a row to itself. Any other merged value belongs to each row that it spans.
        if covered and column < len(covered[0]) and sum(cell != "" for cell in covered[0]) > 1:
            for below in covered[1:]:
                below[column] = covered[0][column]
    return rows


def _as_csv(rows: list[list[Any]], sheet: Sheet, declared: Declared | None) -> str:
    used = [
        place for place, column in enumerate(zip(*rows, strict=True)) if any(cell != "" for cell in column)
    ]
    if not used:
        return ""
    texts = {words(name) for name, type_name in declared or () if type_name in ("str", "category")}
    for place in used if texts else ():
        _refuse_changed_codes([row[place] for row in rows], place, texts, sheet)
    return "".join(",".join([_spell(row[place]) for place in used]) + "\n" for row in rows)


def _refuse_changed_codes(column: list[Any], place: int, texts: set[str], sheet: Sheet) -> None:
    """In a column declared as text, a number must be stored as it is shown."""
    name = None
    for row, cell in enumerate(column):
        if name is None:
            name = cell if type(cell) is str and words(cell) in texts else None
        elif type(cell) in (int, float) and (abs(cell) >= _DIGITS_KEPT or (row, place) in sheet.padded):
            raise BadInput(
                f"cell {cell_name(row, place)}, column {shown(name)}: it is stored as the number "
                f"{_spell(cell)}, which may have lost leading zeros or last digits; store the column as text"
            )


def _spell(cell: Any) -> str:
    if isinstance(cell, str):
        text = cell.strip(PADDING).replace('"', '""')
        return f'"{text}"' if text else ""
    if isinstance(cell, bool):
        return "true" if cell else "false"
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(abs(cell).total_seconds(), 60)
        clock = f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
        return f"-{clock}" if cell < timedelta() else clock
    # A sheet has one type of number, and shows a whole one with no point.
    return str(int(cell)) if abs(cell) < _DIGITS_KEPT and cell == int(cell) else repr(cell)
