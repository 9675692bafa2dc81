"""Tables of numbers, for a model that takes an array. Columns count by position, not by name."""

from __future__ import annotations

import csv
import io
import math
import re
from typing import Any

from . import jsonio, media_types
from .contract import BodyHints, InputLimits, InputSpec
from .errors import BadInput, UnsupportedMedia
from .npy import check_size
from .tensors import show

_INTEGER = re.compile(r"[+-]?[0-9]{1,100}")
_FLOAT = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|nan|inf|infinity)", re.IGNORECASE)
_SEPARATOR_LINE = re.compile(r"sep=([,;\t|])\r?\n")
_WORDS = {"true": True, "false": False, "": None}


def read_table(body: bytes, hints: BodyHints, spec: InputSpec, limits: InputLimits) -> Any:
    """An array or nested lists, with a row for each of the table's."""
    media_type, parameters = media_types.parse_content_type(hints.content_type)
    if media_type not in (media_types.CSV, media_types.TSV):
        return _read_columnar(body, hints, limits)
    if spec.dtype in ("str", "bytes"):
        raise UnsupportedMedia("a header cannot be told from a row of text; send this model JSON")
    try:
        text = jsonio.decode_text(body, parameters.get("charset"))
    except BadInput:
        text = body.decode(
            "latin-1"
        )  # Numbers are ASCII, so this can only garble a header, which is dropped.
    return _read_delimited(text, spec, limits)


def _read_columnar(body: bytes, hints: BodyHints, limits: InputLimits) -> Any:
    from .tables import kind
    from .tables.writing import column_values

    spec = InputSpec("table", "frame")
    frame = kind.joiner(spec, None).join([kind.decoder(spec, limits).reader(hints)(body).data])
    if len(set(frame.dtypes.tolist())) == 1 and (array := frame.to_numpy()).dtype.kind in "biuf":
        return array
    columns = [column_values(column) for _, column in frame.items()]
    if len(columns) == 1:  # Such as a column of vectors.
        return columns[0]
    return [list(row) for row in zip(*columns, strict=True)]


def _read_delimited(text: str, spec: InputSpec, limits: InputLimits) -> list[list[Any]]:
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        last_line = text.rstrip("\r\n ").rpartition("\n")[2]
        separator = next((mark for mark in "\t;" if mark in last_line), ",")
    check_size((text.count(separator) + text.count("\n"),), limits)
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        records = [(lines.line_num, [cell.strip() for cell in cells]) for cells in lines]
    except csv.Error as error:
        raise BadInput(f"invalid CSV at line {lines.line_num}: {error}") from None
    if all(len(cells) <= 1 for _, cells in records):
        _refuse_inner_blanks(records)
    records = [(line, cells) for line, cells in records if len(cells) > 1 or any(cells)]
    if not records:
        return []
    has_header = _is_header(records[0][1])
    if not any(cells[-1] for _, cells in records) and spec.shape != (len(records[0][1]),):
        if not has_header and spec.shape != (len(records[0][1]) - 1,):
            raise BadInput("every line ends in a separator; remove it, or write nan for a missing value")
        records = [(line, cells[:-1]) for line, cells in records]
    width = len(records[0][1])
    if has_header and not records.pop(0)[1][0]:
        raise BadInput("the first column has no name, like a saved index; send the table without it")
    decimal_comma = separator == ";" and any("," in cell for _, cells in records for cell in cells)
    rows = [_row(line, cells, width, decimal_comma) for line, cells in records]
    if len(rows) > 1 and width > 1 and records[0][1] == [str(position) for position in range(width)]:
        _refuse_numbered_header(rows)
    return rows


def _refuse_inner_blanks(records: list[tuple[int, list[str]]]) -> None:
    filled = [position for position, (_, cells) in enumerate(records) if any(cells)]
    for line, cells in records[filled[0] : filled[-1]] if filled else ():
        if not any(cells):
            raise BadInput(f"line {line} is blank; remove it, or write nan if it is a missing value")


def _refuse_numbered_header(rows: list[list[Any]]) -> None:
    if any(type(value) is not int for row in rows for value in row):
        raise BadInput(
            "the first line, 0,1,..., may be a header or a row; put a header of words in its place"
        )


def _is_header(cells: list[str]) -> bool:
    names = [cell for cell in cells if cell]
    return bool(names) and all(
        any(map(str.isalpha, name))
        and not _FLOAT.fullmatch(name.replace(",", "."))
        and name.lower() not in _WORDS
        for name in names
    )


def _row(line: int, cells: list[str], width: int, decimal_comma: bool) -> list[Any]:
    if len(cells) != width:
        raise BadInput(f"line {line} has {len(cells)} cells, but the first line has {width}")
    if not any(cells):
        raise BadInput(f"line {line} has only separators; remove it, or write nan for missing values")
    row: list[Any] = []
    for column, cell in enumerate(cells, 1):
        # Beside decimal commas, a point would mark thousands.
        text = cell.replace(".", "?").replace(",", ".") if decimal_comma else cell
        if _INTEGER.fullmatch(text):
            row.append(int(text))
        elif _FLOAT.fullmatch(text) and (not math.isinf(float(text)) or "inf" in text.lower()):
            row.append(float(text))
        elif text.lower() in _WORDS:
            row.append(_WORDS[text.lower()])
        else:
            raise BadInput(f"line {line}, column {column} is {show(cell)}; expected a plain number")
    return row
