"""A model on another server, whose tensors NumPy or JSON has no type for."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from carpool.handlers.contract import NO_LIMITS
from carpool.runners.upstream.link import UpstreamRequest, UpstreamResponse
from carpool.runners.upstream.translating import ToOpenInference
from carpool.wire.v2.tensors import JSON_LENGTH

SCORES = {"name": "scores", "datatype": "BF16", "shape": [2, 1]}


def translator_for(datatype):
    async def fetch(request, most_bytes):
        inputs = [{"name": "x", "datatype": "FP32", "shape": [-1, 1]}]
        metadata = {"inputs": inputs, "outputs": [SCORES | {"datatype": datatype}]}
        return UpstreamResponse(200, [], json.dumps(metadata).encode())

    translator = ToOpenInference(UpstreamRequest("GET", "/v2/models/m", b""), NO_LIMITS)
    asyncio.run(translator.greet(SimpleNamespace(fetch=fetch)))
    return translator


def results(outputs, binary=b""):
    text, translator = json.dumps({"outputs": outputs}).encode(), translator_for("BF16")
    response = UpstreamResponse(200, [(JSON_LENGTH, str(len(text)))] if binary else [], text + binary)
    arrays = translator.read(translator.load(response, NO_LIMITS))
    return {name: array.tolist() for name, array in arrays.items()}


def test_a_bf16_output_is_read_from_json():
    assert results([SCORES | {"data": [1.5, -2.0]}]) == {"scores": [[1.5], [-2.0]]}


def test_a_bf16_output_is_read_from_bytes_and_text_beside_it_stays_text():
    scores = SCORES | {"parameters": {"binary_data_size": 4}}
    labels = {"name": "labels", "datatype": "BYTES", "shape": [2], "parameters": {"binary_data_size": 10}}
    found = results([scores, labels], b"\xc0\x3f\x00\xc0" + b"\1\0\0\0a\1\0\0\0\xff")
    assert found == {"scores": [[1.5], [-2.0]], "labels": ["a", b"\xff"]}


@pytest.mark.parametrize(("datatype", "parameters"), [("BF16", {"binary_data_output": True}), ("FP32", None)])
def test_binary_outputs_are_asked_for_only_where_json_cannot_hold_them(datatype, parameters):
    body, _ = translator_for(datatype).write([1, 2], {})
    assert json.loads(body).get("parameters") == parameters
