"""One server's state, shared by its lanes: its models, its routes, and whether it is shutting down."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from ..errors import StartupError
from ..logs import log
from ..protocols.base import Protocol, Route
from ..serving.meter import Meter
from ..serving.registry import Registry
from ..serving.served import ServedModel
from ..serving.watching import watch
from ..wire.http import Head
from .access import Access
from .http.plan import Plan, PlanHeaders, PlannedRequest
from .telemetry.observing import Observer

MOST_PLANS = 1024
LONGEST_PLAN_KEY = 2048


class Service:
    plan_type = Plan

    def __init__(self, registry: Registry, routes: Sequence[Route]) -> None:
        self.registry = registry
        self.routes = routes
        self.options = registry.settings.server
        self.access = Access(self.options)
        # Told of each inference request that never is a job; `Registry.watchers` hear of the rest.
        self.refusal_watchers: list[Callable[..., None]] = []
        self.observer = Observer(self)
        self.unrouted = Meter()  # For requests that reached no model.
        self._plans: dict[Hashable, Plan] = {}
        self.on_stale_plans: list[Callable[[], None]] = [self._plans.clear]
        self.generation = 0  # A plan from an earlier one is stale.
        self.leaving = False  # Readiness has dropped.
        self.closed = False  # New requests are refused.
        self._chores: set[asyncio.Task[None]] = set()
        registry.on_change.append(self.forget_plans)

    @property
    def ready(self) -> bool:
        return not self.leaving and self.registry.ready

    def route(self, head: Head) -> tuple[type[Protocol], dict[str, str]] | None:
        """The protocol and path parameters, if the request is for an inference route."""
        if head.method == "POST":
            for route in self.routes:
                if match := route.pattern.fullmatch(head.path):
                    return route.protocol, match.groupdict()
        return None

    @cached_property
    def plan_headers(self) -> tuple[str, ...]:
        """The only headers that a plan can turn on."""
        origin = ("origin",) if self.options.cors_origins else ()
        read = (name for route in self.routes for name in route.protocol.reads)
        return tuple(dict.fromkeys(["content-encoding", *origin, *read]))

    def plan_for(self, head: Head) -> Plan | None:
        """None if the request is not for an inference route."""
        found = self.route(head)
        if found is None:
            return None
        values = {name: head.headers.get(name) for name in self.plan_headers}
        key = (head.path, *values.values())
        plan = self._plans.get(key)
        if plan is None:
            plan = self.plan_type(self, head.path, PlanHeaders(values), *found)
            if len(self._plans) >= MOST_PLANS:
                self._plans.clear()
            if sum(map(len, filter(None, key))) <= LONGEST_PLAN_KEY:
                self._plans[key] = plan
        return plan

    def plan(self, head: Head) -> PlannedRequest | None:
        plan = self.plan_for(head)
        return None if plan is None else plan.prepare(head)

    def plan_again(self, head: Head, request: PlannedRequest) -> PlannedRequest:
        """For a request whose body has come: models or keys may have changed meanwhile."""
        if request.plan.generation == self.generation:
            return request
        return self.plan(head) or request

    def count_refusal(
        self, head: Head, model: ServedModel | None, status: int, arrival: float | None = None
    ) -> None:
        """For an inference request that ends without having been a job."""
        (self.unrouted if model is None else model.meter).errors[status] += 1
        for watcher in self.refusal_watchers:
            watcher(head, model, status, arrival)

    def forget_plans(self) -> None:
        self.generation += 1
        for forget in self.on_stale_plans:
            forget()

    async def start(self) -> None:
        try:
            await self.registry.start()
        except BaseException:
            await self.registry.stop()
            raise
        if self.options.reload:
            self.spawn(watch(self.registry))

    def reload(self) -> None:
        try:
            self.access.read_keys()
        except StartupError as error:
            log.error("the old keys stay in force: %s", error)
        self.forget_plans()
        self._reload_models()

    def _reload_models(self) -> None:
        if not self.registry.loading and not self.leaving:
            self.spawn(self.registry.reload())

    def spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        """Run something in the background, until it ends or the service does."""
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)

    async def drain(self) -> None:
        """Refuse new requests, and give accepted ones the grace period to finish."""
        self.leaving = self.closed = True
        self.forget_plans()
        try:
            async with asyncio.timeout(self.options.grace_ms / 1000):
                await asyncio.sleep(0)  # Lets a decode that was only just accepted join its queue.
                await self.registry.drain()
        except TimeoutError:
            log.warning("the grace period (grace_ms) ended with work unfinished")

    async def stop(self) -> None:
        for chore in list(self._chores):
            chore.cancel()
            with suppress(asyncio.CancelledError):
                await chore
        await self.registry.stop()
        await self.observer.stop()
