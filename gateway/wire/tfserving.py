"""TensorFlow Serving's and KServe v1's paths and envelopes."""

from __future__ import annotations

from typing import Any

MODEL_PATHS = (
    "/v1/models/{name}",
    "/v1/models/{name}/versions/{version}",
    "/v1/models/{name}/labels/{label}",
)
PATH = f"{MODEL_PATHS[0]}:predict"

# Where a request keeps its input, by rows or by columns, and where the reply then keeps its results.
RESULT_KEYS = {"instances": "predictions", "inputs": "outputs"}
OPTION_KEYS = ("signature_name", "parameters")


def write_request(rows: list[Any], parameters: dict[str, Any]) -> dict[str, Any]:
    return {"instances": rows} | ({"parameters": parameters} if parameters else {})


def write_reply(results: bytes, by_column: bool) -> bytes:
    return (b'{"outputs":%b}' if by_column else b'{"predictions":%b}') % results
