"""Gives each request its share of a JSON reply: its rows, its part of the totals, and all the rest."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from msgspec import Raw, Struct

from ..runners.upstream.upstream_state import remember
from ..wire.rows import Mismatch, Tree, is_list, is_object, open_list, open_object

Place = tuple[str, ...]

TOTALS = "usage"
_MOST_DEPTH = 8


class _Seen(Struct):
    rows: int
    entries: int
    digest: int
    by_row: bool = False  # Its length has followed the number of rows through two different numbers.


class Extras:
    """The lists that one route's replies hold besides their results.

    One may have an entry for each row (scores) or be the same for all (class names), and a single reply
    cannot tell which. Replies to requests that ran alone can.
    """

    def __init__(self) -> None:
        self._seen: dict[Place, _Seen] = {}

    def sort(self, raw: Raw, place: Place, rows: int, alone: bool) -> Tree:
        """The tree for a field that is not known to hold the results."""
        if is_object(raw) and len(place) < _MOST_DEPTH:
            fields = open_object(raw).items()
            return {name: self.sort(field, (*place, name), rows, alone) for name, field in fields}
        if not is_list(raw):
            is_total = place[0] == TOTALS and len(raw) < 19 and bytes(raw).isdigit()
            return int(bytes(raw)) if is_total else raw
        entries, seen, digest = open_list(raw), self._seen.get(place), hash(bytes(raw))
        fits = len(entries) == rows
        by_row = fits and seen is not None and (seen.by_row or rows != seen.rows == seen.entries)
        if alone:
            remember(self._seen, place, _Seen(rows, len(entries), digest, by_row))
            return entries if fits else raw
        if seen is not None and by_row:
            seen.by_row = True
            return entries
        if not entries or (seen is not None and seen.digest == digest and seen.entries != seen.rows):
            return raw
        if seen is not None and seen.digest == digest and not fits:
            return raw
        raise Mismatch(f"the list {'.'.join(place)[:80]!r} in the reply may belong to any of its rows")


def result_rows(raw: Raw, rows: int) -> Tree:
    """The tree for the results: a list with an entry a row, or an object of such lists."""
    if is_object(raw) and (fields := open_object(raw)):
        return {name: result_rows(field, rows) for name, field in fields.items()}
    if not is_list(raw):
        raise Mismatch(f"the reply has no list of results for its {rows} rows")
    entries = open_list(raw)
    if len(entries) != rows:
        raise Mismatch(f"the reply has {len(entries)} results for {rows} rows")
    return entries


def share_out(tree: Tree, counts: Sequence[int], weights: Sequence[int]) -> list[Tree]:
    """One tree for each request, given their numbers of rows."""
    if type(tree) is dict and tree:
        branches = [share_out(branch, counts, weights) for branch in tree.values()]
        return [dict(zip(tree, share, strict=True)) for share in zip(*branches, strict=True)]
    if type(tree) is list:
        return [tree[start:stop] for start, stop in pairwise(accumulate(counts, initial=0))]
    if type(tree) is int:
        # Rounding the running sum, not each share, makes the shares add up to the total.
        whole = sum(weights)
        marks = [(2 * tree * weight + whole) // (2 * whole) for weight in accumulate(weights, initial=0)]
        return [stop - start for start, stop in pairwise(marks)]
    return [tree] * len(counts)
