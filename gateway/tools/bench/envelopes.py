"""Puts an input in each protocol's request, and takes the answer out of its reply."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from . import tensors
from .channel import Flight
from .endpoint import Endpoint
from .http import HttpRequest
from .inputs import CSV, JSON, BenchInput
from .results import BenchError

UNFIT = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
# An object with one of these keys is taken to be a whole request already.
_OWN_KEYS = {
    "tfserving": {"instances", "inputs", "examples"},
    "huggingface": {"inputs"},
    "openai": {"input"},
    "mlflow": {"dataframe_split", "dataframe_records", "instances", "inputs", "messages", "prompt", "input"},
}


def wrap(item: BenchInput, endpoint: Endpoint, specs: Sequence[tensors.Spec]) -> HttpRequest:
    try:
        return _wrap(item, endpoint, specs)
    except UNFIT as error:
        raise unfit(item, endpoint.protocol, error) from None


def unfit(item: BenchInput, protocol: str, error: Exception) -> BenchError:
    reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
    return BenchError(f"{item.origin} cannot be made into a {protocol} request: {reason}")


def _wrap(item: BenchInput, endpoint: Endpoint, specs: Sequence[tensors.Spec]) -> HttpRequest:
    protocol, table = endpoint.protocol, item.content_type == CSV
    as_it_is = HttpRequest(item.body, {"content-type": item.content_type})
    if protocol == "native" or (protocol == "mlflow" and table):
        return as_it_is
    if protocol.startswith("v2"):
        return tensors.to_http(tensors.to_request(item, specs), protocol == "v2-binary")
    value = item.value()
    if isinstance(value, bytes):
        if protocol == "huggingface":
            return as_it_is
        value = {"b64": base64.b64encode(value).decode()}
    if isinstance(value, dict) and value.keys() & _OWN_KEYS[protocol]:
        body = value
    elif protocol == "tfserving":
        body = {"instances": value if table else [value]}
    elif protocol == "mlflow":
        body = {"dataframe_records" if isinstance(value, dict) and "b64" not in value else "inputs": [value]}
    else:
        body = {"input" if protocol == "openai" else "inputs": value}
    if protocol == "openai":
        body = {"model": endpoint.model, **body}
    return HttpRequest(json.dumps(body, separators=(",", ":")).encode(), {"content-type": JSON})


def answer_reader(protocol: str) -> Callable[[Flight], Any]:
    """What reads the part of a reply that is the answer. A reply that it cannot read is compared as bytes."""

    def read(reply: Flight) -> Any:
        body = reply.body
        try:
            if protocol.startswith("v2"):
                split = int(reply.json_size or len(body))
                return tensors.outputs(_loads(body[:split]), body[split:])
            if protocol == "openai":
                return [_embedding(entry["embedding"]) for entry in _loads(body)["data"]]
            if body.startswith(b"\x93NUMPY"):
                return np.load(io.BytesIO(body), allow_pickle=False).tolist()
            return _loads(body)
        except (ValueError, TypeError, LookupError, AttributeError, EOFError, RecursionError):
            return body

    return read


def _loads(text: bytes) -> Any:
    try:
        return msgspec.json.decode(text)
    except msgspec.DecodeError:
        return json.loads(text)  # It reads the bare NaN that TensorFlow Serving writes.


def _embedding(sent: Any) -> Any:
    return np.frombuffer(base64.b64decode(sent), "<f4").tolist() if isinstance(sent, str) else sent
