"""How the express lane serves a request that may be merged: read it, queue it, and send back its share."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from msgspec import structs

from carpool.batching.ticket import Cause, Failure, Parts, Timing
from carpool.handlers.compression import inflate
from carpool.handlers.contract import Decoded
from carpool.handlers.forms import ReplyForm

from ..errors import HttpError
from ..protocols.base import Protocol
from ..runners.upstream.address import URL_SAFE
from ..runners.upstream.link import UpstreamRequest, UpstreamResponse
from ..runners.upstream.replica import Sent
from ..server.http.jobs import Caller, HttpJob
from ..server.http.plan import Plan, PlannedRequest, explain
from ..serving.job import CALLER_LEFT, Inference, RequestOptions, submit
from ..serving.registry import Registry
from ..wire import rows
from ..wire.http import Head, Reply
from ..wire.native import BATCH_HEADER
from ..wire.rows import Mismatch
from ..wire.v2.tensors import JSON_LENGTH
from .dialects import Unmergeable
from .headers import NOT_RETURNED, end_to_end
from .merging import Envelope, Part, Share
from .passing import relay, reply_of
from .queues import Queues

if TYPE_CHECKING:
    from ..server.http.connection import Connection
    from .service import Sidecar

_AS_IT_COMES = ReplyForm()


class Merging(Protocol):
    reads = ("content-type", "content-encoding", "accept", BATCH_HEADER, JSON_LENGTH)

    def __init__(self, registry: Registry, headers: Mapping[str, str], place: Mapping[str, str]) -> None:
        self.queues = queues = cast(Queues, registry)
        self._path, self._headers = place["path"], dict(headers)
        destination = queues.routes.find(Head("POST", self._path, "", headers))
        assert destination is not None
        self._destination, self._target = destination, quote(self._path, URL_SAFE)

    def envelope(self, options: RequestOptions) -> Envelope:
        target = f"{self._target}?{options.query}" if options.query else self._target
        shared_lines = self.queues.shared_headers.lines(options.headers)
        return Envelope(self._destination.dialect, target, options.headers, shared_lines)

    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        return self.read(body, options, self.envelope(options))

    def read(self, body: bytes, options: RequestOptions, envelope: Envelope) -> Inference:
        """The queue is chosen later, on the event loop. Raises `Unmergeable`."""
        destination = self._destination
        try:
            reading = envelope.dialect.read(body, self._headers)
        except rows.UNREADABLE:
            raise Unmergeable from None
        label = (reading.model or destination.name, destination.version)
        part = Part(
            envelope, self.queues.route_state((self._path, hash(label))), reading.tree, body, reading.id
        )
        key = (envelope.target, envelope.shared_lines, reading.key)
        decoded = Decoded(part, reading.rows, key, False, reading.length)
        return Inference(cast(Any, None), decoded, _AS_IT_COMES, options, state=label)

    def render(self, inference: Inference, result: Any) -> Reply:
        if type(result) is UpstreamResponse:
            status, fields, body = result.status, end_to_end(result.fields, NOT_RETURNED), result.body
        else:
            body, own_fields = self._destination.dialect.write_reply(result.tree, inference.decoded.data.id)
            status, fields = 200, result.fields + own_fields
        ours = ("x-batch-size", "x-request-id") if inference.options.id else ("x-batch-size",)
        return reply_of(status, [field for field in fields if field[0] not in ours], body)


class MergingPlan(Plan):
    protocol: Merging

    def start(self, request: PlannedRequest, body: bytes, caller: Caller) -> None:
        if request.refusal is not None:
            return request.turn_away(*request.refusal, caller)
        arrival, sent, protocol = monotonic(), None, self.protocol
        try:
            if request.allowance is not None:
                request.allowance.spend()
            if len(body) > self._inline_bytes:
                caller.pending = asyncio.create_task(self._start_on_a_thread(request, body, arrival, caller))
            else:
                envelope = protocol.envelope(request.options)
                sent = protocol.queues.head_start.send(envelope, body, arrival)
                self._queue(request, self._read(body, request.options, envelope), arrival, caller, sent)
        except Exception as error:
            if sent is not None:
                sent.drop()
            request.turn_away(*explain(error), caller)
        return None

    def pass_on(
        self, request: PlannedRequest, body: bytes, arrival: float, caller: Caller, sent: Sent | None = None
    ) -> None:
        """Send the request upstream alone, outside every queue."""
        caller.pending = task = asyncio.create_task(self._relay(request, body, arrival, caller, sent))
        relays = cast("Sidecar", self.service).relays
        relays.add(task)
        task.add_done_callback(relays.discard)
        if sent is not None:
            task.add_done_callback(lambda _: sent.drop())

    def _read(self, body: bytes, options: RequestOptions, envelope: Envelope) -> Inference | bytes:
        """The plain body, if it cannot be merged."""
        if self._encoding != "identity":
            body = inflate(body, self._encoding, self.service.registry.limits)
        try:
            return self.protocol.read(body, options, envelope)
        except Unmergeable:
            return body

    def _queue(
        self,
        request: PlannedRequest,
        read: Inference | bytes,
        arrival: float,
        caller: Caller,
        sent: Sent | None,
    ) -> None:
        if isinstance(read, bytes):
            return self.pass_on(request, read, arrival, caller, sent)
        if sent is not None:
            read.decoded.key = read.decoded.data.sent = sent
        read.model = self.protocol.queues.queue_for(read.state)
        job = submit(MergedJob, read, arrival, len(read.decoded.data.body), (request, caller))
        if job.receiver is not None:
            caller.pending = job
            if sent is not None and sent.link is not None:
                sent.link.on_whole = job.answer_ahead
        return None

    async def _start_on_a_thread(
        self, request: PlannedRequest, body: bytes, arrival: float, caller: Caller
    ) -> None:
        decoding, options = self.service.registry.decoding, request.options
        try:
            work = partial(self._read, body, options, self.protocol.envelope(options))
            read = await decoding.run(work, len(body), self._deadline(options, arrival))
            self._queue(request, read, arrival, caller, None)
        except asyncio.CancelledError:
            request.count(CALLER_LEFT, arrival)
            raise
        except Exception as error:
            request.turn_away(*explain(error), caller)

    async def _relay(
        self, request: PlannedRequest, body: bytes, arrival: float, caller: Caller, sent: Sent | None
    ) -> None:
        envelope, upstream = self.protocol.envelope(request.options), self.protocol.queues.upstream
        alone = UpstreamRequest("POST", envelope.target, envelope.own_lines, body, repeatable=False)
        seconds = self._deadline(request.options, arrival) - monotonic()
        limit = self.service.options.max_body_bytes
        try:
            status = await relay(upstream, alone, sent, cast("Connection", caller), seconds, limit)
            request.count(status, arrival)
        except HttpError as error:
            request.turn_away(*explain(error), caller)


class MergedJob(HttpJob, eq=False):
    was_cut: bool = False
    answered: bool = False  # Ahead of the scheduler, which has yet to end it.

    def answer_ahead(self, response: UpstreamResponse) -> None:
        if response.status == 200 and self.receiver is not None:
            self.deliver(response, Timing(self.rows, self.arrival, monotonic()), None)
            self.answered = True

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        if not self.answered:
            if type(result) is UpstreamResponse:
                part = self.inference.decoded.data
                self.receiver[0].plan.protocol.queues.head_start.answered_alone(part.envelope, len(part.body))
            super().deliver(result, timing, headers)

    def cancel(self) -> None:
        self._drop_head_start()
        super().cancel()

    def cut(self, start: int, stop: int) -> Any:
        self.was_cut = True
        self._drop_head_start()
        part = self.payload.data
        piece = structs.replace(part, tree=rows.cut(part.tree, start, stop), body=None)
        return structs.replace(self.payload, data=piece, rows=stop - start)

    def succeed(self, result: Any, timing: Timing) -> None:
        if type(result) is Parts:
            last = result.results[-1]
            try:
                result = Share(rows.join([share.tree for share in result.results]), last.fields, last.rows)
            except rows.UNREADABLE:
                message = (
                    "the request had to be split, and the upstream's replies to its parts differ in form"
                )
                return self.fail(Failure(Cause.UPSTREAM, message, Mismatch(message)))
        # One of the scheduler's calls may have been several requests upstream.
        served = result.rows if type(result) is Share else self.rows
        if served != timing.rows:
            timing = Timing(served, timing.started, timing.ended)
        self.receiver[0].plan.protocol.queues.confirm(self.inference.state)
        return super().succeed(result, timing)

    def fail(self, failure: Failure) -> None:
        (request, caller), detail = self.receiver, failure.detail
        about_a_piece = isinstance(detail, UpstreamResponse | Mismatch) and failure.cause is not Cause.REFUSED
        self._drop_head_start()
        if self.answered:
            self.receiver = None
        elif self.was_cut and about_a_piece and self.inference.model.options.isolate:
            # The cut itself may be what is wrong, and only the whole request gets the true answer.
            self.receiver = None
            request.plan.pass_on(request, self.inference.decoded.data.body, self.arrival, caller)
        elif type(detail) is UpstreamResponse:
            caller.send(request.plan.protocol.render(self.inference, detail), request.reply_lines)
            self._end_with(detail.status)
        else:
            super().fail(failure)

    def _drop_head_start(self) -> None:
        if (sent := self.inference.decoded.data.sent) is not None:
            sent.drop()
