import collections
import dataclasses
import datetime
import decimal
import io
import json
import warnings

import msgspec
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from carpool.handlers.errors import BadInput, BadResult, NotAcceptable
from carpool.handlers.forms import ReplyForm
from tests.handlers.harness import NATIVE, Served


def split(result, sizes=(1, 3, 2), forms=None):
    model = Served(lambda _: result, x=list)
    return model.run(*(model.read([0] * size, many=True) for size in sizes), forms=forms)


def reply(result, form=NATIVE, single=False):
    model = Served(lambda _: result, x=list)
    rows = len(next(iter(result.values())) if isinstance(result, dict) else result)
    return model.run(model.read([0] * rows, many=not single), forms=[form])[0]


@pytest.mark.parametrize(
    ("result", "found"),
    [
        ([0] * 5, "5 entries"),
        (np.zeros((1, 6)), r"1 entries \(shape \[1, 6\]\)"),
        ("sixsix", "a str of length 6"),
        (b"sixsix", "a bytes"),
        (set(range(6)), "a set"),
        (None, "None"),
        (np.float32(1), "1 scalar"),
        (dict.fromkeys(range(6)), "a dict"),
        ({"a": [0] * 6, "b": [0] * 7}, "'b' is 7 entries"),
        (pd.DataFrame({"a": [1]}), "1 entries"),
    ],
)
def test_a_result_that_does_not_match_the_rows_is_never_sliced(result, found):
    with pytest.raises(BadResult, match=f"{found}.* for 6 rows"):
        split(result)


def test_a_tuple_of_outputs_is_not_mistaken_for_two_rows():
    labels, scores = np.array([7, 8]), np.array([0.5, 0.25])
    with pytest.raises(BadResult, match="rows or outputs"):
        split((labels, scores), (1, 1))
    named = collections.namedtuple("Named", "label score")(labels, scores)
    assert split(named, (1, 1)) == [b'[{"label":7,"score":0.5}]', b'[{"label":8,"score":0.25}]']


def test_an_exception_or_an_unencodable_value_fails_only_its_request():
    @dataclasses.dataclass
    class Declined(Exception):
        card: str

    for error in (ValueError("card 4111"), Declined("4111")):
        assert split([1, 2, error, 4, 5, 6]) == [b"[1]", error, b"[5,6]"]
        assert split({"a": [1, error]}, (1, 1)) == [b'[{"a":1}]', error]
        assert split(pd.DataFrame({"a": [1, error]}), (1, 1)) == [b'[{"a":1}]', error]
    loop = []
    loop.append(loop)
    for value in (object(), "\ud800", loop, 1j):
        first, second, third = split([1, 2, value, 4, 5, 6])
        assert (first, type(second), third) == (b"[1]", BadResult, b"[5,6]")


def test_each_request_gets_only_the_outputs_that_it_names():
    forms = [ReplyForm(outputs=("b",)), ReplyForm("tensors", outputs=("a",)), ReplyForm(outputs=("c",))]
    for result in (
        {"a": np.arange(3), "b": list("xyz")},
        pd.DataFrame({"a": np.arange(3), "b": list("xyz")}),
    ):
        first, second, third = split(result, (1, 1, 1), forms)
        assert first == b'[{"b":"x"}]'
        assert {name: array.tolist() for name, array in second.items()} == {"a": [1]}
        assert isinstance(third, BadInput)
        assert "no output 'c'; this model has 'a', 'b'" in str(third)


def test_a_list_becomes_a_tensor_for_each_request():
    answers = split([1, 2.5, "web", {"a": 1}], (1, 1, 1, 1), [ReplyForm("tensors")] * 4)
    assert [(answer["output"].dtype.name, answer["output"].tolist()) for answer in answers] == [
        ("int64", [1]),
        ("float64", [2.5]),
        ("object", ["web"]),
        ("object", ['{"a":1}']),
    ]


def test_answers_outlive_a_reused_buffer():
    buffer = np.ones(2)
    model = Served(x=list)
    joined = model.join(
        model.read(0), model.read(0), forms=[ReplyForm("tensors"), ReplyForm("tensors", part=True)]
    )
    tensors, piece = model.handler.split(joined, buffer)
    buffer[:] = 0
    assert tensors["output"].tolist() == piece.result.tolist() == [1]


def test_tensorflow_layouts():
    rows, columns = ReplyForm("rows", nan_tokens=True), ReplyForm("columns", nan_tokens=True)
    assert reply(np.array([np.nan, 1.2e-12]), rows) == b"[NaN,1.2e-12]"
    assert reply(np.array([np.nan, 1.2e-12])) == b"[null,1.2e-12]"
    assert reply({"only": [None, -np.inf]}, columns) == b"[null,-Infinity]"
    result = {"image_bytes": ["hi"], "raw": [b"hi"]}
    assert reply(result, rows) == b'[{"image_bytes":{"b64":"aGk="},"raw":{"b64":"aGk="}}]'
    assert reply(result, columns) == b'{"image_bytes":[{"b64":"aGk="}],"raw":[{"b64":"aGk="}]}'


