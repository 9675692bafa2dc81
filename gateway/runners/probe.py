"""A call that belongs to no caller: it only shows whether a worker still works. See `health.py`."""

from __future__ import annotations

import asyncio

from carpool.batching.ticket import Failure
from carpool.batching.worker import Fault

from ..logs import Quoted
from ..worker.messages import Answers, StreamUpdate


class Probe:
    def __init__(self) -> None:
        self.outcome: asyncio.Future[Failure | None] = asyncio.get_running_loop().create_future()
        self._failure: Failure | None = None

    def has_heard_enough(self, update: StreamUpdate) -> bool:
        """A stream's first chunk shows as much as its last."""
        for _, result in update.ended:
            if isinstance(result, Failure):
                self._failure = result
        return bool(update.chunks)

    def finish(self, answers: Answers) -> None:
        result = answers.results.failure if isinstance(answers.results, Fault) else answers.results[0]
        self.end(result if isinstance(result, Failure) else self._failure)

    def end(self, failure: Failure | None) -> None:
        if not self.outcome.done():
            self.outcome.set_result(failure)


def cause_of(failure: Failure) -> str:
    """For the last argument of a log entry."""
    return failure.detail if isinstance(failure.detail, str) else Quoted(failure.message)
