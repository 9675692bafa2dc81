"""Builds requests, by hand and for tritonclient."""

import json

import numpy as np
from tritonclient.utils import np_to_triton_dtype

JSON_LENGTH = "inference-header-content-length"


def with_grpc(server):
    server.grpc = server.wait_logged(r"gRPC: (\S+)")[1]
    return server


def tensor(name, datatype, data, shape=None, **parameters):
    shape = list(np.shape(data)) if shape is None else shape
    described = {"name": name, "datatype": datatype, "shape": shape, "data": data}
    return described | {"parameters": parameters} if parameters else described


def infer(server, model, *inputs, headers=None, **fields):
    return server.post(f"/v2/models/{model}/infer", json={"inputs": inputs, **fields}, headers=headers)


def data_of(response):
    assert response.status_code == 200, response.text
    (output,) = response.json()["outputs"]
    return output["data"]


def binary(datatype, shape, blob, name="x", **fields):
    """The keywords for posting one binary tensor."""
    described = {"name": name, "datatype": datatype, "shape": shape}
    head = json.dumps({"inputs": [described | {"parameters": {"binary_data_size": len(blob)}}], **fields})
    return {"content": head.encode() + blob, "headers": {JSON_LENGTH: str(len(head))}}


def events(response):
    assert response.headers["content-type"] == "text/event-stream", response.text
    return [json.loads(event.removeprefix("data: ")) for event in response.text.split("\n\n") if event]


def triton_input(module, name, values, dtype=None, **options):
    array = np.asarray(values, dtype)
    made = module.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    made.set_data_from_numpy(array, **options)
    return made
