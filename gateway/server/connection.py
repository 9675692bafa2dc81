"""The express lane: an HTTP/1.1 connection that answers inference by callback, with no task or timer.

Every other request goes to the ASGI app. Requests on one connection are served one at a time, in order.
"""

from __future__ import annotations

import asyncio
from collections import deque
from typing import cast

from ..errors import HttpError
from ..protocols.base import JSON, Head, Reply, error_reply
from .asgi_bridge import CLOSE, AsgiExchange
from .heads import Heads
from .incoming import Incoming, RequestParser
from .jobs import Pending, header_lines
from .lane import Lane
from .plan import body_too_large, explain

MIN_BODY_BYTES_PER_SECOND = 1024
_MOST_IN_LINE = 64
_READ_AHEAD_BYTES = 1 << 20
_LARGE_REPLY = 64 << 10


class Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.pending: Pending | None = None
        self.writable = asyncio.Event()
        self.writable.set()
        self.ending = b""  # The Connection header of the reply in hand.
        self._plans = lane.service.plans
        self._heads = Heads(self._plans)
        self._parser = RequestParser(self)
        self._line: deque[Incoming] = deque()
        self._idle = True  # Between requests, with nothing to read, serve or wait for.
        self._plain = False  # The request in hand came by the shortcut, and nothing has happened since.
        self._busy = False
        self._chunks_understood = True
        self._advancing = False
        self._reading = True
        self._deaf = False  # Nothing more that the client sends can be understood.
        self._held = 0
        self._quiet = 0.0
        self._patience = lane.client_timeout
        self._unsent = 0
        self._stalled = 0.0

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._write = self.transport.write
        self.lane.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lane.connections.discard(self)
        self._abandon()
        self.writable.set()
        del self._parser  # It refers back to us, and would keep the connection until a full collection.

    def data_received(self, data: bytes) -> None:
        raw = None
        if self._idle:
            self._idle = False
            head, blank, body = data.partition(b"\r\n\r\n")
            plan = self._plans.get(head) or self._heads.recall_alike(head)
            if plan is not None and plan.length == len(body):
                self._busy = self._plain = True
                plan.start(body, self)
                return
            raw = head if blank else None
        if self._deaf:
            return
        self._plain = False
        try:
            self._parser.feed(data, raw)
        except HttpError as error:
            self._give_up(error)
        self._advance()

    def send(self, reply: Reply, headers: bytes) -> None:
        """Answer the request in hand."""
        if reply.headers:
            headers += header_lines(reply.headers)
        start = b""
        if reply.status != 200 or reply.content_type is not JSON:
            start = self.lane.status_lines(reply.status) + header_lines(
                [("content-type", reply.content_type)]
            )
        self.send_json(reply.body, headers, start)

    def send_json(self, body: bytes, headers: bytes, start: bytes = b"") -> None:
        """`start` replaces the lines that say 200 and JSON."""
        start, length = start or self.lane.ok_json, len(body)
        if self._plain and length < _LARGE_REPLY:
            self._idle = True  # Set first: the write may pause the connection, which clears it.
            self._busy = self._plain = False
            self.pending = None
            self._quiet = 0.0
            try:  # noqa: SIM105 (suppress would cost more than the rest of this method)
                self._write(b"%b%bcontent-length: %d\r\n\r\n%b" % (start, headers, length, body))
            except RuntimeError:  # The client has just gone, and we are about to be told.
                pass
            return
        self.write(b"%b%b%bcontent-length: %d\r\n\r\n" % (start, headers, self.ending, length), body)
        self.finish()

    def open_stream(self, headers: bytes) -> None:
        self._plain = False
        if not self._chunks_understood:
            self.ending = CLOSE
        framing = b"transfer-encoding: chunked\r\n" if self._chunks_understood else b""
        self.write(self.lane.status_lines(200), headers, framing, self.ending, b"\r\n")

    def send_part(self, data: bytes) -> int:
        self.write(b"%x\r\n%b\r\n" % (len(data), data) if self._chunks_understood else data)
        return self.transport.get_write_buffer_size()

    def close_stream(self) -> None:
        self.send_part(b"")
        self.finish()

    def write(self, *parts: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(parts)

    def finish(self) -> None:
        """The reply in hand has been written whole."""
        self._busy = self._plain = False
        self.pending = None
        self._quiet = 0.0
        if self.ending == CLOSE:
            self._close()
        else:
            self.ending, self._chunks_understood = b"", True
            self._advance()

    def retire(self) -> None:
        """Close after the next answer."""
        self._idle = self._plain = False
        self.ending = CLOSE

    def pause_writing(self) -> None:
        self._idle = self._plain = False
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()
        self._advance()

    def on_head(self, request: Incoming, raw: bytes | None) -> None:
        service = self.lane.service
        self._patience = self.lane.client_timeout
        request.generation = service.generation
        request.plan = plan = (raw and self._heads.recall(raw)) or service.plan(request.head)
        self._line.append(request)
        if plan is None:
            return
        length = int(request.head.headers.get("content-length", 0))
        request.discard = plan.refusal is not None
        if length > service.options.max_body_bytes:
            raise body_too_large(service.options.max_body_bytes)
        if raw and length and request.keep_alive and request.version == "1.1" and not request.expects:
            self._heads.remember(raw, plan, length)

    def on_chunk(self, request: Incoming, chunk: bytes) -> None:
        lane, size = self.lane, len(chunk)
        self._patience = min(lane.client_timeout, self._patience + size / MIN_BODY_BYTES_PER_SECOND)
        request.size += size
        request.expects = False
        if request.plan is not None and request.size > lane.service.options.max_body_bytes:
            raise body_too_large(lane.service.options.max_body_bytes)
        if request.discard:
            return
        if lane.held_bytes + size > lane.most_held_bytes and request.size > _LARGE_REPLY:
            raise HttpError(503, f"uploads in progress already hold {lane.most_held_bytes} bytes")
        request.chunks.append(chunk)
        request.held += size
        self._held += size
        lane.held_bytes += size
        if request.wake is not None:
            request.wake()

    def take_body(self, request: Incoming) -> bytes:
        """As much of the body as has come, and not yet been taken."""
        body = b"".join(request.chunks)
        request.chunks.clear()
        self._held -= request.held
        self.lane.held_bytes -= request.held
        request.held = 0
        if not self._reading:
            self._regulate()
        return body

    def tick(self, seconds: float) -> None:
        lane, unsent = self.lane, self.transport.get_write_buffer_size()
        self._stalled = self._stalled + seconds if 0 < self._unsent <= unsent else 0.0
        self._unsent = unsent
        if self._stalled > lane.client_timeout:
            self.transport.abort()
        elif self._deaf and not self._busy:
            self._quiet += seconds
            if self._quiet > lane.client_timeout:
                self.transport.close()
        elif self._parser.in_message:
            if self._reading and self.writable.is_set() and not self._waits_for_us():
                self._patience -= seconds
            if self._patience < 0 and not self._deaf:
                self._give_up(HttpError(408, "the request came too slowly (client_timeout_ms)"))
                self._advance()
        elif not self._busy and not unsent:
            self._quiet += seconds
            if self._quiet > lane.keep_alive:
                self.transport.close()

    def _waits_for_us(self) -> bool:
        current = self._parser.current
        return self._busy and (current is None or current.expects or current in self._line)

    def _advance(self) -> None:
        """Start the next request in line, if it can be started."""
        if self._advancing or self.transport.is_closing():
            return
        self._advancing = True
        while self._line and not self._busy and self.writable.is_set() and self._begin(self._line[0]):
            pass
        self._advancing = False
        between = not (self._busy or self._line or self._parser.in_message or self._deaf)
        self._idle = between and self.writable.is_set() and not self.lane.service.leaving
        if between:
            self._patience = self.lane.client_timeout
        self._regulate()

    def _begin(self, request: Incoming) -> bool:
        service, plan = self.lane.service, request.plan
        if plan is not None and not request.complete and request.error is None:
            if not request.expects:
                return False
            if plan.refusal is None:
                request.expects = False
                self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                return False
            request.keep_alive = False  # Refused unsent, so we cannot know whether its body will follow.
        self._line.popleft()
        self._chunks_understood = request.version == "1.1"
        self._busy = True
        closing = request.error is not None or not request.keep_alive or service.leaving
        self.ending = CLOSE if closing else b"connection: keep-alive\r\n" if request.version == "1.0" else b""
        if plan is not None and not request.discard and request.generation != service.generation:
            plan = service.plan(request.head)
        if request.error is not None and plan is not None:
            plan.turn_away(*explain(request.error), self)
        elif request.error is not None:
            if service.options.access_log:
                service.observer.other_ended(request.head, request.error.status, None)
            self.send(error_reply(request.error.status, str(request.error)), b"")
        elif plan is not None:
            plan.start(self.take_body(request), self)
        else:
            self.pending = AsgiExchange(self, request)
        return True

    def _regulate(self) -> None:
        """Stop reading from a client that is far ahead. Reading on otherwise is how we notice it leave."""
        blocked = self._busy or not self.writable.is_set()
        ahead = (
            blocked and not self._deaf and (len(self._line) > _MOST_IN_LINE or self._held > _READ_AHEAD_BYTES)
        )
        if ahead == self._reading and not self.transport.is_closing():
            self._reading = not ahead
            (self.transport.pause_reading if ahead else self.transport.resume_reading)()

    def _give_up(self, error: HttpError) -> None:
        """The stream cannot be followed further: answer what came before, then this error."""
        self._deaf = True
        request = self._parser.current
        if request is None:
            request = Incoming(Head("", "", "", {}), b"", [], "1.1")
            self._line.append(request)
        request.error = error
        self.take_body(request)
        if request not in self._line:  # The app has it, or has answered it already.
            self.transport.close()

    def _close(self) -> None:
        unread = self._deaf or self._line or self._parser.in_message
        self._abandon()
        if unread and self.transport.can_write_eof() and not self.transport.is_closing():
            # Closing on unread bytes resets the connection, and the client would lose our answer.
            self.transport.write_eof()
            self._regulate()
        else:
            self.transport.close()

    def _abandon(self) -> None:
        self._deaf, self._idle = True, False
        self._line.clear()
        if self._parser.current is not None:
            self._parser.current.chunks.clear()
            self._parser.current.held = 0
        self.lane.held_bytes -= self._held
        self._held = 0
        pending, self.pending = self.pending, None
        if pending is not None:
            pending.cancel()
