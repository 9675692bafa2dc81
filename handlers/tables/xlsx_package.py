"""An .xlsx file's zip and XML, measured before calamine sees them.

calamine has no limits: it allocates the rectangle around a sheet's cells, and copies a shared text into each
cell that names it. It also reads an error, or a formula with no saved result, as an empty cell. So each part
is scanned here first, and calamine gets a new archive of the scanned parts alone.
"""

from __future__ import annotations

import io
import posixpath
import re
import zipfile
from collections.abc import Callable
from typing import NamedTuple
from xml.parsers import expat

from ..contract import InputLimits
from ..errors import BadInput, TooLarge
from .layout import check_growth, check_size

MAX_PARTS = 10_000
MAX_DEPTH = 64
MAX_INFLATION = 200  # Times the file's size. Sheets of real data inflate 5 to 30 times.
_ALWAYS_INFLATED = 1 << 20
_CELL_BYTES = 64  # A place in calamine's rectangle, and another in Python's lists.

_WORKBOOK, _RELATIONS = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
_STRINGS, _STYLES, _ROOT = "xl/sharedstrings.xml", "xl/styles.xml", "_rels/.rels"
_REFERENCE = re.compile(r"([A-Za-z]{1,3})([0-9]{1,7})")
_PADS_WITH_ZEROS = re.compile(r'[^#.,]*0[\\" -]*0[^#.,]*')  # As 00000 does for a postcode.

_Attributes = dict[str, str]


class Sheet(NamedTuple):
    archive: bytes  # A workbook in which only this sheet can be read.
    errors: dict[tuple[int, int], str]  # Such as #DIV/0!, by row and column, counted from 0.
    padded: dict[tuple[int, int], str]  # The format of each number that may be shown with leading zeros.


def _scan(
    xml: bytes, start: Callable[[str, _Attributes], None], text: Callable[[str, str], None] | None = None
) -> None:
    """Calls `start` with each element's name, and `text` with that name and the text directly in it."""
    parser, path = expat.ParserCreate(), [""]

    def opened(name: str, attributes: _Attributes) -> None:
        path.append(name.rpartition(":")[2])
        if path[-1] in ("si", "row", "c") and path.count(path[-1]) > 1:
            raise ValueError("a text, row or cell lies inside another")
        if len(path) > MAX_DEPTH:
            raise TooLarge(f"the workbook's XML is nested more than {MAX_DEPTH} deep")
        start(path[-1], attributes)

    def refuse_entities(*_: object) -> None:
        raise ValueError("its XML declares a document type")

    parser.buffer_text = True
    parser.StartDoctypeDeclHandler = refuse_entities
    parser.StartElementHandler = opened
    parser.EndElementHandler = lambda _: path.pop()
    if text is not None:
        parser.CharacterDataHandler = lambda data: text(path[-1], data)
    parser.Parse(xml, True)


class Package:
    def __init__(self, body: bytes, limits: InputLimits) -> None:
        self._limits = limits
        self._zip = zipfile.ZipFile(io.BytesIO(body))
        if len(self._zip.infolist()) > MAX_PARTS:
            raise TooLarge(f"a workbook may have at most {MAX_PARTS} parts")
        self._members = {info.filename.replace("\\", "/").lower(): info for info in self._zip.infolist()}
        self._room = max(MAX_INFLATION * len(body), _ALWAYS_INFLATED)
        self._inflated = 0
        names = (_ROOT, _WORKBOOK, _RELATIONS, _STRINGS, _STYLES)
        self._common = {name: self._read(name) for name in names if name in self._members}
        self.sheets: dict[str, str] = {}  # The part of each worksheet, by the sheet's name.
        self.hidden: set[str] = set()
        self._recalculates = False
        self._read_workbook()
        self._text_sizes = self._measure_texts()
        self._padding_styles = self._find_padding_styles()

    def _read(self, name: str) -> bytes:
        member = self._members[name]
        self._inflated += member.file_size
        check_growth(self._inflated, self._limits)
        if self._inflated > self._room:
            raise TooLarge(f"the workbook inflates to more than {MAX_INFLATION} times its size")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError("it is compressed in a way that spreadsheets never use")
        with self._zip.open(member) as stream:
            return stream.read(member.file_size)

    def _read_workbook(self) -> None:
        parts: dict[str, str] = {}

        def relation(name: str, attributes: _Attributes) -> None:
            if name == "Relationship" and attributes["Type"].endswith("/worksheet"):
                parts[attributes["Id"]] = posixpath.join("/xl", attributes["Target"]).lstrip("/").lower()

        def element(name: str, attributes: _Attributes) -> None:
            if name == "calcPr":
                self._recalculates = attributes.get("fullCalcOnLoad") in ("1", "true")
            elif name == "sheet":
                (key,) = (value for key, value in attributes.items() if key.endswith(":id"))
                if key in parts:  # Not a chart.
                    self.sheets[attributes["name"]] = parts[key]
                if attributes.get("state", "visible") != "visible":
                    self.hidden.add(attributes["name"])

        _scan(self._common[_RELATIONS], relation)
        _scan(self._common[_WORKBOOK], element)

    def _measure_texts(self) -> list[int]:
        sizes: list[int] = []

        def element(name: str, attributes: _Attributes) -> None:
            if name == "si":
                sizes.append(0)
            elif name == "sst":  # calamine makes room for this many at once.
                check_growth(_CELL_BYTES * _count(attributes.get("uniqueCount", "0")), self._limits)

        def text(_: str, data: str) -> None:
            if sizes:
                sizes[-1] += len(data.encode())

        _scan(self._common.get(_STRINGS, b"<sst/>"), element, text)
        return sizes

    def _find_padding_styles(self) -> dict[str, str]:
        formats: dict[str, str] = {}
        styles: list[str] | None = None

        def element(name: str, attributes: _Attributes) -> None:
            nonlocal styles
            if name == "numFmt" and _PADS_WITH_ZEROS.fullmatch(attributes.get("formatCode", "")[:64]):
                formats[attributes["numFmtId"]] = attributes["formatCode"][:64]
            elif name == "cellXfs":
                styles = []
            elif name == "xf" and styles is not None:
                styles.append(attributes.get("numFmtId", "0"))

        _scan(self._common.get(_STYLES, b"<styleSheet/>"), element)
        return {str(place): formats[number] for place, number in enumerate(styles or ()) if number in formats}

    def sheet(self, name: str) -> Sheet:
        part = self.sheets[name]
        if not part.startswith("xl/") or part.endswith(".bin"):  # calamine would take it for another format.
            raise ValueError("a sheet is not where sheets are kept")
        xml = self._read(part)
        cells = _Cells(self._text_sizes, self._padding_styles, self._recalculates, self._limits)
        _scan(xml, cells.start, cells.text)
        cells.end_cell()
        archive = io.BytesIO()
        with zipfile.ZipFile(archive, "w") as scanned:
            for path, content in (self._common | {part: xml}).items():
                scanned.writestr(self._members[path].filename, content)
        return Sheet(archive.getvalue(), cells.errors, cells.padded)


