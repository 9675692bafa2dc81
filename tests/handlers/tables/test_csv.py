import pandas as pd
import pytest

from carpool.handlers.errors import BadInput, TooLarge, UnsupportedMedia
from tests.handlers.tables.support import Handler, assert_same, column

COLUMNS = {"zip": str, "name": str, "amount": float}
CLEAN = "zip,name,amount\n02134,José Müller,1234.5\n90210,NA,-0.25\n"
EXPECTED = pd.DataFrame({"zip": ["02134", "90210"], "name": ["José Müller", "NA"], "amount": [1234.5, -0.25]})
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no bom": CLEAN.encode("utf-16-be"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": CLEAN.replace("1234.5", '"1234,5"').replace("-0.25", '"-0,25"'),
    "thousands points": SEMICOLONS.replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "padding": CLEAN.replace(",", " , "),
    "all quoted": "".join('"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()),
    "blank rows": "\n" + CLEAN.replace("\n", "\n \n,,\n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "title": "Orders, March\n\n" + CLEAN,
    "padded title": "Orders;;\n;;\n" + SEMICOLONS,
    "notes": "# exported\n# by: Ann\n" + CLEAN,
    "group names": "Who,,What\n" + CLEAN,
    "code fence": f"```csv\n{CLEAN}```\n",
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "accounting": CLEAN.replace("-0.25", "(0.25)"),
    "pandas index": EXPECTED.to_csv(),
}


@pytest.mark.parametrize("columns", [COLUMNS, None])
@pytest.mark.parametrize("saved", SAVED)
def test_the_clean_files_result_however_it_was_saved(saved, columns):
    assert_same(Handler(columns).csv(SAVED[saved]), EXPECTED)


def test_declared_names_are_found_in_any_case_and_order():
    body = "Amount ,other, NAME,Zip\n1234.5,x,José Müller,02134\n-0.25,y,NA,90210"
    assert_same(Handler(COLUMNS).csv(body), EXPECTED)


@pytest.mark.parametrize(
    "content_type",
    ["text/plain", "application/vnd.ms-excel", "application/x-www-form-urlencoded", "text/tsv", ""],
)
def test_other_content_types(content_type):
    assert_same(Handler().read(CLEAN, content_type), EXPECTED)


def test_an_uploaded_file():
    part = f'--x\r\nContent-Disposition: form-data; name="f"; filename="a.CSV"\r\n\r\n{CLEAN}\r\n'
    assert_same(Handler().read(f"{part}--x--\r\n", "multipart/form-data; boundary=x"), EXPECTED)
    with pytest.raises(BadInput, match="one file"):
        Handler().read(f"{part}{part}--x--\r\n", "multipart/form-data; boundary=x")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (['"a, ""b""\r\nc"', '" x "', '5" disk'], ['a, "b"\r\nc', " x ", '5" disk']),
        (["NA", "null", "None", "nan", ""], ["NA", "null", "None", "nan", None]),
        (["1.5", "NA", ""], [1.5, None, None]),
        (["9007199254740993", ""], [2**53 + 1, None]),
        (["0.30000000000000004", "1E3", ".5"], [0.1 + 0.2, 1000.0, 0.5]),
        (["TRUE", "false"], [True, False]),
        (["12", "007"], None),
        (["+4712345678"], None),
        (["2024-01-31", "31.01.2024"], None),
        (["192.168.100.200"], None),
        (["1.2", "1.2.3"], None),
        (["1_000"], None),
        (["113803", "A/5 21171"], None),
    ],
)
def test_undeclared_cells(cells, expected):
    body = "a,b\n" + "".join(f"{cell},1\n" for cell in cells)
    assert repr(column(Handler().csv(body))) == repr(expected or cells)


def test_one_column():
    assert column(Handler({"a": str}).csv('a\nHello, world\n""\n\nx;y')) == ["Hello, world", None, "x;y"]
    assert column(Handler().csv("# by: Ann\n# on: Monday\na\n7")) == [7]
    assert column(Handler().csv("a\n1,5\n2,25")) == [1.5, 2.25]


def test_a_tab_separated_cell_may_start_with_a_quote():
    assert column(Handler().csv('a\tb\n"Hi" she said\t1')) == ['"Hi" she said']


def test_a_file_with_no_header():
    expected = pd.DataFrame({"a": [5.0, 4.0], "b": [3.5, 3.0]})
    assert_same(Handler({"a": float, "b": float}).csv("5,3.5\n4,3"), expected)
    assert Handler().csv("x,1\ny,2", "; header=absent").to_numpy().tolist() == [["x", 1], ["y", 2]]


