"""The REST routes as bytes on the wire, with the ways of MLServer's, KServe's and Proteus's clients."""

import base64
import io
import json
import struct
import uuid
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.gateway.protocols.v2.wire import JSON_LENGTH, binary, data_of, events, infer, tensor

ROW = tensor("x", "FP32", [[1, 2, 3, 4]])
FLAT_ROW = tensor("x", "FP32", [1, 2, 3, 4], [1, 4])


def png(width, height):
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, "PNG")
    return file.getvalue()


def test_health_has_the_keys_that_kserve_reads(server):
    assert server.get("/v2/health/live").json() == {"live": True}
    assert server.get("/v2/health/ready").json() == {"ready": True}
    assert server.get("/v2/models/echo/ready").json() == {"name": "echo", "ready": True}
    assert "echo" in server.get("/v2/models").json()["models"]
    assert server.get("/v2/models/echo/versions/1").status_code == 404


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("priced", [("zip", "BYTES", [-1]), ("amount", "FP64", [-1])]),
        ("orders", [("rows", "BYTES", [-1])]),
        ("size", [("images", "BYTES", [-1])]),
        ("total", [("x", "FP32", [-1, 4])]),
    ],
)
def test_metadata_follows_the_signature(server, model, inputs):
    assert [tuple(one.values()) for one in server.get(f"/v2/models/{model}").json()["inputs"]] == inputs


@pytest.mark.parametrize("row", [ROW, FLAT_ROW, tensor("any", "INT8", [1, 2, 3, 4], [-1, 4])])
def test_a_reply_has_an_id_and_no_parameters(server, row):
    reply = infer(server, "total", row).json()
    uuid.UUID(reply.pop("id"))
    output = {"name": "output", "datatype": "FP32", "shape": [1], "data": [10]}
    assert reply == {"model_name": "total", "model_version": "1", "outputs": [output]}
    assert infer(server, "total", row, id='a"\n').json()["id"] == 'a"\n'


@pytest.mark.parametrize("model", ["echo", "total"])
@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64", "BF16", "INT8", "UINT64", "INT64", "BOOL"])
def test_the_short_cut_agrees_with_the_general_way(server, model, datatype):
    for last in (1, 0, 0.1, 2.0, 300, -2, 1e39, 2**53 + 1, 2**64, True, None):
        row = tensor("x", datatype, [1, 0, 1, last], [1, 4])
        quick, general = (infer(server, model, row, id="a", **more) for more in ({}, {"parameters": {}}))
        assert quick.json() == general.json(), last


@pytest.mark.parametrize("model", ["table", "priced"])
def test_the_short_cut_for_a_row_agrees_too(server, model):
    for datatype in ("FP64", "FP32", "INT64", "BOOL", "BYTES"):
        for value in (1, 0.1, 2**63, True, "1"):
            row = tensor("zip", "BYTES", [["02134"]]), tensor("amount", datatype, [value])
            quick, general = (infer(server, model, *row, id="a", **more) for more in ({}, {"parameters": {}}))
            assert quick.json() == general.json(), (datatype, value)


def test_nan_comes_as_a_token_or_null_and_goes_as_null(server):
    body = json.dumps({"inputs": [tensor("x", "FP64", [float("nan"), None, 1.2e-12])]})
    assert data_of(server.post("/v2/models/echo/infer", content=body)) == [None, None, 1.2e-12]


def test_binary_forms(server):
    def post(model, **request):
        return server.post(f"/v2/models/{model}/infer", **request)

    assert data_of(post("echo", **binary("BF16", [2], bytes([0x80, 0x3F, 0x20, 0xC0])))) == [1, -2.5]
    assert data_of(post("echo", **binary("BOOL", [2], bytes([0, 7])))) == [False, True]
    raw = post("total", content=struct.pack("<8f", *range(8)), headers={JSON_LENGTH: "0"})
    assert struct.unpack("<2f", raw.content[int(raw.headers[JSON_LENGTH]) :]) == (6, 22)
    raw = post("size", content=png(3, 2), headers={JSON_LENGTH: "0"})
    assert struct.unpack("<2q", raw.content[int(raw.headers[JSON_LENGTH]) :]) == (3, 2)


def test_only_a_named_coding_compresses_and_only_answers(server):
    def coding(response):
        return response.headers.get("content-encoding")

    gzip = {"accept-encoding": "gzip"}
    answer = infer(server, "total", FLAT_ROW, headers=gzip)
    assert coding(answer) == "gzip" and data_of(answer) == [10]
    assert coding(infer(server, "total", FLAT_ROW, headers={"accept-encoding": "gzip, deflate, br"})) is None
    assert coding(infer(server, "total", headers=gzip)) is None
    assert coding(server.get("/v2/models/total", headers=gzip)) is None


