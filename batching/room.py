"""The queue's limits, and who gives way when it is full."""

from __future__ import annotations

from .bulk import Bulk
from .limits import Limits
from .ticket import Cause, Failure, Ticket
from .waiting import Party, Queue, sampled_sum

DISPLACED = Failure(
    Cause.REFUSED,
    "the queue is full, and this request gave way to a higher priority or to a caller with fewer waiting",
    retry_after=1.0,
)


class Room:
    def __init__(self, limits: Limits, queue: Queue, bulk: Bulk) -> None:
        self._limits, self._queue, self._bulk = limits, queue, bulk
        self._full = Failure(
            Cause.REFUSED, f"the queue is full: {limits.max_queue} requests are waiting", retry_after=1.0
        )
        self._heavy = Failure(
            Cause.REFUSED,
            f"the queue is full: it holds at most {limits.max_queue_bytes} bytes of requests",
            retry_after=1.0,
        )

    def lacking(self, nbytes: int) -> Failure | None:
        queue, limits = self._queue, self._limits
        if queue.count >= limits.max_queue:
            return self._full
        if queue.count and queue.nbytes + nbytes > limits.max_queue_bytes:
            return self._heavy
        return None

    def gives_way(self, level: int, caller: int, *, stranger: bool) -> Ticket | None:
        """The newest request of the lowest priority. At one priority, of whoever has the most waiting."""
        own, rivals = 0.0, []
        for line_level, line_caller, count, ticket in self._bulk.newest():
            if (line_level, line_caller) == (level, caller):
                own += count
            else:
                rivals.append((line_level, float(count), ticket))
        if self._queue.parties:
            lowest = max(self._queue.parties)
            for party in self._queue.parties[lowest].values():
                if (lowest, party.caller) != (level, caller) or party.strangers > stranger:
                    rivals.append((lowest, _count(party), party.newest()))
                else:
                    own += _count(party)
        if not rivals:
            return None
        rival_level, waiting, ticket = max(rivals, key=lambda rival: rival[:2])
        return ticket if (rival_level, waiting) > (level, own + 1) else None


def _count(party: Party) -> float:
    return sampled_sum(party.flows.values(), lambda flow: sum(b.count for b in flow.buckets_of(party)))
