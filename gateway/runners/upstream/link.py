"""One HTTP/1.1 connection to an upstream. It changes nothing: no redirects, cookies, proxies or decoding."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import cast

import httptools
from msgspec import Struct

Fields = list[tuple[str, str]]  # Headers, with names in lower case.

MAX_REPLY_HEAD_BYTES = 1 << 20
_READ_AHEAD_BYTES = 1 << 20


class UpstreamRequest(Struct):
    method: str
    target: str  # Escaped, and relative to the upstream's own path.
    lines: bytes = b""  # Headers, less Host and those that frame the body.
    body: bytes | AsyncIterator[bytes] | None = None
    repeatable: bool = True  # No harm is done if the upstream gets it twice.
    length: int | None = None  # Of a streamed body, if known.


class UpstreamResponse(Struct):
    status: int
    fields: Fields
    body: bytes

    def header(self, name: str) -> str | None:
        return next((value for found, value in self.fields if found == name), None)


class Unreachable(Exception):
    """No connection could be made, so the upstream has seen nothing."""


class Lost(Exception):
    """The connection ended, or stopped making sense, after the request was sent."""


class Overlong(Exception):
    """The reply is larger than may be held."""


class UpstreamConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, on_end: Callable[[UpstreamConnection], None]) -> None:
        """`on_end` is told when the connection closes."""
        self._on_end = on_end
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._news: asyncio.Future[None] | None = None
        self._writable = asyncio.Event()
        self._writable.set()
        self._upload: asyncio.Task[None] | None = None
        self._broken: str | None = None
        self._paused = self._bodiless = self._keep_alive = False
        self._chunks: list[bytes] = []
        self._held = 0
        # Told of a whole reply that `read` has not begun on, a few turns of the loop before any reader.
        self.on_whole: Callable[[UpstreamResponse], None] | None = None
        self.complete = True
        self.heard = 0  # Bytes of the reply so far.
        self.status = 0
        self.fields: Fields = []

    @property
    def reusable(self) -> bool:
        if self.transport.is_closing():
            return False
        unsent = self._upload is not None or self.transport.get_write_buffer_size()
        read = self.complete and not self._chunks
        return read and self._keep_alive and not unsent

    def send(self, start: bytes, request: UpstreamRequest) -> None:
        """`start` is the request line and the Host header."""
        self.complete, self.heard, self.status, self.fields = False, 0, 0, []
        self._bodiless = request.method == "HEAD"
        if self.transport.is_closing():
            self._broken = "the connection closed"
            return
        body, head = request.body, start + request.lines
        if body is None:
            self.transport.write(head + b"\r\n")
        elif isinstance(body, bytes):
            self.transport.writelines((head, b"content-length: %d\r\n\r\n" % len(body), body))
        else:
            chunked = request.length is None
            framing = (
                b"transfer-encoding: chunked" if chunked else b"content-length: %d" % (request.length or 0)
            )
            self.transport.write(head + framing + b"\r\n\r\n")
            self._upload = asyncio.create_task(self._send_stream(body, chunked))

    async def wait_for_head(self) -> None:
        while not self.status:
            await self._wait()

    async def read(self) -> bytes:
        """The next part of the body; empty at its end."""
        while not self._chunks and not self.complete:
            await self._wait()
        data = b"".join(self._chunks)
        self._chunks.clear()
        self.on_whole = None
        self._held = 0
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()
        return data

    async def read_whole(self, limit: int) -> UpstreamResponse:
        parts, size = [], 0
        while part := await self.read():
            parts.append(part)
            size += len(part)
            if size > limit:
                raise Overlong(f"the upstream's reply is over {limit} bytes (max_body_bytes)")
        return UpstreamResponse(self.status, self.fields, b"".join(parts))

    def close(self) -> None:
        self.on_whole = None
        if self._upload is not None:
            self._upload.cancel()
        self.transport.abort()

    async def _wait(self) -> None:
        if self._broken is not None:
            raise Lost(self._broken)
        self._news = self._loop.create_future()
        await self._news

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

    async def _send_stream(self, body: AsyncIterator[bytes], chunked: bool) -> None:
        async for part in body:
            await self._writable.wait()
            if part and not self.transport.is_closing():
                self.transport.write(b"%x\r\n%b\r\n" % (len(part), part) if chunked else part)
        if chunked and not self.transport.is_closing():
            self.transport.write(b"0\r\n\r\n")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        framed = any(name in ("content-length", "transfer-encoding") for name, _ in self.fields)
        if self.status and not framed and exc is None and self._broken is None:
            self.complete = True  # Such a body ends with its connection.
        self._broken = self._broken or "the connection closed"
        self._writable.set()
        self._wake()
        self._on_end(self)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        self.heard += len(data)
        try:
            self._parser.feed_data(data)
            if not self.status and self.heard > MAX_REPLY_HEAD_BYTES:
                raise httptools.HttpParserError("its headers are too long")
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._broken = f"the reply is not valid HTTP: {error}"
            self.transport.abort()
        if self.on_whole is not None and self._broken is None:
            if self.complete:
                on_whole, self.on_whole = self.on_whole, None
                on_whole(UpstreamResponse(self.status, self.fields, b"".join(self._chunks)))
            elif not self._chunks:
                return  # Many servers write the head apart, just ahead of the body.
        if self._held > _READ_AHEAD_BYTES and not (self._paused or self.transport.is_closing()):
            self._paused = True
            self.transport.pause_reading()
        self._wake()

    def on_message_begin(self) -> None:
        if self.complete:  # It must never pass for the next request's reply.
            raise httptools.HttpParserError("a reply that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:  # Otherwise it is a trailer.
            self.fields.append((name.decode("latin-1").lower(), value.decode("latin-1").rstrip(" \t")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:
            self.fields = []
            return
        self.status = status
        # The parser cannot be told that a reply to HEAD has no body, so it is of no further use.
        self._keep_alive = self._parser.should_keep_alive() and not self._bodiless
        self.complete = self._bodiless

    def on_body(self, chunk: bytes) -> None:
        if not self._bodiless:
            self._chunks.append(chunk)
            self._held += len(chunk)

    def on_message_complete(self) -> None:
        self.complete = self.status > 0
