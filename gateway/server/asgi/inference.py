"""The inference routes for ASGI servers. They follow the same plans as the express lane."""

from __future__ import annotations

import asyncio

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ...errors import HttpError
from ...protocols.requests import read_body, read_head
from ...serving.accept import failure_of
from ...wire.http import Reply, error_reply
from ...worker.failures import status_of
from ..http.exchange import Pending, advice, turn_away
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
            body = b"" if request.refusal else await read_body(Request(scope, receive), service.registry)
        except ClientDisconnect:
            return
        except HttpError as error:
            turn_away(request, failure_of(error), caller)
        else:
            request = service.plan_again(head, request)
            service.serve(request, body, caller)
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

    async def caught_up(self) -> None:
        await self._outbox.join()

    def break_stream(self) -> None:
        self._outbox.put_nowait(None)

    def close_stream(self) -> None:
        self._end(b"")

    async def relay(self, receive: Receive, send: Send) -> None:
        """Pass the answer on as it comes, until it is complete or the client leaves."""
        leaving = asyncio.ensure_future(receive())
        leaving.add_done_callback(lambda _: self._outbox.put_nowait(None))
        try:
            while (message := await self._outbox.get()) is not None:
                await send(message)
                self._outbox.task_done()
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
    failure = failure_of(error)
    status = status_of(failure)
    response = to_response(error_reply(status, failure.message))
    response.raw_headers += _fields(advice(status, failure.retry_after))
    if basic and status == 401:
        response.headers.append("www-authenticate", 'Basic realm="Carpool: the password is the API key"')
    return response


def _fields(lines: bytes) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, _, value in (line.partition(b": ") for line in lines.splitlines())]
