"""Tells the access log and the tracer how each request ended. With both off, nothing is hooked in."""

from __future__ import annotations

import json
import logging
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from carpool.batching.ticket import Timing
from carpool.handlers.errors import MissingExtra

from ..errors import StartupError
from ..logs import log, with_fields
from ..models.job import Job
from ..models.served import ServedModel
from ..protocols.base import Head, is_request_id

if TYPE_CHECKING:
    from .service import Service
    from .tracing import Tracer

GRPC = "gRPC"  # The method in the head of a gRPC request, which has no path.
LONGEST_PATH = 256

# With a level of its own, since a log that was asked for must show whatever the server's level is.
_access = log.getChild("access")
_access.setLevel(logging.INFO)


class Ended(Struct, gc=False):
    head: Head
    status: int
    model: ServedModel | None = None
    arrival: float | None = None  # Unknown for one that was turned away before it could be queued.
    request_id: str | None = None
    rows: int | None = None
    timing: Timing | None = None  # Of the call that answered it.


class Observer:
    def __init__(self, service: Service) -> None:
        self._logs = service.options.access_log
        self._as_json = service.options.log_format == "json"
        self._tracer = _start_tracer() if service.options.otel else None
        if self._logs or self._tracer is not None:
            service.registry.watchers.append(self._job_ended)
            service.refusal_watchers.append(self._turned_away)

    def other_ended(self, head: Head, status: int, arrival: float | None) -> None:
        """For a request to any route but those of inference. Probes and scrapes are not worth a span."""
        _log_access(Ended(head, status, None, arrival, _given_id(head)), None, self._as_json)

    async def stop(self) -> None:
        if self._tracer is not None:
            await self._tracer.stop()

    def _job_ended(self, job: Job, status: int, timing: Timing | None) -> None:
        terms, receiver = job.inference.terms, job.receiver
        head = receiver[0].head if type(receiver) is tuple else Head(GRPC, "", "", dict(terms.headers))
        self._tell(Ended(head, status, job.inference.model, job.arrival, terms.id, job.rows, timing))

    def _turned_away(
        self, head: Head, model: ServedModel | None, status: int, arrival: float | None = None
    ) -> None:
        self._tell(Ended(head, status, model, arrival, _given_id(head)))

    def _tell(self, ended: Ended) -> None:
        trace_id = None if self._tracer is None else self._tracer.record(ended)
        if self._logs:
            _log_access(ended, trace_id, self._as_json)


def _start_tracer() -> Tracer:
    try:
        from .tracing import Tracer
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(("opentelemetry", "google")):
            raise
        raise StartupError(str(MissingExtra("otel", "otel"))) from None
    return Tracer()


def _given_id(head: Head) -> str | None:
    given = head.headers.get("x-request-id")
    return given if given and is_request_id(given) else None


def _log_access(ended: Ended, trace_id: str | None, as_json: bool) -> None:
    head, model, timing, arrival = ended.head, ended.model, ended.timing, ended.arrival
    fields: dict[str, Any] = {"method": head.method, "path": head.path[:LONGEST_PATH], "status": ended.status}
    if arrival is not None:
        fields["duration_ms"] = _milliseconds(monotonic() - arrival)
    if model is not None:
        fields |= {"model": model.name, "version": model.version, "rows": ended.rows}
    if timing is not None and arrival is not None:
        fields["batch_size"] = timing.rows
        fields["queue_ms"] = _milliseconds(timing.started - arrival)
        fields["model_ms"] = _milliseconds(timing.ended - timing.started)
    fields |= {"request_id": ended.request_id, "trace_id": trace_id}
    fields = {name: value for name, value in fields.items() if value is not None and value != ""}
    message = "request" if as_json else " ".join(map(_pair, fields.items()))
    # The record is made directly, since `info` would search the stack for its caller.
    extra = with_fields(fields)
    _access.handle(_access.makeRecord(_access.name, logging.INFO, "", 0, message, (), None, extra=extra))


def _pair(field: tuple[str, Any]) -> str:
    name, value = field
    return f"{name}={json.dumps(value) if type(value) is str else value}"


def _milliseconds(seconds: float) -> float:
    return round(seconds * 1000, 3)
