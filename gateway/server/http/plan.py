"""How an HTTP request is served, the same on both lanes: parse, queue, render."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator, Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec import Struct

from carpool.batching.ticket import Cause, Failure
from carpool.handlers.compression import inflate
from carpool.handlers.errors import BadInput, MissingExtra

from ...errors import Failed, HttpError
from ...protocols.base import Protocol, given_id, read_options
from ...serving.job import CALLER_LEFT, Inference, RequestOptions, for_caller, submit
from ...serving.served import ServedModel
from ...wire.http import Head, header_lines
from ...worker.failures import failure_from, format_error, status_of
from ..access import Allowance
from .cors import cors_headers
from .jobs import BareJob, Caller, EventJob, HttpJob

if TYPE_CHECKING:
    from ..service import Service


class PlanHeaders(Mapping[str, str]):
    """The headers that a plan may turn on. Asking for another is a bug, so none is missed in silence."""

    def __init__(self, values: Mapping[str, str | None]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        if name not in self._values:
            raise RuntimeError(f"no protocol lists {name!r} in its `reads`")
        if (value := self._values[name]) is None:
            raise KeyError(name)
        return value

    def __iter__(self) -> Iterator[str]:
        return (name for name, value in self._values.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class Plan:
    """What follows from a path and the few headers that matter. Requests that agree in those share one."""

    def __init__(
        self,
        service: Service,
        path: str,
        headers: PlanHeaders,
        kind: type[Protocol],
        place: Mapping[str, str],
    ) -> None:
        self.service = service
        self.generation = service.generation
        self.path = path
        self.render_error = kind.render_error
        self.refusal: tuple[int, Failure] | None = None  # Set if the plan alone settles the answer.
        self.model: ServedModel | None = None
        self._encoding = headers.get("content-encoding", "identity").lower()
        origins = service.options.cors_origins
        self.reply_lines = header_lines(cors_headers(origins, headers.get("origin") if origins else None))
        try:
            self._bind(headers, kind, place)
        except Exception as error:
            self.refusal = explain(error)

    def _bind(self, headers: PlanHeaders, kind: type[Protocol], place: Mapping[str, str]) -> None:
        service, registry = self.service, self.service.registry
        if registry.versions(place.get("name", "")):  # So that a refusal is counted under its model.
            self.model = registry.find(place["name"])
        if service.closed:
            raise HttpError(503, "the server is shutting down")
        self.protocol = protocol = kind(registry, headers, place)
        self.model = model = protocol.model
        # A protocol whose bodies can carry a priority is refused early only if even the highest would be.
        self._priority = int(kind.priority_in_body)
        self._timeout = registry.timeout if model is None else model.timeout
        self._job = BareJob if protocol.bare else HttpJob
        self._inline_bytes = protocol.inline_bytes if self._encoding == "identity" else -1

    def prepare(self, head: Head) -> PlannedRequest:
        """Read what differs from one request to the next. The scanner does the same for the fast path."""
        request_id = given_id(head.headers)
        lines = self.reply_lines + (b"x-request-id: %b\r\n" % request_id.encode() if request_id else b"")
        options = RequestOptions(request_id, None, 0, None, head.headers, head.query, head.path, head.client)
        request = PlannedRequest(self, options, lines)
        try:
            request.allowance = self.service.access.identify(head.headers)
            if self.refusal is None:
                request.options = read_options(head.headers, head.query, head.path, head.client)
            request.refusal = self.refusal
        except (HttpError, BadInput) as error:
            request.refusal = explain(error)
        return request

    def start(self, request: PlannedRequest, body: bytes, caller: Caller) -> None:
        """The caller is sent exactly one reply, perhaps before this returns."""
        if request.refusal is not None:
            return request.turn_away(*request.refusal, caller)
        arrival, model, options = monotonic(), self.model, request.options
        try:
            if request.allowance is not None:
                request.allowance.spend()
            # Under overload most requests are refused, so that must cost less than decoding them.
            if model is not None and model.batcher.overloaded:
                priority = options.priority or self._priority
                refusal = model.batcher.refusal(
                    arrival, self._deadline(options, arrival), len(body), priority
                )
                if refusal is not None:
                    return request.turn_away(status_of(refusal), refusal, caller)
            if len(body) > self._inline_bytes:
                caller.pending = asyncio.create_task(self._start_slowly(request, body, arrival, caller))
                return None
            inference = self.protocol.parse(body, options)
            kind = EventJob if inference.streams else self._job
            job = submit(kind, inference, arrival, len(body), (request, caller))
        except Exception as error:
            return request.turn_away(*explain(error), caller)
        if job.receiver is not None:
            caller.pending = job
        return None

    def _deadline(self, options: RequestOptions, arrival: float) -> float:
        return arrival + min(options.timeout or math.inf, self._timeout)

    async def _start_slowly(
        self, request: PlannedRequest, body: bytes, arrival: float, caller: Caller
    ) -> None:
        queue = self.service.registry.decoding if self.model is None else self.model.decoding
        options = request.options
        try:
            work, deadline = partial(self._parse, body, options), self._deadline(options, arrival)
            inference, size = await queue.run(work, len(body), deadline, options.priority or self._priority)
            kind = EventJob if inference.streams else self._job
            job = submit(kind, inference, arrival, size, (request, caller))
        except asyncio.CancelledError:
            request.count(CALLER_LEFT)
            raise
        except Exception as error:
            return request.turn_away(*explain(error), caller)
        if job.receiver is not None:
            caller.pending = job
        return None

    def _parse(self, body: bytes, options: RequestOptions) -> tuple[Inference, int]:
        if self._encoding != "identity":
            body = inflate(body, self._encoding, self.service.registry.limits)
        return self.protocol.parse(body, options), len(body)


class PlannedRequest(Struct, gc=False):
    """An inference request whose head has been read."""

    plan: Plan
    options: RequestOptions
    reply_lines: bytes  # Headers that any reply to it has.
    allowance: Allowance | None = None
    refusal: tuple[int, Failure] | None = None  # Set if the head alone settles the answer.

    def turn_away(self, status: int, failure: Failure, caller: Caller) -> None:
        """Answer a request that never became a job."""
        self.count(status)
        self.send_error(status, for_caller(failure, "the server", self.options.id), caller)

    def send_error(self, status: int, failure: Failure, caller: Caller) -> None:
        lines = self.reply_lines + advice(status, failure.retry_after)
        caller.send(self.plan.render_error(status, failure), lines)

    def count(self, status: int, arrival: float | None = None) -> None:
        options, model = self.options, None if status == 401 else self.plan.model
        head = Head("POST", options.path, options.query, options.headers, options.client)
        self.plan.service.count_refusal(head, model, status, arrival)


def advice(status: int, retry_after: float | None) -> bytes:
    """The header line that a status calls for."""
    if status in (429, 503):
        return b"retry-after: %d\r\n" % max(1, math.ceil(retry_after or 0))
    return b"www-authenticate: Bearer\r\n" if status == 401 else b""


def body_too_large(limit: int) -> HttpError:
    return HttpError(413, f"the body is over the limit of {limit} bytes (max_body_bytes)")


def explain(error: Exception) -> tuple[int, Failure]:
    """The status and failure for anything raised while a request is handled in the front."""
    if isinstance(error, HttpError):
        cause = Cause.REFUSED if error.status in (429, 503) else Cause.BAD_INPUT
        return error.status, Failure(cause, str(error), retry_after=error.retry_after)
    if isinstance(error, Failed):
        failure = error.failure
    elif isinstance(error, BadInput | MissingExtra):
        failure = failure_from(error)
    else:
        failure = Failure(Cause.MODEL, "the server could not handle the request", format_error(error))
    return status_of(failure), failure
