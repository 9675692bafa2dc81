"""The access log and the tracer, as observers of how requests end. With both off, nothing is hooked in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from carpool.handlers.errors import MissingExtra

from ...errors import StartupError
from ...protocols.base import options_for_log
from ...serving.models import Models
from ...serving.request import Ended
from ...wire.http import Head
from .access_log import AccessLog

if TYPE_CHECKING:
    from .tracing import Tracer


class Telemetry:
    def __init__(self, models: Models) -> None:
        options, observers = models.settings.server, models.observers
        self._tracer = _start_tracer(models) if options.otel else None
        self._log = AccessLog(options.log_format == "json") if options.access_log else None
        if self._tracer is not None:
            observers.append(self._tracer.record)
        if self._log is not None:
            observers.append(self._log.add)

    def other_ended(self, head: Head, status: int, arrival: float) -> None:
        """For a request to any route but those of inference. Probes and scrapes are not worth a span."""
        if self._log is not None:
            self._log.add(Ended(options_for_log(head), status, arrival))

    async def stop(self) -> None:
        if self._log is not None:
            self._log.flush()
        if self._tracer is not None:
            await self._tracer.stop()


def _start_tracer(models: Models) -> Tracer:
    try:
        from .tracing import Tracer
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith(("opentelemetry", "google")):
            raise
        raise StartupError(str(MissingExtra("otel", "otel"))) from None
    return Tracer(models)
