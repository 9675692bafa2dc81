"""The sidecar's registry: a queue for each model that the upstream has been seen to have."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from carpool.handlers.contract import InputSpec

from ..config.options import ModelOptions
from ..config.settings import Settings
from ..model.signature import Signature
from ..runners.upstream.slots import DEFAULT_WORKERS, Slots
from ..runners.upstream.upstream import Upstream
from ..runners.upstream.upstream_state import remember
from ..serving.registry import Registry
from ..serving.served import ServedModel
from .head_start import HeadStart
from .headers import SharedHeaders
from .merging import Merger, RouteState
from .routes import Routes

MOST_QUEUES = 64
LONGEST_NAME = 128
OTHERS = ("(other)", "")

_ANY_BODY = Signature(inputs=(InputSpec("body", "json"),))


class Queues(Registry):
    """Names are callers' text. One shares the `OTHERS` queue until the upstream has answered 200 for it."""

    def __init__(
        self, settings: Settings, upstream: Upstream, routes: Routes, ignored_headers: frozenset[str]
    ) -> None:
        super().__init__(settings)
        self.upstream, self.routes = upstream, routes
        self.shared_headers = SharedHeaders(ignored_headers)
        self._options = ModelOptions(**{"workers": DEFAULT_WORKERS, **settings.overrides})
        self.head_start = HeadStart(upstream, self._options)
        self._queues: dict[tuple[str, str], ServedModel] = {}
        self._route_states: dict[Hashable, RouteState] = {}
        self._open = True

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self.all_versions())

    def all_versions(self) -> list[ServedModel]:
        return list(self._queues.values())

    @property
    def ready(self) -> bool:
        return not self.loading and self.upstream.ready

    def queue_for(self, label: tuple[str, str]) -> ServedModel:
        return self._queues.get(label) or self._queues.get(OTHERS) or self._add(OTHERS)

    def confirm(self, label: tuple[str, str]) -> None:
        has_room = self._open and len(self._queues) < MOST_QUEUES
        if label not in self._queues and has_room and max(map(len, label)) <= LONGEST_NAME:
            self._add(label)

    def route_state(self, route: Hashable) -> RouteState:
        return self._route_states.get(route) or remember(self._route_states, route, RouteState())

    async def stop(self) -> None:
        self._open = False
        await super().stop()

    def _add(self, label: tuple[str, str]) -> ServedModel:
        model = ServedModel(label[0], self._options, _ANY_BODY, self.limits, self.meter_for(*label))
        model.version = label[1]
        model.workers = Slots(
            model.name,
            self._options,
            model.batcher,
            self.upstream,
            Merger(self.limits),
            self.settings.server.max_body_bytes,
        )
        model.watchers += self.watchers
        self._queues[label] = model
        return model
