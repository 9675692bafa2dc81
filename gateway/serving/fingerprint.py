"""A digest of what a request gives its model, whatever its protocol, id and form of reply."""

from __future__ import annotations

import hashlib
import pickle
from typing import Any

import msgspec
import numpy as np

from ..worker.messages import Payload


def fingerprint(payload: Payload) -> bytes:
    data, options = payload.data, payload.options
    headers = options.context.headers if options and options.context else None
    # The sidecar's data holds the request as it came, beside what goes upstream.
    seen = (getattr(data, "model_input", data), options.parameters if options else "", headers)
    try:
        encoded = msgspec.msgpack.encode(seen, enc_hook=_plain)
    except (OverflowError, UnicodeError):  # An integer of over 64 bits, or half a surrogate pair.
        encoded = pickle.dumps(seen)
    return hashlib.sha256(encoded).digest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):  # In the form that small arrays are decoded to.
        cells = value.tolist() if value.dtype.hasobject else value.tobytes()
        return (value.dtype.name, value.shape[1:]), cells
    return pickle.dumps(value)
