import io
import json
import re
import subprocess
import sys
from typing import Annotated

import msgspec
import numpy as np
import pandas as pd
import pytest
from numpy.typing import NDArray

from carpool.handlers.batch import RequestColumns
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput, TooLarge, UnsupportedMedia
from carpool.handlers.forms import ReplyForm
from carpool.handlers.schema import Tensor
from tests.handlers.harness import Served, form_body, npy_bytes


def served(dtype=None, shape=None, **options):
    return Served(x=Annotated[np.ndarray, Tensor(dtype, shape)], **options)


@pytest.mark.parametrize(
    ("shape", "body", "batch_shape", "single"),
    [
        (None, [1, 2, 3], (3,), False),
        (None, [[1, 2, 3]], (1, 3), False),
        (None, 7, (1,), True),
        ((3,), [1, 2, 3], (1, 3), True),
        ((3,), [[1, 2, 3], [4, 5, 6]], (2, 3), False),
        ((3,), {"x": [1, 2, 3]}, (1, 3), True),
        ((-1,), [], (1, 0), True),
        ((2, -1), [[1], [2]], (1, 2, 1), True),
    ],
)
def test_the_declared_rank_tells_one_row_from_many(shape, body, batch_shape, single):
    model = served(shape=shape)
    request = model.read(body)
    assert (model.seen(request).shape, request.single) == (batch_shape, single)


def test_every_way_of_sending_a_row_shares_a_batch():
    model = served("float32", (2,))
    archive = io.BytesIO()
    np.savez_compressed(archive, anything=np.array([[12, 2]]))
    requests = [
        model.read([[12, 2]]),
        model.read(b"[[12.0, 2e0]]", "application/x-www-form-urlencoded"),
        model.read(b"[[12,2]]", "text/plain;charset=UTF-8"),
        model.read(b"[12,2]\n", "application/jsonl"),
        model.read(msgspec.msgpack.encode([[12, 2]]), "application/x-msgpack"),
        model.read(npy_bytes(np.array([[12, 2]], ">i2")), "application/x-npy"),
        model.read(archive.getvalue(), ""),
        model.read(b"12,2", "text/csv"),
        model.read(*form_body(("file", b"a,b\n12,2\n", '; filename="rows.csv"'))),
        model.decoder.from_rows([{"x": [12, 2]}]),
        model.decoder.from_columns({"x": [[12, 2]]}),
        model.decoder.from_tensors({"input-0": np.array([[12.0, 2.0]])}),
    ]
    assert model.run(*requests) == [b"[[12.0,2.0]]"] * len(requests)


def test_rows_of_another_dtype_or_shape_stay_apart():
    bodies = [[[2, 4]], [[2.0, 4]], [[1, 1, 1, 1]], [["a", "b"]], [[True, False]], [[2**63, 1]]]
    assert len({served().read(body).key for body in bodies}) == len(bodies)


@pytest.mark.parametrize(
    ("dtype", "body", "reply"),
    [
        (None, b"[9007199254740993,-9223372036854775808]", None),
        (None, b"[18446744073709551615]", None),
        (None, b"[0.1,1.2e-12,5e-324,1.7976931348623157e308,-0.0]", None),
        (None, b'["007","\\u0000"]', None),
        (None, b"[1,null,NaN,-Infinity]", b"[1.0,null,null,null]"),
        ("int8", b"[3.0,-128]", b"[3,-128]"),
        ("bool", b"[1,false]", b"[true,false]"),
        ("str", b'[{"b64":"aGk="}]', b'["hi"]'),
    ],
)
def test_values_are_exact(dtype, body, reply):
    model = served(dtype)
    assert model.run(model.read(body)) == [reply or body]


def test_float32_results_survive_json():
    values = np.random.default_rng(0).standard_normal(200).astype(np.float32) * np.float32(1e-20)
    model = served("float32")
    (reply,) = model.run(model.decoder.from_tensors({"x": values}))
    assert (np.array(json.loads(reply), np.float32) == values).all()


