"""One upstream server: its connections, and whether it is fit to be called."""

from __future__ import annotations

import asyncio
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from ...logs import log
from .address import Address
from .link import Lost, Overlong, Unreachable, UpstreamConnection, UpstreamRequest, UpstreamResponse

HEALTH_PATHS = ("/v2/health/ready", "/readyz", "/health", "/ping", "/healthz")
CONNECT_SECONDS = 3.0
PROBE_SECONDS = 10.0
PROBE_EVERY, PROBE_EVERY_WHILE_DOWN = 1.0, 0.1
FRAGILE_SECONDS = 5.0
_MOST_IDLE = 64
_MAX_HEALTH_BYTES = 1 << 20

# Runs each time a replica comes up, before its first call.
Greeting = Callable[["UpstreamServer"], Awaitable[None]]


class Sent:
    """A request that is already on its way. Either `UpstreamServer.open` takes it over, or it is dropped."""

    def __init__(self, replica: UpstreamServer, link: UpstreamConnection) -> None:
        self.replica = replica
        self.link: UpstreamConnection | None = link

    def drop(self) -> None:
        link, self.link = self.link, None
        if link is not None:
            link.close()
            self.replica.release(link)


class UpstreamServer:
    def __init__(
        self, address: Address, health_path: str | None, on_change: Callable[[], None], greet: Greeting | None
    ) -> None:
        self.address = address
        self.up = False
        self.fragile = (
            False  # It has just dropped a call. With one call at a time, the next drop has one cause.
        )
        self.busy = 0  # Requests in hand.
        self._on_change, self._greet = on_change, greet
        self._given_path = self._health_path = health_path  # "": it has none. None: not yet known.
        self._idle: list[UpstreamConnection] = []
        self._tls = ssl.create_default_context() if address.tls else None
        self._start = f"%b {address.path.replace('%', '%%')}%b HTTP/1.1\r\nhost: %b\r\n".encode()
        self._authority = address.authority.encode()
        self._trouble: str | None = None
        self._shaken_at = 0.0
        self._look_now = asyncio.Event()

    def send_ahead(self, request: UpstreamRequest) -> Sent | None:
        """Send a repeatable request now, if that needs no new connection."""
        if not self._idle or self.busy or self.fragile:
            return None
        link = self._idle.pop()
        link.send(self._start_of(request), request)
        self.busy += 1
        return Sent(self, link)

    async def open(self, request: UpstreamRequest, sent: Sent | None = None) -> UpstreamConnection:
        """Send a request and wait for its reply's head. Give the link back with `release`."""
        link: UpstreamConnection | None
        if sent is not None and sent.link is not None:
            link, sent.link = sent.link, None
        else:
            link, sent = self._idle.pop() if request.repeatable and self._idle else None, None
            self.busy += 1
        try:
            # The upstream may be closing an idle connection just as it is used, and from here that looks
            # the same as a crash. So a request that must not arrive twice gets a new connection.
            if link is None:
                return await self._exchange(await self._connect(), request)
            try:
                if (await self._exchange(link, None if sent else request)).status != 408:
                    return link
                link.close()
            except Lost:
                if link.heard:
                    raise
            try:
                return await self._exchange(await self._connect(), request)
            except Unreachable:
                raise Lost("the connection closed, and the upstream is gone") from None
        except BaseException:
            self.busy -= 1
            raise

    def release(self, link: UpstreamConnection) -> None:
        self.busy -= 1
        if link.reusable and len(self._idle) < _MOST_IDLE:
            self._idle.append(link)
        else:
            link.close()

    async def fetch(self, request: UpstreamRequest, limit: int, sent: Sent | None = None) -> UpstreamResponse:
        link = await self.open(request, sent)
        try:
            return await link.read_whole(limit)
        finally:
            self.release(link)

    def dropped_a_call(self) -> None:
        self.fragile, self._shaken_at = True, time.monotonic()
        self._look_now.set()
        self._on_change()

    def mark_down(self, trouble: str) -> None:
        if trouble != self._trouble:
            level = log.warning if self.up else log.info
            level("waiting for the upstream %s: %s", self.address.origin, trouble)
        self._trouble = trouble
        if self.up:
            self.up, self._health_path = False, self._health_path or None
            self._look_now.set()
            self._on_change()

    async def watch(self) -> None:
        try:
            while True:
                self._look_now.clear()
                await self._look()
                with suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_EVERY):
                        await (self._look_now.wait() if self.up else asyncio.sleep(PROBE_EVERY_WHILE_DOWN))
        finally:
            while self._idle:
                self._idle.pop().close()

    async def _look(self) -> None:
        try:
            async with asyncio.timeout(PROBE_SECONDS):
                trouble = await self._probe()
                if trouble is None and not self.up and self._greet is not None:
                    await self._greet(self)
        except TimeoutError:
            if self.busy:  # A server with one thread answers nothing during a long call.
                return
            trouble = "its health check gets no answer"
        except (Unreachable, Lost, Overlong) as error:
            trouble = str(error)
        if trouble is not None:
            self.mark_down(trouble)
        elif not self.up:
            log.info("the upstream %s is ready", self.address.origin)
            self.up, self._trouble, self._shaken_at = True, None, time.monotonic()
            self._on_change()
        elif self.fragile and time.monotonic() - self._shaken_at > FRAGILE_SECONDS:
            self.fragile = False
            self._on_change()

    async def _probe(self) -> str | None:
        """What is wrong, if anything."""
        if self._health_path is None:
            self._health_path = await self._find_health_path()
        if not (path := self._health_path):
            (await self._connect()).transport.close()
            return None
        status = await self._status(path)
        if status in (404, 405):  # A server that is starting may have said 503 of every path.
            self._health_path = self._given_path
        return None if status < 300 or status == 429 else f"GET {path} answers {status}"

    async def _find_health_path(self) -> str:
        for path in HEALTH_PATHS:
            status = await self._status(path)
            # Triton and MLServer say 400 for "not ready"; other servers say it of any path they lack.
            if status in (200, 204, 503) or (
                (path, status) == (HEALTH_PATHS[0], 400) and await self._status("/v2/health/live") == 200
            ):
                return path
        return ""

    async def _status(self, path: str) -> int:
        return (await self.fetch(UpstreamRequest("GET", path), _MAX_HEALTH_BYTES)).status

    def _start_of(self, request: UpstreamRequest) -> bytes:
        target = request.target.encode(errors="surrogateescape")
        return self._start % (request.method.encode(), target, self._authority)

    async def _exchange(self, link: UpstreamConnection, unsent: UpstreamRequest | None) -> UpstreamConnection:
        try:
            if unsent is not None:
                link.send(self._start_of(unsent), unsent)
            await link.wait_for_head()
        except BaseException:
            link.close()
            raise
        return link

    async def _connect(self) -> UpstreamConnection:
        loop, address, make = (
            asyncio.get_running_loop(),
            self.address,
            partial(UpstreamConnection, self._forget),
        )
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                if address.socket is not None:
                    return (await loop.create_unix_connection(make, address.socket))[1]
                return (await loop.create_connection(make, address.host, address.port, ssl=self._tls))[1]
        except OSError as error:
            trouble = f"cannot connect: {error.strerror or str(error) or 'no answer'}"
        self.mark_down(trouble)
        raise Unreachable(trouble)

    def _forget(self, link: UpstreamConnection) -> None:
        if link in self._idle:
            self._idle.remove(link)
