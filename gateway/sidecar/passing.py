"""Passes a request to the upstream and its reply back, each as it comes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import anyio

from ..errors import HttpError
from ..runners.upstream.link import Fields, Lost, Overlong, Unreachable, UpstreamConnection, UpstreamRequest
from ..runners.upstream.replica import Sent, UpstreamServer
from ..runners.upstream.upstream import Upstream
from ..server.http.exchange import Caller
from ..wire.http import Reply, header_lines
from .headers import NOT_FORWARDED, NOT_RETURNED, end_to_end

if TYPE_CHECKING:
    from starlette.types import Message, Receive, Scope, Send


_SAFE_METHODS = ("GET", "HEAD", "OPTIONS")


class PassThrough:
    """An ASGI app."""

    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises HttpError if there is no reply to pass on."""
        request, uploaded, refusal = _request(scope), anyio.Event(), None

        async def upload() -> AsyncIterator[bytes]:
            while (message := await receive())["type"] == "http.request":
                yield message["body"]
                if not message["more_body"]:
                    uploaded.set()
                    return
            tasks.cancel_scope.cancel()
            await anyio.sleep_forever()  # Ending here would make a body that was cut short look whole.

        async def notice_leaving() -> None:
            await uploaded.wait()
            while (await receive())["type"] != "http.disconnect":
                pass
            tasks.cancel_scope.cancel()

        if request.length == 0:
            uploaded.set()
        else:
            request.body, request.repeatable = upload(), False
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(notice_leaving)
            try:
                await self._pass(request, send)
            except HttpError as error:
                refusal = error
            tasks.cancel_scope.cancel()
        if refusal is not None:
            raise refusal

    async def _pass(self, request: UpstreamRequest, send: Send) -> None:
        replica, link = await _open(self._upstream, request, steady=False)
        try:
            fields = _returned(replica, link, frozenset({"date"}))
            headers = [(name.encode("latin-1"), value.encode("latin-1")) for name, value in fields]
            await send({"type": "http.response.start", "status": link.status, "headers": headers})
            while part := await link.read():
                await send(_body(part, more=True))
            await send(_body(b"", more=False))
        except Lost:
            return  # With its reply unfinished the caller's connection is closed, which tells it.
        finally:
            replica.release(link)


async def relay(
    upstream: Upstream,
    request: UpstreamRequest,
    sent: Sent | None,
    caller: Caller,
    seconds: float,
    limit: int,
) -> int:
    """For a request that the express lane has read whole. Returns the status sent, or raises HttpError."""
    try:
        async with asyncio.timeout(seconds) as deadline:
            if sent is not None:
                replica, link = sent.replica, await sent.replica.open(request, sent)
            else:
                in_sequence = isinstance(request.body, bytes) and b'"sequence_id"' in request.body
                replica, link = await _open(upstream, request, steady=in_sequence)
            try:
                fields = _returned(replica, link, NOT_RETURNED)
                if link.status == 200 and not any(name == "content-length" for name, _ in link.fields):
                    deadline.reschedule(None)
                    await _stream(link, fields, caller)
                else:
                    caller.send(reply_of(link.status, fields, (await link.read_whole(limit)).body), b"")
                return link.status
            finally:
                replica.release(link)
    except TimeoutError:
        raise HttpError(504, "the deadline passed before the upstream answered") from None
    except (Lost, Overlong) as error:
        raise HttpError(502, f"the upstream gave no answer: {error}") from None


def reply_of(status: int, fields: Fields, body: bytes) -> Reply:
    content_type = next(
        (value for name, value in fields if name == "content-type"), "application/octet-stream"
    )
    return Reply(body, content_type, [field for field in fields if field[0] != "content-type"], status)


async def _stream(link: UpstreamConnection, fields: Fields, caller: Caller) -> None:
    caller.open_stream(header_lines(fields))
    try:
        while part := await link.read():
            caller.send_part(part)
            await caller.caught_up()
    except Lost:
        caller.break_stream()
    else:
        caller.close_stream()


async def _open(
    upstream: Upstream, request: UpstreamRequest, steady: bool
) -> tuple[UpstreamServer, UpstreamConnection]:
    try:
        return await upstream.open(request, steady=steady, patient=request.method not in _SAFE_METHODS)
    except Unreachable as error:
        raise HttpError(503, str(error), retry_after=1.0) from None
    except Lost as error:
        raise HttpError(502, f"the upstream gave no answer: {error}") from None


def _request(scope: Scope) -> UpstreamRequest:
    fields = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in scope["headers"]]
    framing, method, query = dict(fields), scope["method"], scope["query_string"]
    target = (scope["raw_path"] + (b"?" + query if query else b"")).decode(errors="surrogateescape")
    length = None if "transfer-encoding" in framing else int(framing.get("content-length", 0))
    lines = header_lines(end_to_end(fields, NOT_FORWARDED))
    body = b"" if "content-length" in framing else None
    return UpstreamRequest(method, target, lines, body, method in _SAFE_METHODS, length)


def _returned(replica: UpstreamServer, link: UpstreamConnection, without: frozenset[str]) -> Fields:
    """A redirect to the upstream's own address would lead the caller round the sidecar."""
    address = replica.address
    base = f"{'https' if address.tls else 'http'}://{address.authority}{address.path}"
    return [
        (name, value.removeprefix(base))
        if name == "location" and value.startswith(base + "/") and not value.startswith(base + "//")
        else (name, value)
        for name, value in end_to_end(link.fields, without)
    ]


def _body(part: bytes, *, more: bool) -> Message:
    return {"type": "http.response.body", "body": part, "more_body": more}