@pytest.mark.parametrize("word", ["€ x", "°C", "jää", "ÉÉ", "n°1", "it\u2019s"])
def test_a_short_file_in_windows_1252(word):
    assert column(Handler().csv(f"a,b\n{word},1".encode("cp1252"))) == [word]


def test_parameters_settle_what_is_ambiguous():
    assert column(Handler().csv("a;b\n1.234;1", "; decimal=point")) == [1.234]
    assert column(Handler().csv("a;b\n1.234;1", "; decimal=comma")) == [1234]
    assert column(Handler().csv("a;b\n1.234;0,5")) == [1234]
    assert column(Handler().csv("a,b\nЩщдфыж,1".encode("cp1251"), "; charset=windows-1251")) == ["Щщдфыж"]
    assert list(Handler().csv("2023,2024\n1,2", "; header=present")) == ["2023", "2024"]


@pytest.mark.parametrize(
    ("columns", "body", "message"),
    [
        (None, "a;b\n1;1.234", r"row 1 \(line 2\), column 'b': '1.234' is ambiguous.*decimal=point"),
        (None, 'a,b\n1,"1,234"', "ambiguous"),
        (None, "a;b\n1;1.5\n2;2,5", "row 2.*another decimal mark"),
        (None, "a,b\n1,2\n\n3", r"row 2 \(line 4\) has 1 cells.*column 'b' is missing"),
        (None, "a,b\n1,2,5\n3,4,5", "row 1.*has 3 cells"),
        (None, "a,b\nx,y,z\nu,v,w", "row 1.*has 3 cells"),
        (None, 'a,b\n1,"x\n2,y', "line 2, column 2: a quote is never closed"),
        (None, 'a,b\n1,"say \\"hi\\""', "text follows a closing quote"),
        (None, "a,b\n1,2\n3,#DIV/0!", "row 2.*spreadsheet error"),
        (None, "a,b\n1,2\n3,5%", "row 2.*not a plain number"),
        (None, "a,b\nx,2\ny,3\nTotal,5", "row 3.*totals"),
        (None, "a,b\nx,y\na,b\nu,v", "row 2.*repeats the header"),
        (None, "a,b\n,kg\nx,2\ny,3", "line 2.*units"),
        (None, "By,Ann\nFor,Bob\n\na,b\nx,2", "line 4.*second header"),
        (None, "Exported,2024\nRows,1\n\na,b\n3,2", "line 4.*second header"),
        (None, "Who,What\na,b\nx,2", "line 2.*second header"),
        (None, 'Report\n""\na\n1\n2', "line 3.*second header"),
        (None, "5.1,3.5\n4.9,3.0", "header=absent"),
        (None, "a,a\n1,2", "appears twice"),
        (None, "a,b\nЩщдфыж,1".encode("cp1251"), "line 2.*encoding"),
        (None, "a,b\n斥耙泵鄙,1".encode("gbk"), "encoding"),
        (None, "a,b\nMüller,1".encode("mac-roman"), "encoding"),
        (None, "a,b\né,1\n".encode() + "é,2".encode("cp1252"), "encoding"),
        (None, "a,b\n", "no rows"),
        (None, " \n", "empty"),
        (["a", "b"], "a;c\n1;2", "column 'b' is missing; found 'a', 'c'"),
        (["a"], "a,a\n1,2", "appears twice"),
        ({"a": int}, 'a,b\n1,"x\ny"\nabout 2,z', r"row 2 \(line 4\), column 'a': 'about 2' is not a number"),
        ({"a": float}, "a\n1e999", "too large"),
    ],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(columns, body, message):
    with pytest.raises(BadInput, match=message):
        Handler(columns).csv(body)


def test_a_company_called_total_is_data():
    assert column(Handler().csv("a,b\nShell,2\nBP,3\nTotal,4")) == ["Shell", "BP", "Total"]


def test_limits_and_workbooks():
    for rows in (10, 100_000):
        with pytest.raises(TooLarge, match="max_tensor_elements"):
            Handler(max_tensor_elements=10).csv("a,b\n" + "1,2\n" * rows)
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        Handler(["a"], max_inflated_bytes=1 << 16).csv("a" + "," * 1000 + "\n" + "1\n" * 1000)
    with pytest.raises(UnsupportedMedia, match="save the sheet as CSV"):
        Handler().read(b"PK\x03\x04rest", "application/vnd.ms-excel")


def test_a_late_long_text_is_never_cut_short():
    texts = [f"id{number}" for number in range(30_000)] + ["é" * 50]
    assert column(Handler().csv("a,b\n" + "".join(f"{text},1\n" for text in texts))) == texts
