"""No caller gets anything but its lone answer, and graphs that are safe to batch are batched."""

import numpy as np
import onnxruntime
import pytest

from carpool.errors import StartupError
from tests.gateway.pretrained.onnx_graphs import DETECTOR, load

CONSTANTS = """<int64[1] first = {0}, int64[1] second = {1}, int64 zero = {0}, int64[1] flat = {-1},
    int64[2] wide = {4, -1}, int64[1] end = {-999999}, float limit = {%s}>"""
# From `h`, of shape [rows, 4], to `y`. A far `limit` hides the fault from any made-up row.
PER_ROW = [
    "y = Softmax<axis = 1>(h)",
    "y = ReduceSum<keepdims = 0>(h, second)",
    "t = Transpose(h) s = Softmax<axis = 0>(t) y = Transpose(s)",
]
MIXED = [
    "y = Softmax<axis = 0>(h)",
    "y = CumSum(h, zero)",
    "y = Slice(h, flat, end, first, flat)",
    "m = ReduceMean<axes = [0]>(h) y = Sub(h, m)",
    "m = ReduceMax<keepdims = 0>(h) big = Greater(m, limit) n = Neg(h) y = Where(big, n, h)",
    "t = Transpose(h) m = ReduceMax<axes = [-1]>(t) c = Max(m, limit) d = Div(t, c) y = Transpose(d)",
    "t = Transpose(h) p = MatMul(h, t) m = ReduceMax<axes = [1]>(p) y = Max(m, limit)",
    "r = Reshape(h, wide) t = Transpose(r) y = Max(t, limit)",
    "q, s, z = DynamicQuantizeLinear(h) y = DequantizeLinear(q, s, z)",
]
WHOLE = [
    "y = ReduceSum<keepdims = 0>(h, first)",
    "y = ReduceSum<keepdims = 0>(h)",
    "y = Transpose(h)",
    "f = Reshape(h, flat) k = Greater(f, limit) y = Compress(f, k)",
    "m = ReduceMax<axes = [1], keepdims = 0>(h) k = Less(m, limit) y = Compress<axis = 0>(h, k)",
    "k = Greater(h, limit) n = NonZero(k) t = Transpose(n) y = Cast<to = 1>(t)",
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize(("seed", "body"), list(enumerate(PER_ROW + MIXED + WHOLE)))
def test_every_row_gets_its_lone_answer(path, caplog, seed, body):
    random = np.random.default_rng(seed)
    for limit in (0.5, 1e4, 1e9):
        start = random.choice(["Identity", "Abs", "Relu"])
        rank = 0 if body == WHOLE[1] else 1 if body in (PER_ROW[1], WHOLE[0], WHOLE[3]) else 2
        axes = ", ".join([random.choice(["batch", "found", "?"]), "?"][:rank])
        declared = f"float[{axes}]" if rank else "float"
        caplog.clear()
        model = load(
            path, f"(float[batch, 4] x) => ({declared} y) {CONSTANTS % limit} {{ h = {start}(x) {body} }}"
        )
        assert ("one by one" not in caplog.text) == (body in PER_ROW)
        reference = onnxruntime.InferenceSession(path)
        for rows in (1, 2, 4, 7):
            x = (random.normal(size=(rows, 4)) * limit * random.choice([0.1, 3], (rows, 1))).astype("f")
            got = model(x)["y"]
            assert len(got) == rows
            for row in range(rows):
                (alone,) = reference.run(None, {"x": x[row : row + 1]})
                expected = alone if body in WHOLE else alone[0]
                np.testing.assert_allclose(got[row], expected, rtol=1e-5, strict=True)


@pytest.mark.parametrize("label", ["found", "batch"])
def test_detections_that_happen_to_number_the_rows(path, label):
    scores = load(path, DETECTOR % (label, 0.5))(np.array([[1, 2, 0, 0], [0, 0, 0, 0]], "f"))["scores"]
    assert [row.tolist() for row in scores] == [[1, 2], []]


def test_lengths_are_still_checked_at_run_time(path, caplog, monkeypatch):
    from carpool.pretrained import onnx_file, tensor_graph

    monkeypatch.setattr(onnx_file, "read_structure", lambda *_: tensor_graph.Structure())
    model = load(path, f"(float[n, 4] x) => (float[n, 4] y) {CONSTANTS % 1e9} {{ h = Abs(x) {WHOLE[4]} }}")
    assert not caplog.text
    assert [row.size for row in model(np.array([[2e9] * 4, [1] * 4], "f"))["y"]] == [0, 4]
    assert "one by one from now on" in caplog.text


def test_a_fixed_axis_that_is_not_rows(path):
    model = load(path, "(float[2, 3] x) => (float[2, 3] y) { y = Softmax<axis = 0>(x) }")
    np.testing.assert_allclose(model(np.zeros((1, 2, 3), "f"))["y"], np.full((1, 2, 3), 0.5))


def test_batched_overrides_the_verdict(path, caplog):
    text = "(float[n, 1] x) => (float[n, 1] y) { y = Softmax<axis = 0>(x) }"
    x = np.zeros((2, 1), "f")
    assert np.ravel(load(path, text, batched=True)(x)["y"]).tolist() == [0.5, 0.5]
    assert np.ravel(load(path, text, batched=False)(x)["y"]).tolist() == [1, 1]
    assert not caplog.text


def test_a_graph_that_answers_no_row_does_not_start(path):
    text = """(int64[n] x) => (float[n] y) <float[2] table = {5, 6}, int64 base = {1000}> {
        at = Sub(x, base)
        y = Gather(table, at)
    }"""
    with pytest.raises(StartupError, match=r"cannot answer a row made from its own metadata.*out of data"):
        load(path, text)
    assert load(path, text, batched=False)(np.array([1001]))["y"] == [6]


def test_sizes_that_cannot_be_guessed(path, caplog):
    text = "(float[n, width] x) => (float[n, 1] y) <float[3, 1] w = {1, 2, 3}> { y = MatMul(x, w) }"
    assert load(path, text)(np.ones((2, 3), "f"))["y"] == [6, 6]
    assert "give `shapes`" in caplog.text
    caplog.clear()
    load(path, text, shapes={"x": [3]})
    assert not caplog.text
    with pytest.raises(StartupError, match="its inputs are: x"):
        load(path, text, shapes={"y": [3]})


def test_providers_take_options_and_a_fallback_is_logged(path, caplog, monkeypatch):
    text = "(float[n] x) => (float[n] y) { y = Neg(x) }"
    load(path, text, providers=[["CPUExecutionProvider", {"use_arena": 0}]])
    assert not caplog.text
    with pytest.raises(StartupError, match="a name and its options"):
        load(path, text, providers=[{"device_id": 1}])

    # As with a GPU build on a machine that lacks the driver.
    asked, session = [], onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda *args, providers: (
            asked.extend(providers) or session(*args, providers=["CPUExecutionProvider"])
        ),
    )
    load(path, text, providers=[["CUDAExecutionProvider", {"device_id": 1}]])
    assert asked == [("CUDAExecutionProvider", {"device_id": 1})]
    assert "CUDAExecutionProvider did not start, so it runs on CPUExecutionProvider" in caplog.text
