"""CSV files and workbooks as people save them: the clean file's table, or a refusal that says why."""

import io
import re
import zipfile
from datetime import date, datetime, time, timedelta
from typing import Annotated

import numpy as np
import openpyxl
import pytest

from carpool.handlers.errors import BadInput, TooLarge
from carpool.handlers.media_types import XLSX
from carpool.handlers.schema import Tensor
from carpool.handlers.tables.writing import records
from tests.handlers.harness import Served
from tests.handlers.tables.support import Handler, assert_same, column

PEOPLE = "a,x,,,\nb,y,,,\nc,z,,,\n"


@pytest.mark.parametrize("columns", [None, ["name", "team"]])
@pytest.mark.parametrize(
    ("body", "line"),
    [
        (f"name,team,,,\n{PEOPLE}\nname,team,city,role,desk\nd,w,Oslo,cook,7\n", 6),
        (f"name,team,,,\n{PEOPLE},,,,\ncity,role,desk,,\nOslo,cook,7,,\n", 6),
        ("name,team\na,x\nb,y\n\nName,City\nc,Oslo\n", 5),
        ("name,team\na,1\nb,2\n\nSecond,\ncity,desk\nOslo,7\n", 6),
        ("name,team\na,x\nteam,name\ny,b\n", 3),
        pytest.param("name,team\n" + "abcdefgh,1\n" * 30_000 + "\ncity,desk\nOslo,7\n", 30_003, id="long"),
    ],
)
def test_a_second_table_is_refused_at_its_header(columns, body, line):
    with pytest.raises(BadInput, match=rf"line {line}\b.*one table at a time"):
        Handler(columns).csv(body)


def test_the_first_table_is_not_dropped_when_only_the_second_has_the_declared_columns():
    with pytest.raises(BadInput, match="line 4 looks like the header of a second table"):
        Handler(["name", "city"]).csv("name,team\na,x\n\nname,team,city\nb,y,Oslo\n")


def test_notes_and_blank_lines_make_no_second_table():
    found = Handler().csv("Report,Sales,\nYear,2024,\n\nname,team,n\na,x,1\nb,y,2\n\nc,z,3\nd,w,n/a\n")
    assert column(found, "name") == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    "row",
    ["2/28/2008,1:00:00,NaN", "Ann,2024-01-31", "Ann,9:30 PM", "Ann,true", "Ann,$12", "Ann,a@b.org", "1,2,"],
)
def test_a_first_row_of_values_is_no_header(row):
    with pytest.raises(BadInput, match=r"line 1 holds .* where the column names should be"):
        Handler().csv(f"{row}\n" * 3)


def test_dates_and_regions_may_head_numbers():
    assert list(Handler().csv("shop,2024-01-31,NA\nx,1,2\n")) == ["shop", "2024-01-31", "NA"]


@pytest.mark.parametrize(
    ("columns", "clean", "body"),
    [
        (None, "a,b\n1,x\n", "a,b\n1,x,\n"),
        (None, "a,b\n1,x\n", "a,b,\n1,x,\n"),
        (None, "a;b\n1,5;2,5\n", "a;b\n1,5;2,5;\n"),
        (["a"], "a\nx\ny\n", "a\nx,\ny,\n"),
        (["a"], "a\n1\n2\n", "a\n1,\n2,\n"),
        (["a", "b"], "1,2\n3,4\n", "1,2,\n3,4,\n"),
    ],
)
def test_rows_may_all_end_in_an_empty_cell(columns, clean, body):
    assert_same(Handler(columns).csv(body), Handler(columns).csv(clean))


@pytest.mark.parametrize("name", ["Order Id", "ORDER-ID", "orderId", "OrderID", "order.id"])
def test_a_name_matches_however_its_words_are_joined(name):
    handler = Handler(["order_id", "n"])
    for found in (handler.csv(f"Orders\nn,{name}\n1,2\n"), handler.read({"n": 1, name: 2})):
        assert records(found) == [{"order_id": 2, "n": 1}]


def test_the_closest_spelling_wins_and_other_names_stay_apart():
    assert column(Handler(["a_b"]).csv("a b,A_B\n1,2\n"), "a_b") == [2]
    for declared, header in (
        (["x1_1"], "x11"),
        (["lag_1"], "lag_-1"),
        (["_id"], "id"),
        (["a_b", "a-b"], "a b"),
    ):
        with pytest.raises(BadInput, match="missing"):
            Handler(declared).csv(f"{header},z\n1,2\n")


def workbook(*sheets, change=lambda book: None):
    book = openpyxl.Workbook()
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(f"Sheet{number + 1}") if number else book.active
        for row in rows:
            sheet.append(row)
    change(book)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def edited(body, edits):
    """The workbook with some parts rewritten, or added."""
    saved = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(body)) as old, zipfile.ZipFile(saved, "w", zipfile.ZIP_DEFLATED) as new:
        for name in {*old.namelist(), *edits}:
            text = old.read(name).decode() if name in old.namelist() else ""
            new.writestr(name, edits.get(name, str)(text))
    return saved.getvalue()


SHEET = "xl/worksheets/sheet1.xml"
TYPES = {"zip": str, "n": int, "price": float, "day": date, "vip": bool}
ORDERS = [list(TYPES), ["02134", 3, 1.234, date(2024, 2, 1), True], [94110, 4, None, date(2024, 2, 2), False]]
CLEAN = "zip,n,price,day,vip\n02134,3,1.234,2024-02-01,true\n94110,4,,2024-02-02,false\n"


