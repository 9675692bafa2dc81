"""What the live view is told. Counts are totals, from which the page works out rates."""

from __future__ import annotations

import asyncio
from collections import defaultdict, deque
from time import monotonic
from typing import Any

import numpy as np

from carpool.batching.ticket import Timing

from .. import __version__
from ..models.job import Job
from ..models.served import ServedModel
from .access import SIDECAR_KEY_HEADER
from .service import Service

WINDOW_SECONDS = 5.0
MOST_SAMPLES = 4096
UNWATCHED_SECONDS = 30.0


class LiveState:
    """A histogram's buckets are too wide for percentiles, so latencies are kept while a page is open."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._recent: defaultdict[ServedModel, deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=MOST_SAMPLES)
        )
        self._expiry: asyncio.TimerHandle | None = None

    def read(self) -> dict[str, Any]:
        service, now = self._service, monotonic()
        models, is_sidecar = service.registry.all_versions(), not service.routes
        self._keep_watching()
        for gone in self._recent.keys() - set(models):
            del self._recent[gone]
        state = "ready" if service.ready else "loading" if service.registry.loading else "not ready"
        key_header = SIDECAR_KEY_HEADER if is_sidecar else "x-api-key"
        return {
            "now": now,
            "version": __version__,
            "state": "shutting down" if service.leaving else state,
            "sidecar": is_sidecar,
            "key_header": None if service.access.is_open else key_header,
            "unrouted": dict(service.unrouted.errors),
            "models": [self._describe(model, now) for model in models],
        }

    def _describe(self, model: ServedModel, now: float) -> dict[str, Any]:
        snapshot, sizes = model.batcher.snapshot(), model.meter.batch_size.fold()
        recent = [ended - arrival for arrival, ended in self._recent[model] if ended > now - WINDOW_SECONDS]
        return {
            "name": model.name,
            "version": model.version,
            "ready": model.ready,
            "inputs": [spec.name for spec in model.signature.inputs],
            "workers": snapshot.workers,
            "restarts": model.meter.restarts,
            "statuses": model.meter.statuses(),
            "latency": np.percentile(recent, (50, 95, 99), method="higher").tolist() if recent else None,
            "queued": snapshot.queued + len(model.decoding),
            "max_queue": model.options.max_queue,
            "rows": sizes.sum,
            "calls_by_size": sizes.counts.tolist(),  # Up to 1 row, 2, 4 and so on; the last has the rest.
            "max_batch_size": model.options.max_batch_size,
            "cap": snapshot.cap,
            "call_cost": snapshot.call_cost,
            "row_cost": snapshot.row_cost,
            "curve": snapshot.curve,
        }

    def _note(self, job: Job, status: int, timing: Timing | None) -> None:
        if timing is not None:
            self._recent[job.inference.model].append((job.arrival, timing.ended))

    def _keep_watching(self) -> None:
        if self._expiry is not None:
            self._expiry.cancel()
        self._expiry = asyncio.get_running_loop().call_later(UNWATCHED_SECONDS, self._stop_watching)
        for watchers in self._watcher_lists():
            if self._note not in watchers:
                watchers.append(self._note)

    def _stop_watching(self) -> None:
        for watchers in self._watcher_lists():
            if self._note in watchers:
                watchers.remove(self._note)
        self._recent.clear()

    def _watcher_lists(self) -> list[list[Any]]:
        registry = self._service.registry
        return [model.watchers for model in [*registry.all_versions(), *registry.retiring]]
