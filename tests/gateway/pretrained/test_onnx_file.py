import numpy as np
import pytest

from carpool import BadInput
from carpool.errors import StartupError
from carpool.model.signature import read_signature
from carpool.pretrained.loading import model_class

onnx = pytest.importorskip("onnx", reason="builds its graphs with onnx")
pytest.importorskip("onnxruntime", reason="needs the onnx extra")
FLOAT, INT64, STRING = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.STRING
node = onnx.helper.make_node


@pytest.fixture
def build(tmp_path):
    def build(nodes, inputs, outputs, /, **init):
        def described(tensors):
            return [
                one if isinstance(one, onnx.ValueInfoProto) else onnx.helper.make_tensor_value_info(*one)
                for one in tensors
            ]

        graph = onnx.helper.make_graph(nodes, "test", described(inputs), described(outputs))
        opsets = [onnx.helper.make_opsetid("", 13), onnx.helper.make_opsetid("ai.onnx.ml", 1)]
        onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), tmp_path / "m.onnx")
        return model_class(str(tmp_path / "m.onnx"), init)(**init)

    return build


def interface(model):
    signature, _ = read_signature(model)
    return [
        [(one.name, one.dtype, one.shape) for one in side] for side in (signature.inputs, signature.outputs)
    ]


def test_the_signature_comes_from_the_graph(build, caplog):
    model = build(
        [node("Neg", ["x:0"], ["dense/y"]), node("Identity", ["class"], ["same"])],
        [("x:0", FLOAT, ["n", 2, "length"]), ("class", STRING, ["n"])],
        [("dense/y", FLOAT, ["n", 2, "length"]), ("same", STRING, ["n"])],
    )
    assert interface(model) == [
        [("x:0", "float32", (2, -1)), ("class", "str", ())],
        [("dense/y", "float32", (2, -1)), ("same", "str", ())],
    ]
    result = model(np.ones((2, 2, 1), np.float32), np.array(["a", "é"], object))
    assert result["dense/y"].sum() == -4 and result["same"].tolist() == ["a", "é"]
    assert not caplog.records


@pytest.mark.parametrize("fixed", [1, 4])
def test_a_fixed_batch_axis_takes_any_number_of_rows(build, caplog, fixed):
    model = build([node("Neg", ["x"], ["y"])], [("x", FLOAT, [fixed, 2])], [("y", FLOAT, [fixed, 2])])
    assert f"rows run {fixed} at a time" in caplog.text
    for rows in (1, 4, 9):
        x = np.arange(rows * 2, dtype=np.float32).reshape(rows, 2)
        np.testing.assert_array_equal(model(x)["y"], -x)


def test_a_graph_without_a_batch_axis_never_mixes_rows(build):
    model = build([node("Softmax", ["x"], ["y"])], [("x", FLOAT, [2])], [("y", FLOAT, [2])])
    assert interface(model) == [[("x", "float32", (2,))], [("y", "float32", (2,))]]
    np.testing.assert_allclose(
        model(np.array([[0, 0], [0, 99]], np.float32))["y"], [[0.5, 0.5], [0, 1]], atol=1e-6
    )


def test_an_output_over_the_whole_batch_is_computed_for_each_row(build, caplog):
    graph = (
        [node("ReduceSum", ["x"], ["total"], keepdims=0), node("Neg", ["x"], ["y"])],
        [("x", FLOAT, ["n", 2])],
        [("total", FLOAT, []), ("y", FLOAT, ["n", 2])],
    )
    x = np.array([[1, 2], [10, 20]], np.float32)
    result = build(*graph)(x)
    assert np.array(result["total"]).tolist() == [3, 30] and np.array_equal(result["y"], -x)
    assert "no batch axis: total" in caplog.text
    assert list(build(*graph, outputs=["y"])(x)) == ["y"]
    with pytest.raises(StartupError, match="total, y"):
        build(*graph, outputs=["z"])


def test_scores_by_label(build):
    helper = onnx.helper
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(STRING, helper.make_tensor_type_proto(FLOAT, []))
    )
    model = build(
        [node("ZipMap", ["x"], ["scores"], domain="ai.onnx.ml", classlabels_strings=["a", "b"])],
        [("x", FLOAT, [None, 2])],
        [helper.make_value_info("scores", maps)],
    )
    assert model(np.eye(2, dtype=np.float32))["scores"] == [{"a": 1, "b": 0}, {"a": 0, "b": 1}]


def test_an_index_out_of_range_is_bad_input(build):
    table = node("Constant", [], ["table"], value_floats=[5.0, 6.0])
    model = build(
        [table, node("Gather", ["table", "i"], ["y"])], [("i", INT64, ["n"])], [("y", FLOAT, ["n"])]
    )
    assert model(np.array([1]))["y"].tolist() == [6]
    with pytest.raises(BadInput, match="out of data bounds"):
        model(np.array([7]))


def test_start_up_errors(tmp_path):
    path = tmp_path / "m.onnx"
    with pytest.raises(StartupError, match="no file"):
        model_class(str(path), {})
    path.write_bytes(b"not a graph")
    with pytest.raises(StartupError, match="cannot load"):
        model_class(str(path), {})()
    with pytest.raises(StartupError, match="nearest known one is 'outputs'"):
        model_class(str(path), {"output": ["y"]})
