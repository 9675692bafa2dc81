"""Good requests, damaged at random: each is answered or told that it is bad, and none is a fault."""

import copy
import http.client
import json
import os
import random
import struct

import grpc
import pytest
from tritonclient.grpc import service_pb2 as pb

from carpool.wire.grpc.schema import SERVICE
from tests.gateway.protocols.v2.wire import JSON_LENGTH, binary, tensor

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1500"))
MODELS = ["echo", "arithmetic", "shout", "orders", "table", "priced", "size", "backwards", "words", "weekday"]
ODD = [
    *(None, True, 0, 1, -1, -2, 2, 2**31, 2**63, 2**64, 10**400, 1.5, 1e308, float("nan")),
    *(
        "",
        "x",
        "é\0",
        "\ud800",
        "2024-01-31T00:00:00+01:00",
        "0001-01-01",
        "{}",
        "input0",
        "input1",
        "output",
    ),
    *("BYTES", "STRING", "BOOL", "BF16", "FP16", "UINT8", "np", "pd", "str", "base64", "datetime", "pd_json"),
    *([], [[]], [0], [1], [-1], [0, 0], [1, 1], [2, 0], [[1], [1, 2]], ["a", 1], [None], [{}], [1] * 32),
    *({}, {"b64": "/w=="}, {"content_type": "pd"}, {"content_type": "datetime"}, {"binary_data_size": 0}),
    *(
        {"classification": 2**63},
        {"shared_memory_region": "none"},
        {"sequence_id": []},
        {"priority": 2**64 - 1},
    ),
]
OUTPUTS = [
    {"name": "output", "parameters": {"classification": 1, "binary_data": False, "content_type": "np"}}
]
SEEDS = [
    {"inputs": [tensor("x", "FP32", [1, 2], [1, 2])], "id": "a"},
    {"inputs": [tensor("x", "INT8", [[1, 2]])], "outputs": OUTPUTS, "parameters": {"priority": 1}},
    {
        "inputs": [tensor("x", "BYTES", ["a b"], content_type="str")],
        "parameters": {"binary_data_output": True},
    },
    {"inputs": [tensor("x", "BYTES", ["2024-01-31", "2024-02-01"], content_type="datetime")]},
    {"inputs": [tensor("x", "BYTES", ["[1]", "{}"], content_type="pd_json")]},
    {"inputs": [tensor(name, "INT32", [[1, 2]]) for name in "ab"]},
    {"inputs": [tensor(f"input{index}", "STRING", ["abc"], [3]) for index in range(2)]},
    {
        "inputs": [tensor("zip", "BYTES", ["1"]), tensor("amount", "FP64", [1])],
        "parameters": {"content_type": "pd"},
    },
    {"text_input": "a", "id": "a", "parameters": {"stream": True}},
]


def damaged(value, chance):
    value = copy.deepcopy(value)
    for _ in range(chance.randint(0, 3)):
        parent = value
        while parent:
            key = chance.choice(list(parent) if type(parent) is dict else range(len(parent)))
            if type(parent[key]) in (list, dict) and parent[key] and chance.random() < 0.8:
                parent = parent[key]
                continue
            if chance.random() < 0.15:
                del parent[key]
            else:
                parent[key] = copy.deepcopy(chance.choice(ODD))
            break
    return value


def garbled(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        start = chance.randrange(len(data) + 1)
        data[start : start + chance.choice([0, 1, 1, 1, 1, 4])] = chance.randbytes(
            chance.choice([0, 1, 1, 1])
        )
    return bytes(data)


@pytest.fixture
def post(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)

    def send(path, content, headers=None):
        connection.request("POST", path, content, headers or {})
        response = connection.getresponse()
        text = response.read()
        assert response.status in (200, 400, 413, 415), (path, content, text, server.log[-2000:])
        return response.status

    yield send
    connection.close()


def test_json_requests(post):
    chance, statuses = random.Random(1), set()
    for _ in range(ROUNDS):
        verb = chance.choice(["infer", "infer", "infer", "infer_stream", "generate"])
        body = json.dumps(damaged(chance.choice(SEEDS), chance)).encode()
        statuses.add(post(f"/v2/models/{chance.choice(MODELS)}/{verb}", body))
    assert {200, 400} <= statuses


def test_binary_requests(post):
    chance, statuses = random.Random(2), set()
    for _ in range(ROUNDS // 3):
        datatype = chance.choice(["BYTES", "BYTES", "FP16", "BF16", "BOOL", "INT32", "FP64"])
        shape = chance.choice([[], [1], [2], [-1], [-1, 2], [0], [1, 2], [0, -1]])
        request = binary(datatype, shape, garbled(struct.pack("<I4s", 4, b"abcd"), chance))
        if chance.random() < 0.2:
            request["headers"][JSON_LENGTH] = chance.choice(["0", "1", "-1", "x", "9" * 30])
        statuses.add(post(f"/v2/models/{chance.choice(MODELS)}/infer", **request))
    assert {200, 400} <= statuses


def test_settings(post):
    chance = random.Random(3)
    seeds = {
        "models/weekday/trace/setting": {"trace_level": ["OFF"], "trace_rate": "1", "trace_mode": "triton"},
        "logging": {"log_file": "", "log_format": "default"},
        "systemsharedmemory/region/a/register": {"key": "/carpool-test/none", "offset": 0, "byte_size": 0},
        "cudasharedmemory/region/a/register": {"raw_handle": {"b64": "AAAA"}, "device_id": 0, "byte_size": 1},
    }
    for _ in range(ROUNDS // 6):
        path, seed = chance.choice(list(seeds.items()))
        post(f"/v2/{path}", json.dumps(damaged(seed, chance)).encode())


def test_grpc_messages(server):
    chance, codes = random.Random(4), set()
    with grpc.insecure_channel(server.grpc) as channel:
        call = channel.unary_unary(f"/{SERVICE}/ModelInfer")
        for _ in range(ROUNDS // 3):
            described = {"name": "x", "datatype": chance.choice(["BYTES", "INT32"]), "shape": [1, 1]}
            described["parameters"] = {"content_type": {"string_param": "np"}}
            contents = {"contents": {"bytes_contents": [b"a"], "int_contents": [1]}}
            request = chance.choice(
                [
                    pb.ModelInferRequest(inputs=[described | contents], outputs=[{"name": "output"}]),
                    pb.ModelInferRequest(inputs=[described], raw_input_contents=[bytes(4)]),
                ]
            )
            name = pb.ModelInferRequest(model_name=chance.choice(MODELS)).SerializeToString()
            message = name + garbled(request.SerializeToString(), chance)
            try:
                call(message)
                codes.add("OK")
            except grpc.RpcError as error:
                codes.add(error.code().name)
                assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"), message
    assert {"OK", "INVALID_ARGUMENT"} <= codes
