"""A model in service: its signature, its queue and its workers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from carpool.batching.batcher import Batcher
from carpool.batching.limits import Limits
from carpool.batching.ticket import Cause, Failure, Timing
from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.inputs import decoder_for

from ..config.options import ModelOptions, ServerOptions
from ..model.signature import Signature
from ..runners.pool import Workers
from .decoding import DecodeQueue
from .meter import Meter
from .parameters import Parameters

if TYPE_CHECKING:
    from .job import Job

# Told of each request's end: its job, its status and, with a 200, the call that served it.
Watcher = Callable[["Job", int, Timing | None], None]


class ServedModel:
    workers: Workers

    def __init__(
        self, name: str, options: ModelOptions, signature: Signature, limits: InputLimits, meter: Meter
    ) -> None:
        self.name = name
        self.version = str(options.version)
        self.options = options
        self.signature = signature
        self.limits = limits
        self.meter = meter
        self.timeout = options.timeout_ms / 1000
        self.hints = BodyHints(many=options.batch_input, orient=options.orient)
        self.decoder = decoder_for(signature.inputs, limits)
        self.parameters = Parameters(signature.parameters, signature.any_parameter)
        self.wants_context = signature.context is not None
        self.batcher = Batcher(batch_limits(options), meter.on_call)
        self.decoding = DecodeQueue(options, self.batcher)
        self.watchers: list[Watcher] = []
        self.finishing: set[asyncio.Task[None]] = set()  # Large results that are being put together.

    @property
    def ready(self) -> bool:
        return self.workers.ready

    async def drain(self) -> None:
        """Wait until every accepted request has its answer."""
        await self.decoding.settled()
        await self.batcher.drain()
        if self.finishing:
            await asyncio.wait(set(self.finishing))

    async def stop(self) -> None:
        self.batcher.close(Failure(Cause.REFUSED, f"model {self.name!r} has stopped", retry_after=1.0))
        self.decoding.close()
        await self.workers.stop()


def batch_limits(options: ModelOptions) -> Limits:
    def seconds(milliseconds: float | None) -> float | None:
        return None if milliseconds is None else milliseconds / 1000

    return Limits(
        max_batch_size=options.max_batch_size,
        max_padded_size=options.max_padded_size,
        max_queue=options.max_queue,
        max_queue_bytes=options.max_queue_bytes,
        target_latency=seconds(options.target_latency_ms),
        max_wait=seconds(options.max_wait_ms),
        call_timeout=(options.call_timeout_ms or options.timeout_ms) / 1000,
        isolate=options.isolate,
    )


def input_limits(options: ServerOptions) -> InputLimits:
    return InputLimits(**{name: getattr(options, name) for name in InputLimits.__struct_fields__})
