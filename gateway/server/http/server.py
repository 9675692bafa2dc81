"""The HTTP port, from its first connection to its last. uvicorn supplies the TLS settings."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from ...errors import HttpError, StartupError
from ...logs import log
from ..service import Service
from .backlog import Backlog
from .connection import Connection
from .incoming import Incoming
from .lane import Lane

_FLUSH_SECONDS = 5.0
_POLL_SECONDS = 0.01


class HttpServer:
    def __init__(self, service: Service, app: ASGIApp, listener: socket.socket) -> None:
        self._service = service
        options = service.options
        if options.tls_key and not options.tls_cert:
            raise StartupError("tls_key needs tls_cert")
        self._lane = lane = Lane(service, app)
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            log_config=None,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(f"cannot use tls_cert and tls_key: {error}") from None
        self._backlog = Backlog(listener, partial(Connection, lane), config.ssl)
        self.scheme = "https" if config.ssl else "http"

    async def start(self) -> None:
        await self._backlog.open()
        self._service.chores.spawn(self._lane.keep_time())

    async def drain(self) -> None:
        """Drop readiness, serve on while load balancers notice, then finish what has been accepted."""
        service, lane = self._service, self._lane
        service.leaving = True
        service.forget_plans()
        for connection in list(lane.connections):
            connection.retire()
        await asyncio.sleep(service.options.drain_delay_ms / 1000)
        ends = asyncio.get_running_loop().time() + service.options.grace_ms / 1000
        # A request whose head came in time is accepted, so it keeps the plan that it had before the close.
        uploads = {one: request for one in lane.connections if (request := _upload(one)) is not None}
        for request in uploads.values():
            request.planned = request.planned if request.discard else service.plan(request.head)
            request.keeps_plan = True
        service.closed = True
        service.forget_plans()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(ends):
                while any(one in lane.connections and _upload(one) is uploads[one] for one in uploads):
                    await asyncio.sleep(_POLL_SECONDS)
                await service.drain()
                await lane.tasks.wait()
                return
        log.warning("the grace period (grace_ms) ended with work unfinished")

    async def stop(self) -> None:
        self._backlog.close()
        for connection in list(self._lane.connections):
            if connection.parsed is not None and connection.parsed.upload is not None:
                connection.parsed.give_up(HttpError(503, "the server is shutting down"))
            connection.transport.close()  # It still sends what it holds.
        ends = asyncio.get_running_loop().time() + _FLUSH_SECONDS
        while self._lane.connections and asyncio.get_running_loop().time() < ends:
            await asyncio.sleep(_POLL_SECONDS)
        for connection in list(self._lane.connections):
            connection.transport.abort()


def _upload(connection: Connection) -> Incoming | None:
    return None if connection.parsed is None else connection.parsed.upload
