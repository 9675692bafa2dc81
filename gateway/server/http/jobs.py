"""Jobs whose answers go to an HTTP caller, whole or as server-sent events."""

from __future__ import annotations

import typing
from collections.abc import Mapping
from typing import Any

from carpool.batching.ticket import Failure, Timing

from ...serving.job import Job
from ...serving.streams import SLOW_READER
from ...wire.http import Reply, header_lines
from ...worker.failures import failure_from
from ...worker.messages import WithMetadata

MAX_UNREAD_STREAM_BYTES = 16 << 20
STREAM_HEADERS = b"content-type: text/event-stream\r\ncache-control: no-cache\r\nx-accel-buffering: no\r\n"


class Pending(typing.Protocol):
    def cancel(self) -> object: ...


class Caller(typing.Protocol):
    """Where a reply goes: a connection of the express lane, or an ASGI request.

    `headers` are whole lines, besides the reply's own.
    """

    pending: Pending | None  # To be cancelled if the client leaves.

    def send(self, reply: Reply, headers: bytes) -> None: ...

    def send_json(self, body: bytes, headers: bytes) -> None:
        """The same as `send(Reply(body), headers)`."""

    def open_stream(self, headers: bytes) -> None: ...

    def send_part(self, data: bytes) -> int:
        """Returns the bytes that the client has yet to read."""

    def close_stream(self) -> None: ...


# A call's requests are answered one after another, so its part of the headers is written once.
_TIMING = b"x-batch-size: %d\r\nserver-timing: queue;dur=%%.3f, model;dur=%.3f\r\n%%b"
_last_timing: Timing | None = None
_timing_lines = b""


def _note_call(timing: Timing) -> None:
    global _last_timing, _timing_lines
    _last_timing, _timing_lines = timing, _TIMING % (timing.rows, (timing.ended - timing.started) * 1000)


class HttpJob(Job, eq=False):
    """Its receiver is a planned request and a caller."""

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        request, caller = self.receiver
        reply = request.plan.protocol.render_with(self.inference, result, timing, headers)
        if timing is not _last_timing:
            _note_call(timing)
        lines = _timing_lines % ((timing.started - self.arrival) * 1000, request.reply_lines)
        if headers:
            reply.content_type = headers.get("content-type", reply.content_type)
            lines += _model_lines(headers)
        caller.send(reply, lines)

    def deliver_error(self, status: int, failure: Failure) -> None:
        request, caller = self.receiver
        request.send_error(status, failure, caller)


class BareJob(HttpJob, eq=False):
    """For a protocol whose reply is the result's JSON as it stands. The commonest, so it is direct."""

    def succeed(self, result: Any, timing: Timing) -> None:
        model = self.inference.model
        if type(result) is not bytes:
            return super().succeed(result, timing)
        request, caller = self.receiver
        self.receiver = None
        for watcher in model.watchers:
            watcher(self, 200, timing)
        if timing is not _last_timing:
            _note_call(timing)
        queued, meter = timing.started - self.arrival, model.meter
        meter.latency.fresh.append(timing.ended - self.arrival)
        meter.queue_time.fresh.append(queued)
        caller.send_json(result, _timing_lines % (queued * 1000, request.reply_lines))


class EventJob(Job, eq=False):
    """Like `HttpJob`, but the reply starts with the first chunk. An error after that is an event."""

    opened: bool = False

    def emit(self, chunk: Any, start: int = 0) -> None:
        result, headers = chunk.result, None
        if type(result) is WithMetadata:
            result, headers = result.result, result.headers
        try:
            unread = self._send(result, chunk.rows, headers)
        except Exception as error:
            self.break_off(failure_from(error))
            return
        if unread > MAX_UNREAD_STREAM_BYTES:
            self.break_off(SLOW_READER)

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        request, caller = self.receiver
        if result is not None:  # A model that is no generator has this one chunk.
            self._send(result, timing.rows, headers)
        last = request.plan.protocol.render_last_event(self.inference)
        self._open(timing.rows, headers)
        if last is not None:
            caller.send_part(_event(last) + request.plan.protocol.stream_end)
        caller.close_stream()

    def deliver_error(self, status: int, failure: Failure) -> None:
        request, caller = self.receiver
        if self.opened:
            caller.send_part(
                request.plan.protocol.error_event + _event(request.plan.render_error(status, failure).body)
            )
            caller.close_stream()
        else:
            request.send_error(status, failure, caller)

    def _send(self, result: Any, rows: int, headers: dict[str, str] | None) -> int:
        request, caller = self.receiver
        data = request.plan.protocol.render_event(self.inference, result)
        self._open(rows, headers)
        return 0 if data is None else int(caller.send_part(_event(data)))

    def _open(self, rows: int, headers: dict[str, str] | None) -> None:
        if not self.opened:
            self.opened = True
            request, caller = self.receiver
            caller.open_stream(
                STREAM_HEADERS
                + b"x-batch-size: %d\r\n" % rows
                + request.reply_lines
                + _model_lines(headers or {})
            )


def _model_lines(headers: Mapping[str, str]) -> bytes:
    return header_lines(item for item in headers.items() if item[0] != "content-type")


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % b"\ndata: ".join(data.splitlines())
