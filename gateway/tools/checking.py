"""`carpool check`: runs rows alone and in company, and says what that proves."""

from __future__ import annotations

import asyncio
import math
import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from carpool.batching.ticket import Timing
from carpool.handlers.comparison import Difference, Ruler
from carpool.handlers.contract import Decoded
from carpool.handlers.forms import ReplyForm
from carpool.handlers.kept import without_kept

from .chunk_decoding import rows_as_files
from .session import Problem, Session, outcome
from .sources import Source

Verdict = Literal["safe", "unsafe", "not deterministic", "inconclusive"]

_VALUES = ReplyForm("values")
_CONFIRMATIONS = 20  # Runs alone of a row that seems to depend on its company.
_BEYOND_NOISE = 10  # Times a model's own scatter, for its company to be blamed.


class Row(Struct, eq=False):
    name: str
    decoded: Decoded
    alone: Any = None  # Its first result, or a `Problem`.
    own_file: Decoded | Problem | None = None  # As it is read from a file that holds no other row.
    shared: bool = False  # It has been in a call with a row whose result is unlike its own.

    @property
    def fails(self) -> bool:
        return isinstance(self.alone, Problem)


class Finding(Struct):
    difference: Difference = Difference()
    row: Row | None = None
    call_rows: int = 1

    def told(self, first_time: str, second_time: str) -> str:
        steps = "".join(f"[{step!r}]" for step in self.difference.place)
        where = f"the result at {steps}" if steps else "the result"
        first, second = (
            f"an error ({value.message})" if isinstance(value, Problem) else f"{value!r:.100}"
            for value in self.difference.values
        )
        return f"{where} is {first} {first_time}, but {second} {second_time}"

    @property
    def amount(self) -> str:
        relative, (first, second) = self.difference.relative, self.difference.values
        if relative == 0:
            return "0"
        if relative < math.inf:
            return f"{abs(first - second):.3g} ({relative:.3g} of the value's size)"
        is_numeric = type(first) in (int, float) and type(second) in (int, float)
        return f"{abs(first - second)}" if is_numeric else "not a matter of rounding"


class CheckReport(Struct):
    verdict: Verdict
    reason: str
    facts: list[str]
    notes: list[str]


