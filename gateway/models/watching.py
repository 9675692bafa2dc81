"""Reloads a model when its files change."""

from __future__ import annotations

import asyncio
import os

from ..config.folder import watched_paths
from .registry import Registry

_POLL_SECONDS = 0.25

Stamp = tuple[int, int, int] | None


async def watch(registry: Registry) -> None:
    """Polls, since there are few files, and events are not delivered on many mounted volumes."""
    loaded = previous = _stamps(registry)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        current = _stamps(registry)
        changed = {path for path, stamp in current.items() if loaded.setdefault(path, stamp) != stamp}
        if changed and current == previous:  # A file that is still being written keeps changing.
            loaded = dict(current)
            await registry.reload(changed)
        previous = current


def _stamps(registry: Registry) -> dict[str, Stamp]:
    paths = set(registry.settings.files).union(*(launched.files for launched in registry.launched.values()))
    paths.update(str(path) for folder in registry.settings.folders for path in watched_paths(folder))
    return {path: _stamp(path) for path in paths}


def _stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size
