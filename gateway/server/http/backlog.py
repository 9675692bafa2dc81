"""Takes in the connections that wait behind one just accepted.

uvloop accepts one connection in each turn of its loop. A busy server's turns take milliseconds, so a crowd
of new callers, and any health check among them, would wait for seconds.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from ...background import Background

MOST_A_TURN = 256


class Backlog:
    def __init__(
        self, listener: socket.socket, protocol: Callable[[], asyncio.Protocol], tls: ssl.SSLContext | None
    ) -> None:
        self._listener, self._protocol, self._tls = listener, protocol, tls
        self._opening = Background()
        self._closed = False
        listener.setblocking(False)

    def take(self) -> None:
        with suppress(OSError):  # None is left, or there is trouble that the loop's own accept will meet.
            for _ in range(0 if self._closed else MOST_A_TURN):
                self._opening.spawn(self._open(self._listener.accept()[0]))

    def close(self) -> None:
        self._closed = True
        self._opening.cancel()

    async def _open(self, accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(self._protocol, accepted, ssl=self._tls)
        except OSError:  # The caller has left, or failed its TLS handshake.
            accepted.close()
