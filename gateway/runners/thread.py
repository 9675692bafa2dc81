"""A model on a thread of the front process, for where no worker process can be had."""

from __future__ import annotations

import asyncio
import pickle
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from ..worker.host import Abandon, Host
from .replica import Replica


class ThreadReplica(Replica):
    def __init__(self) -> None:
        super().__init__()
        self._loop = asyncio.get_running_loop()
        self._inbox: SimpleQueue[Any] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def send(self, message: Any) -> None:
        self._inbox.put(message)

    def kill(self) -> None:
        # A thread cannot be ended from outside: a stuck one is left behind, and its answer ignored.
        self._inbox.put(None)

    def report(self, progress: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.received, progress)

    def abandoned(self) -> bool:
        return not self._inbox.empty()

    def _work(self) -> None:
        host = Host(self)
        while (message := self._inbox.get()) is not None:
            if type(message) is list:  # A model may change its rows, and they may have to run again.
                message = pickle.loads(pickle.dumps(message, protocol=5))
            if type(message) is not Abandon:
                self.report(host.handle(message))