class _Cells:
    """Follows a sheet's cells, and refuses it as soon as it is known to be too large."""

    def __init__(
        self, text_sizes: list[int], padding_styles: dict[str, str], recalculates: bool, limits: InputLimits
    ) -> None:
        self._text_sizes, self._padding_styles = text_sizes, padding_styles
        self._recalculates, self._limits = recalculates, limits
        self.errors: dict[tuple[int, int], str] = {}
        self.padded: dict[tuple[int, int], str] = {}
        self._line = self._row = self._column = -1  # `_line` is the <row>'s; a cell may name another.
        self._height = self._width = self._text_bytes = 0
        self._cell: _Attributes = {}
        self._value = ""
        self._is_filled = self._is_formula = False

    def start(self, name: str, attributes: _Attributes) -> None:
        if name == "c":
            self.end_cell()
            self._cell = attributes
            self._row, self._column = self._line, self._column + 1
            if "r" in attributes:
                self._row, self._column = _position(attributes["r"])
        elif name in ("v", "is"):
            self._is_filled, self._value = True, ""
        elif name == "f":
            self._is_formula = True
        elif name == "row":
            self.end_cell()
            self._line, self._column = _count(attributes.get("r", str(self._line + 2))) - 1, -1

    def text(self, name: str, data: str) -> None:
        if name == "v":
            self._value += data

    def end_cell(self) -> None:
        kind, value, place = self._cell.get("t", "n"), self._value, (self._row, self._column)
        # Programs that write formulas without running them save no result, or 0.
        is_unknown = (not value and kind != "str") or (value == "0" and self._recalculates)
        if self._is_formula and is_unknown:
            raise BadInput(
                f"cell {cell_name(*place)} is a formula that has not been calculated; "
                "open the file in a spreadsheet, and save it again"
            )
        if kind == "e" and value:
            self.errors[place] = value
        elif kind == "s" and self._is_filled:
            self._text_bytes += self._text_sizes[_count(value or "0")] if self._text_sizes else 0
        elif kind == "n" and value and (code := self._padding_styles.get(self._cell.get("s", "0"))):
            self.padded[place] = code
        if self._is_filled:
            self._height, self._width = max(self._height, self._row + 1), max(self._width, self._column + 1)
            check_size(self._height, self._width, self._limits)
            check_growth(_CELL_BYTES * self._height * self._width + 2 * self._text_bytes, self._limits)
        self._cell, self._value, self._is_filled, self._is_formula = {}, "", False, False


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise ValueError("a count or an index is damaged")
    return int(text)


def _position(reference: str) -> tuple[int, int]:
    match = _REFERENCE.fullmatch(reference)
    if match is None or not int(match[2]):
        raise ValueError("a cell's address is damaged")
    column = 0
    for letter in match[1].upper():
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(match[2]) - 1, column - 1


def cell_name(row: int, column: int) -> str:
    letters = ""
    column += 1
    while column > 0:
        column, letter = divmod(column - 1, 26)
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{row + 1}"
