"""A replica whose host is at the other end of a socket."""

from __future__ import annotations

import asyncio
from typing import cast

from ..logs import log
from ..worker import framing
from ..worker.messages import ToWorker
from .replica import Replica


class SocketReplica(Replica, asyncio.Protocol):
    def __init__(self) -> None:
        super().__init__()
        self._unpacker = framing.Unpacker()
        self._transport: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            answers = self._unpacker.feed(data)
        except Exception:
            log.exception("%s: cannot read what its worker sent", self.label)
            self.kill()
            return
        for answer in answers:
            self.received(answer)

    def send(self, message: ToWorker) -> None:
        # On a closing socket, `lost` is about to fail the call.
        if self._transport is not None and not self._transport.is_closing():
            self._transport.writelines(framing.pack(message))

    @property
    def _is_working(self) -> bool:
        """In a call, or loading for someone who has given up: it would not hear a request to stop."""
        return bool(self._calls or self._probes) or (
            self._question is not None and self._question.cancelled()
        )

    def _hang_up(self) -> None:
        if self._transport is not None:
            self._transport.abort()
