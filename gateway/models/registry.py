"""The models that a server holds, and how they are swapped with no request lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress

from ..config.options import ModelOptions, unknown
from ..config.settings import Settings
from ..config.targets import Target
from ..errors import HttpError, StartupError
from ..logs import log
from .decoding import DecodeQueue
from .launching import Launch, Launched, all_or_none
from .meter import Meter
from .served import ServedModel, Watcher, input_limits


class Registry:
    def __init__(self, settings: Settings, in_process: bool = False) -> None:
        """With `in_process`, models run on threads instead of in worker processes."""
        self.settings = settings
        self.limits = input_limits(settings.server)
        self.loading = True
        self.launched: dict[Hashable, Launched] = {}  # By `Target.identity`.
        self.meters: dict[tuple[str, str], Meter] = {}  # By name and version.
        self.on_change: list[Callable[[], None]] = []
        self.watchers: list[Watcher] = []  # Given to every model.
        # For protocols in which only the body names the model.
        defaults = ModelOptions(**settings.overrides)
        self.decoding = DecodeQueue(defaults)
        self.timeout = defaults.timeout_ms / 1000
        self._in_process = in_process
        self._versions: dict[str, dict[str, ServedModel]] = {}  # The default comes last.
        self._retiring: dict[ServedModel, asyncio.Task[None]] = {}
        self._changing = asyncio.Lock()

    def __iter__(self) -> Iterator[ServedModel]:
        """Each model's default version."""
        return (next(reversed(versions.values())) for versions in list(self._versions.values()))

    def all_versions(self) -> list[ServedModel]:
        return [model for versions in self._versions.values() for model in versions.values()]

    def versions(self, name: str) -> list[str]:
        return list(self._versions.get(name, ()))

    def find(self, name: str, version: str | None = None) -> ServedModel:
        versions = self._versions.get(name)
        if versions is None:
            if self.loading:
                raise HttpError(503, "the models are still loading")
            known = ", ".join(list(self._versions)[:20]) or "none"
            raise HttpError(404, f"no model named {name[:100]!r}; this server has: {known}")
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            raise HttpError(
                404, f"model {name!r} has no version {version[:100]!r}; it has: {', '.join(versions)}"
            )
        return versions[version]

    def sole(self) -> ServedModel | None:
        return next(iter(self)) if len(self._versions) == 1 else None

    @property
    def ready(self) -> bool:
        return not self.loading and all(model.ready for model in self.all_versions())

    async def start(self) -> None:
        await self.load(self.settings.targets)
        for name in self.settings.options_by_name:
            if name not in self._versions:
                raise unknown("model", name, self._versions, f"[models.{name}] has no target")
        self.loading = False
        self._changed()

    async def load(self, targets: Iterable[Target], replacing: Iterable[Hashable] = ()) -> None:
        """Start these targets, then swap them in all at once. If one fails, nothing changes.

        Each replaces its own earlier self, and `replacing` names other targets to take out.
        """
        fresh: list[Launched] = []

        async def launch(target: Target) -> None:
            if target.kind == "upstream":
                from ..sidecar.upstream_model import launch_upstream

                fresh.append(await launch_upstream(target, self.settings, self.meter_for))
            else:
                fresh.append(await Launch(target, self.settings, self.meter_for, self._in_process).run())

        async with self._changing:
            wanted = {target.identity: target for target in targets}
            try:
                await all_or_none(map(launch, wanted.values()))
                fresh.sort(key=lambda launched: list(wanted).index(launched.target.identity))
                gone = set(replacing)
                kept = {identity: old for identity, old in self.launched.items() if identity not in gone}
                self._install(kept | {launched.target.identity: launched for launched in fresh})
            except BaseException:
                await asyncio.gather(*(model.stop() for launched in fresh for model in launched.models))
                raise

    async def reload(self, changed: set[str] | None = None) -> None:
        """Load again every target, or those that use the changed files. A broken one keeps its old self."""
        before = {target.identity: target for target in self.settings.targets}
        try:
            self.settings = self.settings.read_again()
        except StartupError as error:
            log.error("not reloaded, so the old version keeps serving: %s", error)
            return
        now = {target.identity: target for target in self.settings.targets}
        dropped = [identity for identity in before if identity not in now]
        added = [target for identity, target in now.items() if identity not in before]
        everything = changed is None or not changed.isdisjoint(self.settings.files)
        steps: list[tuple[list[Target], list[Hashable]]] = [(added, [*dropped])] if added or dropped else []
        for identity, launched in self.launched.items():
            if identity not in dropped and (everything or launched.files & (changed or set())):
                steps.append(([now.get(launched.target.identity, launched.target)], []))
        for targets, replacing in steps:
            try:
                await self.load(targets, replacing)
            except StartupError as error:
                log.error("not reloaded, so the old version keeps serving: %s", error)
                if targets is added:  # So that the next reload sees the same difference, and tries again.
                    self.settings.targets = list(before.values())
            else:
                log.info("reloaded %s", ", ".join(map(str, targets)) or "the configuration")

    async def drain(self) -> None:
        await self.decoding.settled()
        await asyncio.gather(*(model.drain() for model in [*self.all_versions(), *self._retiring]))

    async def stop(self) -> None:
        self.decoding.close()
        await asyncio.gather(*(model.stop() for model in [*self.all_versions(), *self._retiring]))
        await asyncio.gather(*self._retiring.values())

    def meter_for(self, name: str, version: str) -> Meter:
        return self.meters.get((name, version)) or self.meters.setdefault((name, version), Meter())

    def _install(self, launched: dict[Hashable, Launched]) -> None:
        versions: dict[str, dict[str, ServedModel]] = {}
        models = [model for one in launched.values() for model in one.models]
        for model in models:
            if versions.setdefault(model.name, {}).setdefault(model.version, model) is not model:
                raise StartupError(f"two models are named {model.name!r}: rename one, as in NAME=TARGET")
        old = set(self.all_versions())
        self.launched = launched
        self._versions = {
            name: dict(sorted(found.items(), key=_version_order)) for name, found in versions.items()
        }
        for model in set(models) - old:
            model.watchers += self.watchers
        for model in old - set(models):
            self._retiring[model] = asyncio.create_task(self._retire(model))
        self._changed()

    async def _retire(self, model: ServedModel) -> None:
        with suppress(asyncio.CancelledError):
            await self.decoding.settled()
            await model.drain()
        await model.stop()
        del self._retiring[model]

    def _changed(self) -> None:
        for listener in self.on_change:
            listener()


def _version_order(item: tuple[str, ServedModel]) -> list[tuple[int, str]]:
    return [(len(part), part) for part in item[0].split(".")]
