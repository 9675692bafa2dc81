"""Shows, by running a graph, whether its outputs follow the rows and stay the same in company."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .probe_rows import Answered
from .tensor_graph import Feeds, TensorGraph

# As shares of a result's largest value. Kernels round differently at different batch sizes.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-3, 2e-2
_NOISE = 1e-6


def stack(rows: Sequence[Feeds], at_least: int) -> Feeds:
    """One batch. It is filled with a real row, because zeros may be invalid input."""
    filled = [*rows, *[rows[-1]] * (at_least - len(rows))]
    return {name: np.stack([row[name] for row in filled]) for name in rows[0]}


def length(result: Any) -> int | None:
    is_sized = isinstance(result, list) or (isinstance(result, np.ndarray) and result.ndim > 0)
    return len(result) if is_sized else None


class RowProbe:
    """Compares the rows in `alone` with the same rows in batches of `least` to `most`."""

    def __init__(self, graph: TensorGraph, alone: Sequence[Answered], least: int, most: int | None) -> None:
        self._graph, self._least = graph, least
        self.unaligned: set[str] = set()  # Outputs that do not have one entry a row.
        self.unaligned_alone: set[str] = set()  # Those that do not even for a lone row.
        self.changed: set[str] = set()  # Outputs in which a row's entry depends on its company.
        self.failure: Exception | None = None  # Of a batch whose rows were each answered alone.
        for answered in alone:
            self._check_lengths(answered.results, least)
        self.unaligned_alone |= self.unaligned
        if most == 1 or not alone:
            return
        # Two sizes, so that no fixed length can match both; two orders, so that places change.
        for company in (alone[:2], alone[::-1]):
            self._check_company(company[:most])

    def _check_lengths(self, results: list[Any], rows: int) -> None:
        for port, result in zip(self._graph.outputs, results, strict=True):
            if length(result) != rows:
                self.unaligned.add(port.name)

    def _check_company(self, company: Sequence[Answered]) -> None:
        size = max(self._least, len(company), 2)
        try:
            results = self._graph.run(stack([answered.row for answered in company], size))
        except Exception as error:
            self.failure = error
            return
        self._check_lengths(results, size)
        for index, port in enumerate(self._graph.outputs):
            if port.name in self.unaligned:
                continue
            for place, answered in enumerate(company):
                if not self._same(answered.results[index][0], results[index][place]):
                    self.changed.add(port.name)

    def _same(self, alone: Any, together: Any) -> bool:
        if isinstance(alone, dict):
            return list(alone) == list(together) and self._same([*alone.values()], [*together.values()])
        alone, together = np.asarray(alone), np.asarray(together)
        if alone.shape != together.shape or alone.dtype.kind != "f":
            return bool(np.array_equal(alone, together))
        is_coarse = self._graph.on_gpu or alone.itemsize < 4
        tolerance = _LOW_PRECISION_TOLERANCE if is_coarse else _TOLERANCE
        largest = float(np.abs(alone[np.isfinite(alone)]).max(initial=0))
        return bool(np.allclose(alone, together, rtol=0, atol=tolerance * largest + _NOISE, equal_nan=True))
