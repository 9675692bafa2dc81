"""The inference routes for ASGI servers. They follow the same plans as the express lane."""

from __future__ import annotations

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...errors import HttpError
from ...wire.http import Head, Reply, error_reply, join_headers
from ..http.jobs import Pending
from ..http.plan import advice, body_too_large, explain
from ..service import Service


class InferenceApp:
    def __init__(self, service: Service) -> None:
        self._service = service

    def serves(self, name: str) -> bool:
        return bool(self._service.registry.versions(name))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, head, caller = self._service, read_head(scope), _Caller()
        request = service.plan(head)
        if request is None:
            raise HttpError(404, f"no route for {head.method} {head.path[:200]!r}")
        try:
            body = b"" if request.refusal else await read_body(Request(scope, receive), service)
        except ClientDisconnect:
            return
        except HttpError as error:
            request.turn_away(*explain(error), caller)
        else:
            request = service.plan_again(head, request)
            request.plan.start(request, body, caller)
            del body
        await caller.relay(receive, send)


class _Caller:
    def __init__(self) -> None:
        self.pending: Pending | None = None
        self._outbox: asyncio.Queue[Message | None] = asyncio.Queue()  # None: the client has left.
        self._unsent = 0

    def send(self, reply: Reply, headers: bytes) -> None:
        self._start(reply.status, to_response(reply).raw_headers, headers)
        self._end(reply.body)

    def send_json(self, body: bytes, headers: bytes) -> None:
        self.send(Reply(body), headers)

    def open_stream(self, headers: bytes) -> None:
        self._start(200, [], headers)

    def send_part(self, data: bytes) -> int:
        self._unsent += len(data)
        self._outbox.put_nowait({"type": "http.response.body", "body": data, "more_body": True})
        return self._unsent

    def close_stream(self) -> None:
        self._end(b"")

    async def relay(self, receive: Receive, send: Send) -> None:
        """Pass the answer on as it comes, until it is complete or the client leaves."""
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: self._outbox.put_nowait(None))
        try:
            while (message := await self._outbox.get()) is not None:
                await send(message)
                self._unsent -= len(message.get("body", b""))
                if message.get("more_body") is False:
                    return
        finally:
            leaving.cancel()
            if self.pending is not None:
                self.pending.cancel()

    def _start(self, status: int, fields: list[tuple[bytes, bytes]], lines: bytes) -> None:
        fields += _fields(lines)
        self._outbox.put_nowait({"type": "http.response.start", "status": status, "headers": fields})

    def _end(self, body: bytes) -> None:
        self.pending = None
        self._outbox.put_nowait({"type": "http.response.body", "body": body, "more_body": False})


def to_response(reply: Reply) -> Response:
    return Response(reply.body, reply.status, {"content-type": reply.content_type, **dict(reply.headers)})


def error_response(error: Exception, basic: bool = False) -> Response:
    """With `basic`, a 401 makes a browser ask its user for the key."""
    status, failure = explain(error)
    response = to_response(error_reply(status, failure.message))
    response.raw_headers += _fields(advice(status, failure.retry_after))
    if basic and status == 401:
        response.headers.append("www-authenticate", 'Basic realm="Carpool: the password is the API key"')
    return response


def _fields(lines: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, _, value in (line.partition(b": ") for line in lines.splitlines())]


def read_head(scope: Scope) -> Head:
    root, path = scope.get("root_path", ""), scope["path"]
    if root and (path == root or path.startswith(root + "/")):
        path = path[len(root) :] or "/"
    headers = join_headers([(name.lower(), value) for name, value in scope["headers"]])
    client = scope["client"][0] if scope.get("client") else None
    return Head(scope["method"], path, scope["query_string"].decode(errors="replace"), headers, client)


async def read_body(request: Request, service: Service) -> bytes:
    """The whole body, within `max_body_bytes`."""
    limit, declared = service.options.max_body_bytes, request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise body_too_large(limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise body_too_large(limit)
        chunks.append(chunk)
    return b"".join(chunks)
