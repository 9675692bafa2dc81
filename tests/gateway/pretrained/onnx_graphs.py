"""Small ONNX graphs, written in ONNX's own text syntax."""

import onnx
import onnx.parser

from carpool.pretrained.loading import model_class

_HEADER = '<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]> graph '

DETECTOR = """(float[batch, 4] x) => (float[%s] scores) <float limit = {%s}, int64[1] flat = {-1}> {
    all = Reshape(x, flat)
    kept = Greater(all, limit)
    scores = Compress(all, kept)
}"""


def save(path, text):
    onnx.save(onnx.parser.parse_model(_HEADER + text), path)
    return str(path)


def load(path, text, **init):
    return model_class(save(path, text), init)(**init)