class Check:
    """The session's model must run what is queued together in one call."""

    def __init__(self, session: Session, tolerance: float, max_rows: int) -> None:
        self._session, self._tolerance, self._max_rows = session, tolerance, max_rows
        self._random = random.Random(0)
        self._rows: list[Row] = []
        self._notes: list[str] = []
        self._unread = 0
        self._broken_by = 0  # The size of a call that failed, though none of its rows fails alone.
        self._largest = Timing(0, 0.0, 0.0)  # Of the calls so far.
        self._sizes: list[int] = []  # Of the calls with company.
        self._scatter, self._drift = Finding(), Finding()  # The worst alone, and the worst in company.
        self._misread = Finding()  # The worst in a file of its own.

    async def run(self, sources: Sequence[Source]) -> CheckReport:
        await self._draw_rows(sources)
        for row in self._rows:
            ((row.alone, _),) = await self._call([row])
        self._ruler = Ruler(row.alone for row in self._rows)
        await self._repeat_alone(self._shuffled(self._rows))
        await self._try_own_files()
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in self._rows:
            groups[row.decoded.key].append(row)
        for group in groups.values():
            for company in self._companies(group):
                if not self._broken_by:
                    await self._try_company(company)
        await self._repeat_alone(self._rows)
        if self._drift.row is not None and self._is_over(self._drift.difference):
            await self._repeat_alone([self._drift.row] * _CONFIRMATIONS)
        return CheckReport(*self._verdict(), self._facts(), self._notes + self._caveats())

    async def _draw_rows(self, sources: Sequence[Source]) -> None:
        """Up to `max_rows`, taken from the inputs in turn."""
        cut = self._session.model.plain_decoder.cut
        drawn: list[list[Row]] = []
        for source in self._shuffled(sources) if len(sources) > self._max_rows else sources:
            if len(drawn) == self._max_rows:
                break
            whole = await self._session.decode(source)
            if isinstance(whole, Problem):
                self._unread += 1
                self._notes.append(f"{source.name} was not read: {whole.message}")
                continue
            drawn.append([])
            chosen = self._random.sample(range(whole.rows), min(whole.rows, self._max_rows))
            own_files = await asyncio.to_thread(
                rows_as_files, source, self._session.model, chosen, whole.rows
            )
            for at in chosen:
                piece = Decoded(cut(without_kept(whole.data), at, at + 1), 1, whole.key, length=whole.length)
                name = f"row {at + 1} of {source.name}" if whole.rows > 1 else source.name
                drawn[-1].append(Row(name, piece, own_file=own_files.get(at)))
        in_turn = [rows[turn] for turn in range(self._max_rows) for rows in drawn if turn < len(rows)]
        self._rows = in_turn[: self._max_rows]

    def _companies(self, group: list[Row]) -> Iterator[list[Row]]:
        """Calls of rows that a server could put together."""
        limit = self._session.model.options.max_batch_size
        good = [row for row in group if not row.fails]
        if limit == 1:
            return
        for row in group:
            if row.fails:  # Company should not mend it.
                yield [row, self._random.choice(good or group)]
        for row in good[:4]:
            yield [row, row]
        if not good:
            return
        for size in sorted({min(size, len(good), limit) for size in (2, 3, 7, 16, limit)} - {1}):
            order = self._shuffled(good)
            for start in range(0, len(order), size):
                yield (order + order)[start : start + size]
        whole = good[:limit]
        yield from (whole, whole[::-1]) if len(whole) > 1 else ()
        # With repeats, up to the largest call that a server would make.
        for size in sorted({min(len(good) + 2, limit), min(limit, 4096)}):
            yield self._random.choices(good, k=size)

    async def _try_company(self, company: list[Row]) -> None:
        batcher = self._session.served.batcher
        company = company[: self._affordable_rows]
        before, outcomes, after = batcher.snapshot(), await self._call(company), batcher.snapshot()
        has_failing_row = any(row.fails for row in company)
        if after.cap < before.cap:
            self._notes.append(f"a call of {len(company)} rows was too large; a server would use fewer")
        elif after.retries > before.retries and not has_failing_row:
            self._broken_by = self._broken_by or len(company)
        whole = all(rows == len(company) for _, rows in outcomes)
        self._sizes += [len(company)] if whole else []
        for row, (result, rows) in zip(company, outcomes, strict=True):
            difference = self._compare(row.alone, result)
            if difference.relative > self._drift.difference.relative:
                self._drift = Finding(difference, row, rows or len(company))
            if whole and not row.shared:
                row.shared = any(self._is_over(self._compare(row.alone, mate.alone)) for mate in set(company))

    async def _try_own_files(self) -> None:
        """The other rows of a file can change a cell's type, and so its result, with no batching at all."""
        for row in self._rows:
            result: Any = row.own_file
            if isinstance(result, Decoded):
                ((result, _),) = await self._call([Row(row.name, result)])
            elif result is None:
                continue
            difference = self._compare(row.alone, result)
            if difference.relative > self._misread.difference.relative:
                self._misread = Finding(difference, row)

    async def _repeat_alone(self, rows: Sequence[Row]) -> None:
        for row in rows:
            ((result, _),) = await self._call([row])
            difference = self._compare(row.alone, result)
            if difference.relative > self._scatter.difference.relative:
                self._scatter = Finding(difference, row)

    async def _call(self, rows: Sequence[Row]) -> list[tuple[Any, int]]:
        """Each row's result, with the size of the call that really served it."""
        futures = [self._session.submit(row.decoded, _VALUES) for row in rows]
        answers = [await outcome(future) for future in futures]
        if not isinstance(answers[0], Problem) and answers[0].timing.rows >= self._largest.rows:
            self._largest = answers[0].timing
        return [(one, 0) if isinstance(one, Problem) else (one.result[0], one.timing.rows) for one in answers]

    @property
    def _affordable_rows(self) -> int:
        """A server would not make a call so long that it counts as stuck."""
        seconds = max(self._largest.ended - self._largest.started, 1e-9)
        return max(
            2, int(self._largest.rows * self._session.served.batcher.limits.call_timeout / 4 / seconds)
        )

    def _compare(self, first: Any, second: Any) -> Difference:
        if isinstance(first, Problem) and isinstance(second, Problem):
            return Difference()
        return self._ruler.measure(first, second)

    def _verdict(self) -> tuple[Verdict, str]:
        scatter, drift = self._scatter, self._drift
        is_random = self._is_over(scatter.difference)
        noise = _BEYOND_NOISE * scatter.difference.relative if is_random else 0.0
        if drift.row is not None and self._is_over(drift.difference) and drift.difference.relative > noise:
            change = drift.told("alone", f"in a call of {drift.call_rows} rows")
            return "unsafe", f"a row's result depends on its company. For {drift.row.name}, {change}."
        misread = self._misread
        if misread.row is not None and misread.difference.relative > max(self._tolerance, noise):
            change = misread.told("in that file", "in a file of its own")
            return "unsafe", (
                f"a row's result depends on the other rows of its file. For {misread.row.name}, {change}. "
                "Declare each column's type, with carpool.Columns or a model file's init.columns."
            )
        if scatter.row is not None and is_random:
            change = scatter.told("alone", "alone again")
            return "not deterministic", (
                f"for {scatter.row.name}, {change}. The model is random or keeps state, which would hide "
                "any effect of batching. Switch off sampling and dropout, and check again."
            )
        if self._broken_by:
            return "unsafe", f"a call of {self._broken_by} rows failed, though each of them succeeds alone."
        if lack := self._lack_of_evidence():
            return "inconclusive", lack
        return "safe", "each row's result in company was its result alone, within the tolerance."

    def _lack_of_evidence(self) -> str | None:
        good = [row for row in self._rows if not row.fails]
        if self._unread:
            return f"{self._unread} of the inputs could not be read."
        if len(good) < 2:
            return f"at least two different rows must succeed alone, but {len(good)} did."
        if self._session.model.options.max_batch_size == 1:
            return "max_batch_size is 1, so no rows share a call. Try --batch-size 32."
        if len({row.decoded.key for row in good}) == len(good):
            return "no two rows can share a call, since they differ in shape, type or columns."
        if not any(row.shared for row in good):
            return (
                "all rows that shared a call have the same result, so a mix-up could not have shown. "
                "Give rows with different results."
            )
        return None

    def _facts(self) -> list[str]:
        calls = f"{len(self._sizes)} of {min(self._sizes)} to {max(self._sizes)} rows" if self._sizes else "0"
        return [
            f"rows: {len(self._rows)}, each run alone 3 times",
            f"rows also tried as a file of their own: {sum(row.own_file is not None for row in self._rows)}",
            f"calls with company: {calls}",
            f"largest difference in company: {self._drift.amount}",
            f"largest difference alone: {self._scatter.amount}",
            f"tolerance: {self._tolerance:g} of a float's size; none for other values",
        ]

    def _caveats(self) -> list[str]:
        notes = [f"{row.name} fails alone: {row.alone.message}" for row in self._rows if row.fails]
        untested = sum(not row.shared and not row.fails for row in self._rows)
        if untested and any(row.shared for row in self._rows):
            notes.append(f"{untested} rows prove nothing, since no row with another result could join them")
        return notes

    def _is_over(self, difference: Difference) -> bool:
        return difference.relative > self._tolerance

    def _shuffled(self, items: Sequence[Any]) -> list[Any]:
        return self._random.sample(items, len(items))