def test_values_of_many_types():
    value = {
        np.int64(1): np.array(["2024-01-31", "NaT"], "datetime64[D]"),
        None: (decimal.Decimal("0.10"), datetime.date(2024, 1, 31), pd.NA, np.str_("a"), np.bool_(True)),
    }
    expected = {"1": ["2024-01-31", None], "null": ["0.10", "2024-01-31", None, "a", True]}
    assert json.loads(reply([value])) == reply([value], ReplyForm("values")) == [expected]
    assert reply(np.ma.array([1, 2], mask=[0, 1])) == b"[1,null]"


@pytest.mark.heavy
def test_torch_tensors():
    torch = pytest.importorskip("torch")
    result = torch.tensor([[1.5], [2.0]], requires_grad=True).bfloat16()
    assert reply(result) == reply(list(result)) == b"[[1.5],[2.0]]"
    assert reply(result.max(dim=1)) == b'[{"values":1.5,"indices":0},{"values":2.0,"indices":0}]'


def test_formats_by_accept():
    result = np.array([[1.5, 2], [3, 4]], np.float32)

    def body(accept, result=result):
        answer = reply(result, ReplyForm(accept=accept))
        assert answer.content_type == accept
        return answer.body

    loaded = np.load(io.BytesIO(body("application/x-npy")))
    assert (loaded.dtype, loaded.tolist()) == (np.float32, result.tolist())
    assert np.load(io.BytesIO(body("application/x-npz", {"a": result, "b": ["x", "y"]})))["b"].tolist() == [
        "x",
        "y",
    ]
    assert msgspec.msgpack.decode(body("application/msgpack")) == result.tolist()
    assert body("application/x-ndjson") == b"[1.5,2.0]\n[3.0,4.0]\n"
    assert body("text/csv") == b"output_0,output_1\r\n1.5,2.0\r\n3.0,4.0\r\n"
    assert (
        body("text/csv", [{"a": "=1+1", "n": 2**53 + 1}, {"a": "b"}])
        == b"a,n\r\n'=1+1,9007199254740993\r\nb,\r\n"
    )
    assert (
        pd.read_parquet(io.BytesIO(body("application/vnd.apache.parquet"))).values.tolist() == result.tolist()
    )
    for accept in ("text/html,application/xml;q=0.9,*/*;q=0.8", "x/y", "text/csv;q=0.1, application/json"):
        assert reply(result, ReplyForm(accept=accept)) == b"[[1.5,2.0],[3.0,4.0]]"
    assert isinstance(reply([{"a": 1}], ReplyForm(accept="application/x-npy")), NotAcceptable)


def test_an_image_goes_raw_for_one_item_unless_json_is_asked_for():
    images = [Image.new("RGB", (2, 2))]
    assert reply(images, ReplyForm(accept="*/*"), single=True).content_type.startswith("image/")
    assert (
        reply(images, ReplyForm(accept="image/png, application/json;q=0.5"), single=True).body[1:4] == b"PNG"
    )
    assert reply(images, ReplyForm(accept="application/json"), single=True).startswith(b'"iVBOR')
    assert reply(images).startswith(b'["iVBOR')


def run_table(model, ids=(30, 10, 20)):
    served = Served(model, rows=pd.DataFrame)
    return served.run(*(served.read({"id": id_, "x": x}) for id_, x in zip(ids, (5, 7, 6), strict=True)))


def sorted_in_place(rows):
    with warnings.catch_warnings(action="ignore"):  # Newer pandas deprecates `inplace`.
        rows.sort_values("x", inplace=True)
    return rows["x"]


@pytest.mark.parametrize("ids", [(30, 10, 20), (2, 0, 1)])
@pytest.mark.parametrize(
    "model",
    [
        lambda rows: rows.sort_values("x")["x"],
        sorted_in_place,
        lambda rows: rows.set_index("id")["x"],
        lambda rows: rows.groupby("id")["x"].sum(),
        lambda rows: rows.groupby("id")["x"].apply(lambda group: group),
        lambda rows: pd.Series(rows["x"].to_numpy(), index=rows["id"].to_numpy(), name="x"),
        lambda rows: pd.Series(rows["x"].to_numpy(), index=list("cab")),
        lambda rows: pd.Series(rows["x"].to_numpy()),
    ],
)
def test_rows_are_matched_by_index(model, ids):
    assert run_table(model, ids) == [b"5", b"7", b"6"]


@pytest.mark.parametrize(
    "model",
    [
        lambda rows: rows[rows["x"] > 5],
        lambda rows: rows.iloc[[0, 0, 2]],
        lambda rows: rows.sort_values("x").reset_index(drop=True),
        lambda rows: sorted_in_place(rows).to_numpy(),
        lambda rows: pd.Series(rows["x"].to_numpy(), index=rows["id"].to_numpy()),
    ],
)
def test_rows_that_cannot_be_matched_fail_the_call(model):
    with pytest.raises(BadResult):
        run_table(model, (2, 0, 1))


@pytest.mark.parametrize("orient", ["split", "index", "columns"])
def test_callers_get_their_own_index_whole_or_in_pieces(orient):
    served = Served(lambda rows: rows.sort_values("x") * 2, rows=pd.DataFrame)
    request = served.read({"columns": ["x"], "index": ["c", "a", "b"], "data": [[3], [1], [2]]})
    form = ReplyForm(orient=orient)
    expected = pd.DataFrame({"x": [6, 2, 4]}, index=list("cab")).to_json(orient=orient).encode()
    assert served.run(request, request, forms=[form, form]) == [expected, expected]
    assert served.run_in_pieces(request, 2, form) == expected