@pytest.mark.parametrize("columns", [None, TYPES])
@pytest.mark.parametrize("content_type", [XLSX, "", "application/vnd.ms-excel"])
def test_a_sheet_is_its_clean_csv(columns, content_type):
    titled = [["Orders; 2024"], [], *([None, *row] for row in ORDERS)]
    for rows in (ORDERS, [[], *([None, None, *row] for row in ORDERS)], titled):
        assert_same(Handler(columns).read(workbook(rows), content_type), Handler(columns).csv(CLEAN))


def test_text_times_and_merged_cells_are_as_a_person_sees_them():
    rows = [
        ["a", "b"],
        ['say "hi",\nthen; go', datetime(2024, 1, 2, 3, 4)],
        [None, time(9, 30)],
        ["x", timedelta(1.5)],
    ]
    body = workbook(rows, change=lambda book: book.active.merge_cells("A2:A3"))
    found = Handler().read(body, XLSX)
    assert column(found) == ['say "hi",\nthen; go'] * 2 + ["x"]
    assert column(found, "b") == ["2024-01-02T03:04:00", "09:30:00", "36:00:00"]


def test_an_array_model_takes_a_sheet():
    served = Served(x=Annotated[np.ndarray, Tensor("float32", (2,))])
    for content_type in (XLSX, ""):
        assert served.seen(served.read(workbook([[1, 2.5], [3, 4]]), content_type)).tolist() == [
            [1, 2.5],
            [3, 4],
        ]


def test_a_sheet_is_chosen_by_name_or_by_its_columns_and_never_by_its_place():
    body = workbook([["note"], ["read me"]], ORDERS, [])
    assert len(Handler(TYPES).read(body, XLSX)) == len(Handler().read(body, f"{XLSX}; sheet=sheet2")) == 2
    for columns, sent in ((None, body), (TYPES, workbook(ORDERS, ORDERS))):
        with pytest.raises(BadInput, match="sheets 'Sheet', 'Sheet2'; keep one"):
            Handler(columns).read(sent, XLSX)
    hidden = workbook(
        ORDERS, [["a"], [1]], change=lambda book: setattr(book["Sheet2"], "sheet_state", "hidden")
    )
    assert len(Handler().read(hidden, XLSX)) == 2


@pytest.mark.parametrize(
    ("cell", "value", "number_format", "message"),
    [
        ("C3", "#DIV/0!", "General", r"line 3.*'#DIV/0!' is a spreadsheet error"),
        ("C3", "=B3*2", "General", "C3 is a formula that has not been calculated"),
        ("A3", 21341234, "00000-0000", "A3.*leading zeros"),
        ("A3", 12345678901234567, "General", "A3.*last digits"),
        ("D3", 45324, "General", "is a number, which could count days"),
    ],
)
def test_a_cell_whose_value_is_not_known_is_refused(cell, value, number_format, message):
    def change(book):
        book.active[cell] = value
        book.active[cell].number_format = number_format

    with pytest.raises(BadInput, match=message):
        Handler(TYPES).read(workbook(ORDERS, change=change), XLSX)


@pytest.mark.parametrize(
    ("columns", "expected"), [(None, "02134"), ({"a": str}, "02134"), ({"a": int}, 2134)]
)
def test_a_postcode_keeps_the_zeros_that_its_format_shows(columns, expected):
    body = workbook([["a"], [2134]], change=lambda book: setattr(book.active["A2"], "number_format", "00000"))
    assert column(Handler(columns).read(body, XLSX)) == [expected]


def test_a_formula_gives_its_saved_result():
    body = edited(workbook([["a"], ["=1+2"]]), {SHEET: lambda xml: re.sub("<v ?/>|<v></v>", "<v>3</v>", xml)})
    assert column(Handler().read(body, XLSX)) == [3]


def _with_rows(rows):
    return lambda xml: xml.replace("</sheetData>", f"{rows}</sheetData>")


@pytest.mark.parametrize(
    "edits",
    [
        {SHEET: _with_rows('<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>')},
        {SHEET: _with_rows(" " * (4 << 20))},
        {SHEET: _with_rows("<a>" * 100 + "</a>" * 100)},
        {"xl/sharedStrings.xml": lambda _: '<sst uniqueCount="99999999999"/>'},
        {
            "xl/sharedStrings.xml": lambda _: f"<sst><si><t>{'x' * 500_000}</t></si></sst>",
            SHEET: _with_rows('<row><c t="s"><v>0</v></c></row>' * 5000),
        },
    ],
)
def test_a_small_file_cannot_take_much_memory(edits):
    with pytest.raises(TooLarge):
        Handler().read(edited(workbook([[1]]), edits), XLSX)


@pytest.mark.parametrize(
    "edit",
    [lambda xml: xml[:-30], lambda xml: '<!DOCTYPE a [<!ENTITY b "c">]>' + xml, _with_rows('<c r="?"/>')],
)
def test_a_damaged_workbook_is_refused(edit):
    with pytest.raises(BadInput, match=r"not a whole \.xlsx"):
        Handler().read(edited(workbook(ORDERS), {SHEET: edit}), XLSX)