@pytest.mark.parametrize(
    ("dtype", "shape", "body", "message"),
    [
        (None, None, [[3.0, "web"]], "x[0][1] is 'web'; expected a number"),
        (None, None, [1, True], "x[1] is true"),
        (None, None, ["a", None], "x[1] is null"),
        (None, None, [[1, 2], [3]], "x[1] has 1 values, but x[0] has 2"),
        (None, None, [[1], 2], "x[1] is 2; expected a list"),
        (None, None, [1, [2]], "x[1] is a list"),
        (None, None, [2**53 + 1, 0.5], "x[0] is 9007199254740993"),
        (None, None, [2**63, -1], "x[0] is 9223372036854775808"),
        (None, None, [], "x is empty"),
        (None, None, [[]], "x is empty"),
        (None, None, {"instances": [1]}, ":predict"),
        ("uint8", None, [0, 256], "x[1] is 256; expected an integer from 0 to 255"),
        ("int64", None, [1.5], "x[0] is 1.5"),
        ("int64", None, [None], "x[0] is null"),
        ("float32", None, [1e39], "x[0] is 1e+39"),
        ("float64", None, [10**400], "x[0] is 1000"),
        ("float64", None, ["1.5"], "x[0] is '1.5'"),
        ("float64", (4,), [1, 2, 3], "x has shape [3]; expected rows of shape [4]"),
        ("float64", (2,), [[1, 2, 3]], "expected rows of shape [2]"),
        ("float64", (2,), 5, "expected rows of shape [2]"),
        ("str", None, [{"b64": "/w=="}], "UTF-8"),
    ],
)
def test_a_bad_value_is_named_with_its_place(dtype, shape, body, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        served(dtype, shape).read(body)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("uint8", [1, -1]),
        ("uint64", [1, -1]),
        ("int32", [1, np.nan]),
        ("int64", [1, 2.0**63]),
        ("float16", [1, 1e6]),
    ],
)
def test_a_tensor_is_not_cast_with_loss(dtype, values):
    with pytest.raises(BadInput, match=r"x\[1\]"):
        served(dtype).decoder.from_tensors({"x": np.array(values)})


def test_large_and_small_requests_join_into_an_array_of_the_models_own():
    model = served()
    large = np.asfortranarray(np.arange(20_000.0).reshape(-1, 2))
    requests = [model.decoder.from_tensors({"x": large}), model.read([[0.5, 1]])]
    for batch in (requests, requests[:1]):
        datas, rows = [r.data for r in batch], [r.rows for r in batch]
        columns = RequestColumns(datas, rows, [False] * len(batch), [ReplyForm()] * len(batch))
        (array,) = model.handler.join(columns).args
        assert array.flags.c_contiguous
        assert (array[: len(large)] == large).all()
        array += 1
    assert large[0, 0] == 0
    assert model.seen(requests[1]).flags.writeable


@pytest.mark.parametrize(
    "body",
    [
        b"1.5,2\n3,4\n",
        b"\xef\xbb\xbfa,b\r\n1.5,2\r\n\r\n3,4\r\n",
        b"gr\xf6\xdfe;b\n1,5;2\n3;4\n",
        b"1,5;2\n3;4\n",
        b"1,5;2,0\n3,0;4,0\n",
        b",a,b\n0,1.5,2\n1,3,4\n",
        b"Readings\n\na,b\n1.5,2\n3,4\n",
        b"# a,b\n1.5e+00,2e+00\n3e+00,4e+00\n",
        b"a,b,\n1.5,2,\n3,4,\n",
        "a\tb\r\n1.5\t2\r\n3\t4\r\n".encode("utf-16"),
        b'sep=;\n"1.5"; 2\n3;4',
    ],
)
def test_csv_of_numbers(body):
    assert served().seen(served().read(body, "text/csv")).tolist() == [[1.5, 2], [3, 4]]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"1,2\n3,x\n", r"line 2\), column 2: 'x'"),
        (b"1,x\n3,4\n", r"line 1\), column 2: 'x'"),
        (b"1,2\n3\n", r"line 2\) has 1 cells"),
        (b"0,1\n3.5,4\n", "header or a row"),
        (b"0,1,2\n3,4,5\n", "header or a row"),
        (b",0,1\n0,4,5\n", "header or a row"),
        (b"0\n4\n", "header or a row"),
        (b"1,2,\n3,4,\n", "ends in a separator"),
        (b"1,2\n,\n", "line 2 has only separators"),
        (b"1\n\n2\n", "line 2 is blank"),
        (b"1.234;2\n1;2\n", "is ambiguous"),
    ],
)
def test_doubtful_csv_is_refused(body, message):
    with pytest.raises(BadInput, match=message):
        served().read(body, "text/csv")