def test_typed_items_come_as_columns_or_as_json_text(server):
    columns = tensor("count", "INT32", [[2], [3]]), tensor("item", "BYTES", ["figs", "nuts"])
    assert data_of(infer(server, "orders", *columns)) == ["2 figs", "3 nuts"]
    assert data_of(infer(server, "orders", tensor("rows", "BYTES", ['{"item":"a","count":1}']))) == ["1 a"]


def test_bytes_that_are_not_text_go_as_base64(server):
    response = infer(server, "backwards", tensor("x", "BYTES", ["AP8="], content_type="base64"))
    assert data_of(response) == ["/wA="]
    assert response.json()["outputs"][0]["parameters"] == {"content_type": "base64"}


def test_the_model_reads_and_sets_headers(server):
    response = infer(server, "user", tensor("x", "BYTES", ["a"]), id="7", headers={"x-user": "ada"})
    assert data_of(response) == ["ada"] and response.headers["x-seen"] == "7"


def test_mlserver_frames_go_both_ways(server):
    reply = infer(
        server,
        "table",
        tensor("n", "INT32", [1, 2], [2, 1]),
        tensor("name", "BYTES", ["a", "b"], [2, 1], content_type="str"),
        tensor("at", "BYTES", ["2024-01-31T12:00:00", "2024-02-01"], [2, 1], content_type="datetime"),
        parameters={"content_type": "pd"},
    ).json()
    assert reply["parameters"] == {"content_type": "pd"}
    assert reply["outputs"][0] == tensor("n", "INT32", [1, 2], [2, 1], content_type="np")
    assert reply["outputs"][1] == tensor("name", "BYTES", ["a", "b"], [2, 1], content_type="str")
    assert reply["outputs"][3]["data"][0] == "i,O,M"


def test_mlserver_content_types_reach_other_kinds_of_model(server):
    columns = [tensor(name, "FP64", [1, 2], [2, 1]) for name in "abcd"]
    assert data_of(infer(server, "total", *columns, parameters={"content_type": "pd"})) == [4, 8]
    reply = infer(server, "shout", tensor("input-1", "BYTES", [["a"]]), parameters={"content_type": "str"})
    assert reply.json()["parameters"] == {"content_type": "str"} and data_of(reply) == ["A"]
    times = tensor("x", "BYTES", ["2024-01-31"], content_type="datetime")
    assert data_of(infer(server, "weekday", times)) == [2]
    image = tensor("x", "BYTES", [base64.b64encode(png(5, 4)).decode()], content_type="base64")
    assert data_of(infer(server, "size", image)) == [5, 4]
    as_base64 = [{"name": "output", "parameters": {"content_type": "base64"}}]
    assert data_of(infer(server, "shout", tensor("x", "BYTES", ["a"]), outputs=as_base64)) == ["QQ=="]


@pytest.mark.parametrize("pack", [zlib.compress, bytes])
def test_proteus_labels_zlib_and_plain_bodies_as_gzip(server, pack):
    body = pack(json.dumps({"inputs": [tensor("input0", "STRING", ["hello"], [5])]}).encode())
    response = server.post("/v2/models/shout/infer", content=body, headers={"content-encoding": "gzip"})
    assert response.json().keys() == {"model_name", "model_version", "id", "outputs"}
    assert response.json()["outputs"] == [tensor("output", "STRING", ["HELLO"])]


def test_proteus_sends_a_tensor_for_each_sample(server):
    texts = [base64.b64encode(png(width, 2)).decode() for width in (3, 40)]
    images = [tensor(f"input{index}", "STRING", [text], [len(text)]) for index, text in enumerate(texts)]
    sizes = [tensor("input0", "INT64", [3, 2]), tensor("input1", "INT64", [40, 2])]
    assert infer(server, "size", *images).json()["outputs"] == sizes
    rows = [tensor(f"input{index}", "UINT32", [index] * 4) for index in range(2)]
    totals = [tensor("input0", "FP32", [0]), tensor("input1", "FP32", [4])]
    assert infer(server, "total", *rows).json()["outputs"] == totals


