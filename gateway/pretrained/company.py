"""Finds out whether an estimator answers a row in company as it does alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from carpool.handlers.comparison import same
from carpool.handlers.errors import BadResult

Call = Callable[[Any], dict[str, Any]]
_TOLERANCE = 1e-5


def pick(rows: Any, places: Sequence[int]) -> Any:
    if isinstance(rows, pd.DataFrame):
        return rows.iloc[list(places)].reset_index(drop=True)
    return rows[list(places)] if isinstance(rows, np.ndarray) else [rows[place] for place in places]


def one_by_one(call: Call, rows: Any) -> dict[str, Any]:
    results = [call(pick(rows, [place])) for place in range(len(rows))]
    for result in results:
        for name, column in result.items():
            if len(column) != 1:
                raise BadResult(f"output {name!r} has {len(column)} entries for one row")
    columns = {name: [result[name] for result in results] for name in results[0]}
    return {
        name: np.concatenate(parts)
        if all(isinstance(part, np.ndarray) and part.shape == parts[0].shape for part in parts)
        else [part[0] for part in parts]
        for name, parts in columns.items()
    }


def lone_answers(call: Call, rows: Any) -> dict[int, Any]:
    """By place, for the rows that it answers. If there is none, raises what the first row does."""
    answers = {}
    for place in range(len(rows)):
        with suppress(Exception):
            answers[place] = _by_row(one_by_one(call, pick(rows, [place])))[0]
    return answers or {0: _by_row(one_by_one(call, pick(rows, [0])))[0]}


def same_in_company(call: Call, rows: Any, alone: dict[int, Any]) -> bool:
    places = list(alone)
    for order in (places, [*reversed(places), places[0], places[0]]):
        try:
            together = _by_row(call(pick(rows, order)))
        except Exception:
            return False
        if not same([alone[place] for place in order], together, _TOLERANCE):
            return False
    return True


def _by_row(result: dict[str, Any]) -> list[Any]:
    return [list(map(_plain, row)) for row in zip(*result.values(), strict=True)]


def _plain(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value
