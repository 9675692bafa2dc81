"""Which requests a cache may answer, and the keys under which their results are kept.

A key is a digest of all that goes to the worker. It is taken of a pickle, which tells apart whatever a model
can: 1, 1.0 and true, the order of an object's keys, or a date and its text. `fingerprint` is looser.
"""

from __future__ import annotations

import hashlib
import pickle
from types import SimpleNamespace
from typing import Any

from carpool.handlers.replies import names_audio

from .request import CacheKeys, Inference

MOST_ROWS = 65_536  # A larger request is kept whole: looking up its rows would hold up the event loop.

_ITEM_KINDS = ("json", "image", "audio", "bytes")
_PASS_BY = {"no-cache", "no-store"}
_NONE = CacheKeys([], False)


def cache_keys(inference: Inference) -> CacheKeys:
    """There are none for a request that passes the cache by."""
    if _passes_by(inference):
        return _NONE
    decoded, shared = inference.decoded, (inference.parameters, inference.form)
    try:
        if (items := _items(inference)) is None:
            return CacheKeys([_digest(b"whole", (shared, decoded.single, decoded.rows, decoded.data))], False)
        start = _digest(b"rows", shared)
        return CacheKeys([_digest(start, item) for item in items], True)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return _NONE  # A caller in this process sent live objects.


def take_rows(data: Any, rows: list[int]) -> Any:
    """Of a request that has a key for each row."""
    if type(data) is tuple:
        return tuple(take_rows(part, rows) for part in data)
    return [data[row] for row in rows]


def _passes_by(inference: Inference) -> bool:
    signature, options = inference.model.signature, inference.options
    if signature.context or signature.streams or options.sequence or inference.streams:
        return True
    directives = options.headers.get("cache-control") or ""
    return inference.form.tokens or any(word.strip() in _PASS_BY for word in directives.lower().split(","))


def _items(inference: Inference) -> list[Any] | None:
    decoded, inputs = inference.decoded, inference.model.signature.inputs
    parts = decoded.data if type(decoded.data) is tuple else (decoded.data,)
    if decoded.rows > MOST_ROWS or any(spec.kind not in _ITEM_KINDS for spec in inputs):
        return None
    if not all(isinstance(part, list) for part in parts):  # It has kept columns, or has been packed.
        return None
    if type(decoded.key) is frozenset and len(decoded.key) > 1:  # An upstream may cast such rows to match.
        return None
    if names_audio(inference.form.accept):  # Clips take that format only while the whole reply is written.
        return None
    return list(parts[0] if len(parts) == 1 else zip(*parts, strict=True))


def _digest(start: bytes, value: Any) -> bytes:
    digest = hashlib.sha256(start)
    if type(value) is str:
        digest.update(b"s" + value.encode(errors="surrogatepass"))  # No pickle begins so.
    else:
        sink: Any = SimpleNamespace(write=lambda data: digest.update(pickle.PickleBuffer(data).raw()))
        pickler = pickle.Pickler(sink, 5)
        pickler.fast = True  # No memo, or equal values would differ by which of their parts are one object.
        pickler.dump(value)
    return digest.digest()