@pytest.mark.parametrize(
    ("body", "content_type", "reply"),
    [
        (b"0,1\n3,4\n", "text/csv; header=present", b"[[3,4]]"),
        (b"0,1\n3,4\n", "text/csv; header=absent", b"[[0,1],[3,4]]"),
        (b"0,1\n", "text/csv", b"[[0,1]]"),
        (b"1,5\n2,5\n", "text/csv; decimal=comma", b"[[1.5],[2.5]]"),
        (b"NA,NA\n1,NA\n", "text/csv", b"[[null,null],[1.0,null]]"),
        (b"True,False\n", "application/vnd.ms-excel", b"[[true,false]]"),
    ],
)
def test_csv_whose_first_line_needs_a_decision(body, content_type, reply):
    model = served()
    assert model.run(model.read(body, content_type)) == [reply]


@pytest.mark.parametrize("lines", [b"1,2\n", b"1,2.5\n3,\n", b"9007199254740993,007\n", b"1;2,5\n"])
def test_a_long_csv_gives_the_rows_of_a_short_one(lines):
    model = served()
    short, long = (model.seen(model.read(lines * times, "text/csv")) for times in (2, 70_000))
    np.testing.assert_array_equal(long, np.tile(short, (35_000, 1)), strict=True)


def test_parquet_of_numbers():
    body = pd.DataFrame({"a": [1, 3], "b": [2.5, 4]}).to_parquet()
    assert served().seen(served().read(body, "application/vnd.apache.parquet")).tolist() == [[1, 2.5], [3, 4]]


def test_invalid_unicode_never_reaches_a_batch():
    with pytest.raises(BadInput, match="invalid Unicode"):
        served().read(npy_bytes(np.array([0x1000061], np.uint32).view("U1")), "")


def test_limits_and_unknown_types():
    model = served(limits=InputLimits(max_tensor_elements=5))
    for body in (b"[[1,2,3],[4,5,6]]", npy_bytes(np.zeros(6)), npy_bytes(np.zeros((10**9, 0)))):
        with pytest.raises(TooLarge, match="max_tensor_elements"):
            model.read(body, "")
    with pytest.raises(UnsupportedMedia, match="image/png"):
        model.read(b"", "image/png")


def test_the_dtype_may_come_from_ndarray():
    assert Served(x=NDArray[np.int16]).specs[0].dtype == "int16"
    assert Served(x=NDArray[np.floating]).specs[0].dtype is None
    assert Served(x=Annotated[NDArray[np.int16], Tensor(shape=2)]).decoder.sample() == (
        "application/json",
        [[1, 1]],
    )
    with pytest.raises(TypeError, match="not a tensor dtype"):
        Tensor("FP32")


def test_an_array_model_loads_neither_pandas_nor_pillow():
    script = (
        "import sys, numpy; from tests.handlers.harness import Served\n"
        "model = Served(lambda x: {'y': x.tolist()}, x=numpy.ndarray); model.run(model.read([[1, None]]))\n"
        "assert not {'pandas', 'PIL'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
