"""How an HTTP request is served, the same on both lanes: parse, queue, render."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Mapping
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from carpool.batching.ticket import Cause, Failure
from carpool.handlers.compression import inflate
from carpool.handlers.errors import BadInput, MissingExtra

from ..errors import Failed, HttpError
from ..models.failures import failure_from, format_error, status_of
from ..models.job import CALLER_LEFT, Inference, for_caller, submit
from ..models.served import ServedModel
from ..protocols.base import Head, Protocol, is_request_id, read_terms
from .cors import cors_headers
from .jobs import BareJob, Caller, EventJob, HttpJob, header_lines

if TYPE_CHECKING:
    from .service import Service


class Plan:
    """Everything that follows from a request's head alone. Requests with equal heads share one."""

    def __init__(self, service: Service, head: Head, kind: type[Protocol], place: Mapping[str, str]) -> None:
        self.head = head
        self.length = -1  # Of the body, once the express lane has remembered this plan.
        self.refusal: tuple[int, Failure] | None = None  # Set if the head alone settles the answer.
        self.render_error = kind.render_error
        self._service = service
        self._model: ServedModel | None = None
        self._encoding = head.headers.get("content-encoding", "identity").lower()
        self._cors_lines = header_lines(
            cors_headers(service.options.cors_origins, head.headers.get("origin"))
        )
        request_id = head.headers.get("x-request-id")
        self._echo(request_id if request_id and is_request_id(request_id) else None)
        try:
            self._bind(head, kind, place)
        except Exception as error:
            self.refusal = explain(error)

    def _bind(self, head: Head, kind: type[Protocol], place: Mapping[str, str]) -> None:
        service, registry = self._service, self._service.registry
        self._allowance = service.access.identify(head.headers)
        if registry.versions(place.get("name", "")):  # So that a refusal is counted under its model.
            self._model = registry.find(place["name"])
        if service.closed:
            raise HttpError(503, "the server is shutting down")
        self.protocol = protocol = kind(registry, head, place)
        self._model = model = protocol.model
        terms = read_terms(head.headers)
        # A protocol whose bodies can carry a priority is refused early only if even the highest would be.
        self._priority = terms.priority or int(kind.priority_in_body)
        self._timeout = min(terms.timeout or math.inf, registry.timeout if model is None else model.timeout)
        self._job = BareJob if protocol.bare else HttpJob
        self._inline_bytes = protocol.inline_bytes if self._encoding == "identity" else -1

    def _echo(self, request_id: str | None) -> None:
        self._request_id, self.headers = request_id, self._cors_lines
        if request_id:
            self.headers += b"x-request-id: %b\r\n" % request_id.encode()

    @property
    def can_be_relabelled(self) -> bool:
        # A sidecar's plan forwards the labels it was made with.
        return type(self) is Plan and self.refusal is None

    def relabelled(self, labels: dict[str, str]) -> Plan:
        """A copy for a request that differs only in these headers, which name or trace it."""
        plan, head = object.__new__(Plan), self.head
        plan.__dict__ = self.__dict__.copy()
        plan.head = Head(head.method, head.path, head.query, head.headers | labels)
        plan._echo(labels.get("x-request-id", self._request_id))
        plan.protocol = self.protocol.relabelled(plan._request_id, plan.head.headers)
        return plan

    def start(self, body: bytes, caller: Caller) -> None:
        """The caller is sent exactly one reply, perhaps before this returns."""
        if self.refusal is not None:
            return self.turn_away(*self.refusal, caller)
        arrival, model = monotonic(), self._model
        try:
            if self._allowance is not None:
                self._allowance.spend()
            # Under overload most requests are refused, so that must cost less than decoding them.
            if model is not None and model.batcher.overloaded:
                refusal = model.batcher.refusal(arrival, arrival + self._timeout, len(body), self._priority)
                if refusal is not None:
                    return self.turn_away(status_of(refusal), refusal, caller)
            if len(body) > self._inline_bytes:
                caller.pending = asyncio.create_task(self._start_slowly(body, arrival, caller))
                return None
            inference = self.protocol.parse(body)
            kind = EventJob if inference.streams else self._job
            job = submit(kind, inference, arrival, len(body), (self, caller))
        except Exception as error:
            return self.turn_away(*explain(error), caller)
        if job.receiver is not None:
            caller.pending = job
        return None

    def turn_away(self, status: int, failure: Failure, caller: Caller) -> None:
        """Answer a request that never became a job."""
        self._count(status)
        self.send_error(status, for_caller(failure, "the server", self._request_id), caller)

    def send_error(self, status: int, failure: Failure, caller: Caller) -> None:
        caller.send(self.render_error(status, failure), self.headers + advice(status, failure.retry_after))

    def _count(self, status: int, arrival: float | None = None) -> None:
        self._service.count_refusal(self.head, self._model, status, arrival)

    async def _start_slowly(self, body: bytes, arrival: float, caller: Caller) -> None:
        queue = self._service.registry.decoding if self._model is None else self._model.decoding
        try:
            work, deadline = partial(self._parse, body), arrival + self._timeout
            inference, size = await queue.run(work, len(body), deadline, self._priority)
            kind = EventJob if inference.streams else self._job
            job = submit(kind, inference, arrival, size, (self, caller))
        except asyncio.CancelledError:
            self._count(CALLER_LEFT)
            raise
        except Exception as error:
            return self.turn_away(*explain(error), caller)
        if job.receiver is not None:
            caller.pending = job
        return None

    def _parse(self, body: bytes) -> tuple[Inference, int]:
        if self._encoding != "identity":
            body = inflate(body, self._encoding, self._service.registry.limits)
        return self.protocol.parse(body), len(body)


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
