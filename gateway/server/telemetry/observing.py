"""Tells the access log and the tracer how each request ended. With both off, nothing is hooked in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from carpool.batching.ticket import Timing
from carpool.handlers.errors import MissingExtra

from ...errors import StartupError
from ...protocols.base import Ended, given_id
from ...serving.job import Job
from ...serving.served import ServedModel
from ...wire.http import Head
from .access_log import AccessLog

if TYPE_CHECKING:
    from ..service import Service
    from .tracing import Tracer

GRPC = "gRPC"  # The method in the head of a gRPC request, which has no path.


class Observer:
    def __init__(self, service: Service) -> None:
        options = service.options
        self._log = AccessLog(options.log_format == "json") if options.access_log else None
        self._tracer = _start_tracer() if options.otel else None
        if self._log is not None or self._tracer is not None:
            service.registry.watchers.append(self._job_ended)
            service.refusal_watchers.append(self._turned_away)

    def other_ended(self, head: Head, status: int, arrival: float | None) -> None:
        """For a request to any route but those of inference. Probes and scrapes are not worth a span."""
        if self._log is not None:
            self._log.add(_ended(head, None, status, arrival))

    async def stop(self) -> None:
        if self._log is not None:
            self._log.flush()
        if self._tracer is not None:
            await self._tracer.stop()

    def _job_ended(self, job: Job, status: int, timing: Timing | None) -> None:
        options, model = job.inference.options, job.inference.model
        method, path, headers = "POST" if options.path else GRPC, options.path, options.headers
        ended = Ended(
            method, path, headers, options.client, status, model, job.arrival, options.id, job.rows, timing
        )
        if self._tracer is not None:
            ended.trace_id = self._tracer.record(ended)
        if self._log is not None:
            self._log.add(ended)

    def _turned_away(
        self, head: Head, model: ServedModel | None, status: int, arrival: float | None = None
    ) -> None:
        ended = _ended(head, model, status, arrival)
        if self._tracer is not None:
            ended.trace_id = self._tracer.record(ended)
        if self._log is not None:
            self._log.add(ended)


def _ended(head: Head, model: ServedModel | None, status: int, arrival: float | None) -> Ended:
    return Ended(
        head.method, head.path, head.headers, head.client, status, model, arrival, given_id(head.headers)
    )


def _start_tracer() -> Tracer:
    try:
        from .tracing import Tracer
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(("opentelemetry", "google")):
            raise
        raise StartupError(str(MissingExtra("otel", "otel"))) from None
    return Tracer()
