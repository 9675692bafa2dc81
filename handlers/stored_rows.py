"""Each row's result by itself, as bytes that can be kept, and a reply made from any choice of such rows."""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import structs

from .errors import BadInput
from .forms import ReplyForm
from .pieces import ResultPiece, make_piece
from .replies import render
from .results import Results
from .to_builtins import is_media

STORED_ROWS = ReplyForm("values")  # They are sent, and rejoined, as a list of values.


def store_rows(results: Results, rows: slice, form: ReplyForm) -> list[bytes] | ResultPiece:
    plain = ReplyForm(form.layout, form.accept, form.orient, form.nan_tokens)
    stored = [_store(results, row, plain) for row in range(rows.start, rows.stop)]
    if not form.part:
        return stored
    return make_piece(Results(stored), slice(0, None), structs.replace(form, layout="values"), None)


def _store(results: Results, row: int, form: ReplyForm) -> bytes:
    own, file = slice(row, row + 1), None
    # Asked for alone, an image or a clip is sent as a file, which no piece of a list can be turned into.
    if form.layout == "native" and _holds_media(results, row):
        try:
            file = render(results, own, True, form, None)
        except BadInput as error:  # It is only for a caller who does ask for this row alone.
            file = error
    return pickle.dumps((make_piece(results, own, form, None), file), pickle.HIGHEST_PROTOCOL)


def _holds_media(results: Results, row: int) -> bool:
    return not (results.is_named or isinstance(results.result, np.ndarray)) and is_media(results.values[row])


def load_rows(stored: Sequence[bytes], single: bool) -> tuple[list[ResultPiece], Any]:
    """The pieces for `rejoin`; and the reply itself, if that is a file."""
    loaded = list(map(pickle.loads, stored))
    file = loaded[0][1] if single else None
    if isinstance(file, BadInput):
        raise file
    return [piece for piece, _ in loaded], file