def test_generate_takes_flat_json(server):
    def generate(model, **body):
        return server.post(f"/v2/models/{model}/generate", json={"id": "1", **body}).json()

    own = {"id": "1", "model_name": "words", "model_version": "1"}
    gathered = generate("words", text_input="a b", parameters={"suffix": "-", "stream": False})
    assert gathered == {**own, "text_output": "a-b-"}
    assert generate("shout", texts="a", times=2)["text_output"] == "AA"
    assert generate("orders", item="figs", count=2)["text_output"] == "2 figs"
    assert generate("arithmetic", a=[5, 5], b=[1, 2])["difference"] == [4, 3]
    assert generate("total", x=[1, 2, 3, 4])["output"] == 10
    assert generate("total", inputs=[ROW])["outputs"][0]["data"] == [10]
    assert "lacks 'text_input'" in generate("shout", prompt="a")["error"]


def test_streams(server):
    flat = events(server.post("/v2/models/words/generate_stream", json={"text_input": "a b bad c"}))
    assert [event.get("text_output", event) for event in flat] == ["a", "b", {"error": "a bad word"}]
    for verb in ("infer_stream", "generate_stream"):
        request = {"id": "1", "inputs": [tensor("x", "BYTES", ["a b", "c"])]}
        chunks = events(server.post(f"/v2/models/words/versions/1/{verb}", json=request))
        assert [(one["id"], one["outputs"][0]["data"]) for one in chunks] == [
            ("1", ["a", "c"]),
            ("1", ["b", None]),
        ]
    (only,) = events(server.post("/v2/models/total/infer_stream", json={"inputs": [FLAT_ROW]}))
    assert only["outputs"][0]["data"] == [10]


def test_requests_in_one_call_get_their_own_outputs(server):
    classes = [{"name": "output", "parameters": {"classification": 1}}]
    responses = server.together(
        lambda: infer(server, "total", tensor("x", "FP32", [[-1] * 4])),
        [
            lambda: infer(server, "total", FLAT_ROW, id="same"),
            lambda: infer(server, "total", tensor("x", "FP64", np.ones((2, 4)).tolist()), id="same"),
            lambda: infer(server, "total", ROW, outputs=classes),
            lambda: infer(server, "total", ROW, outputs=[{"name": "other"}]),
        ],
    )
    assert [data_of(response) for response in responses[:3]] == [[10], [4, 4], ["10.000000:0"]]
    assert responses[0].headers["x-batch-size"] == "5" and responses[3].status_code == 400


@pytest.mark.parametrize(
    ("request_", "status", "text"),
    [
        ({"content": b"{"}, 400, "invalid JSON"),
        ({"json": {"inputs": []}}, 400, "no inputs"),
        ({"json": {"inputs": [{"name": "x"}]}}, 400, "shape"),
        ({"json": {"inputs": [ROW, ROW]}}, 400, "given twice"),
        ({"json": {"inputs": [tensor("x", "FP8", [1])]}}, 400, "datatype 'FP8'"),
        ({"json": {"inputs": [tensor("x", "FP32", [1, 2, 3], [1, 4])]}}, 400, "3 values"),
        ({"json": {"inputs": [tensor("x", "INT8", [200])]}}, 400, "from -128 to 127"),
        ({"json": {"inputs": [tensor("x", "FP32", [], [2**40, 0])]}}, 413, "max_tensor_elements"),
        ({"json": {"inputs": [tensor("x", "FP32", [1], content_type="str")]}}, 400, "needs datatype BYTES"),
        ({"json": {"inputs": [ROW], "parameters": {"scael": 2}}}, 400, "unknown parameter 'scael'"),
        ({"json": {"inputs": [ROW], "parameters": {"timeout": -1}}}, 400, "'timeout' is -1"),
        ({"json": {"inputs": [ROW], "parameters": {"sequence_end": True}}}, 400, "need a sequence_id"),
        ({"json": {"inputs": [FLAT_ROW], "id": "a" * 257}}, 400, "at most 256"),
        (binary("FP32", [1], b"abc"), 400, "3 bytes"),
        (binary("BYTES", [1], b"\x09\0\0\0a"), 400, "ends inside element 0"),
        (binary("BYTES", [1], bytes(8)), 400, "left over"),
        ({"content": b"{}", "headers": {JSON_LENGTH: "3"}}, 400, "only 2 bytes"),
        ({"content": b"{}", "headers": {JSON_LENGTH: "0"}}, 400, "declared dtype and shape"),
    ],
)
def test_bad_requests_are_told_the_cause(server, request_, status, text):
    response = server.post("/v2/models/echo/infer", **request_)
    assert response.status_code == status and text in response.json()["error"]
