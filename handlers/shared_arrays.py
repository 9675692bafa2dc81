"""Arrays that have one value for all of a request's rows, such as a threshold."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import ArrayJoiner
from .contract import Decoded, Joiner
from .errors import BadInput


def shared_value(name: str, decoded: Decoded) -> Decoded:
    """One tensor for all rows. Its values are its key, so a batch has only one such tensor."""
    rows: Any = ArrayJoiner().join([decoded.data])
    if not np.array_equal(rows[1:], rows[:-1], equal_nan=rows.dtype.kind == "f"):
        raise BadInput(f"{name} differs between rows, but it takes one value for the whole request")
    value = rows[0, ...]
    contents = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
    return Decoded(value, 1, (decoded.key, contents), single=True, nbytes=rows.nbytes)


class SharedArrayJoiner(Joiner):
    def join(self, datas: Sequence[Any]) -> Any:
        return datas[0]
