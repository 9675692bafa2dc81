"""uvicorn, with the express lane as its HTTP protocol."""

from __future__ import annotations

import asyncio
import socket
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from ..errors import StartupError
from .connection import Connection
from .lane import Lane
from .run import BACKLOG
from .service import Service

_FLUSH_SECONDS = 5.0


class HttpServer:
    def __init__(self, service: Service, app: ASGIApp) -> None:
        self._service = service
        options = service.options
        if options.tls_key and not options.tls_cert:
            raise StartupError("tls_key needs tls_cert")
        self._lane = lane = Lane(service, app)

        class ExpressLane(Connection):
            def __init__(self, **from_uvicorn: Any) -> None:
                super().__init__(lane)

        config = uvicorn.Config(
            app,
            http=ExpressLane,
            ws="none",
            lifespan="off",
            log_config=None,
            backlog=BACKLOG,
            ssl_certfile=options.tls_cert,
            ssl_keyfile=options.tls_key,
        )
        try:
            config.load()
        except OSError as error:
            raise StartupError(f"cannot use tls_cert and tls_key: {error}") from None
        self._server = uvicorn.Server(config)
        self._server.lifespan = config.lifespan_class(config)
        self._server.servers = []
        self.scheme = "https" if config.ssl else "http"

    async def start(self, listener: socket.socket) -> None:
        # Only uvicorn's start-up is used: its shutdown would close the port before readiness could drop.
        await self._server.startup(sockets=[listener.dup()])
        self._service.spawn(self._lane.keep_time())

    async def drain(self) -> None:
        """Drop readiness, serve on while load balancers notice, then finish what has been accepted."""
        service, lane = self._service, self._lane
        service.leaving = True
        for connection in lane.connections:
            connection.retire()
        await asyncio.sleep(service.options.drain_delay_ms / 1000)
        ends = asyncio.get_running_loop().time() + service.options.grace_ms / 1000
        await service.drain()
        if lane.tasks:
            await asyncio.wait(set(lane.tasks), timeout=max(0.0, ends - asyncio.get_running_loop().time()))

    async def stop(self) -> None:
        for server in self._server.servers:
            server.close()
        for connection in list(self._lane.connections):
            connection.transport.close()  # It still sends what it holds.
        ends = asyncio.get_running_loop().time() + _FLUSH_SECONDS
        while self._lane.connections and asyncio.get_running_loop().time() < ends:
            await asyncio.sleep(0.01)
        for connection in list(self._lane.connections):
            connection.transport.abort()
