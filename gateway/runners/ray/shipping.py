"""Packs a target's code, and the files beside it, for workers on other machines."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct, structs

from ...config.targets import Target
from ...errors import StartupError

MAX_BYTES = 500 << 20  # Ray takes no package over 512 MiB.
MAX_ENTRIES = 10_000
_NOT_SHIPPED = ("__pycache__", "node_modules")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


class Bundle(Struct, frozen=True):
    folder: Path
    prefix: str = ""  # Of the folder's own entries, only those whose names begin so.


def bundle_of(target: Target) -> Bundle | None:
    """None if the nodes must have the model themselves: an installed module, or one on a hub."""
    if target.kind == "module":
        folder, top = Path(target.workdir or Path.cwd()), target.source.partition(".")[0]
        return Bundle(folder) if (folder / top).is_dir() or (folder / f"{top}.py").is_file() else None
    if target.source.startswith("hf:"):
        return Bundle(folder) if (folder := Path(target.source[3:])).is_absolute() else None
    source = Path(target.source)
    if target.kind == "ready":
        return Bundle(source.parent, source.name)  # Also ONNX weights, as in model.onnx.data.
    within = target.workdir is not None and source.is_relative_to(target.workdir)
    return Bundle(Path(target.workdir or "") if within else source.parent)


def arrived(target: Target, bundle: Bundle | None, folder: str) -> Target:
    """The target as a worker sees it, whose copy of the bundle is in `folder`."""
    source = target.source
    if bundle is not None and target.kind != "module":
        scheme = "hf:" if source.startswith("hf:") else ""
        source = scheme + str(folder / Path(source.removeprefix(scheme)).relative_to(bundle.folder))
    return structs.replace(target, source=source, workdir=folder)


def pack(bundle: Bundle, archive: Path, secrets: Collection[str] = ()) -> None:
    """Write a zip file, without the files that `secrets` names. Limits are checked before any is read."""
    withheld = {os.path.realpath(path) for path in (*secrets, str(archive.parent))}
    files, size = [], 0
    for count, path in enumerate(_entries(bundle.folder, bundle.prefix, withheld), 1):
        if path.is_file():
            files.append(path)
            size += path.stat().st_size
        if count > MAX_ENTRIES or size > MAX_BYTES:
            limit = f"{MAX_BYTES >> 20} MiB" if size > MAX_BYTES else f"{MAX_ENTRIES:,} files and folders"
            raise StartupError(
                f"{bundle.folder} has over {limit} to ship to Ray: give the model a folder of its own, and "
                "have it read large weights from storage that every node can reach"
            )
    with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
        for path in files:
            zipped.write(path, path.relative_to(bundle.folder))


def _entries(folder: Path, prefix: str, withheld: set[str]) -> Iterator[Path]:
    withheld = withheld | {os.path.realpath(folder)}  # A link may lead back here.
    for path in sorted(folder.iterdir()):
        name = path.name
        if not name.startswith(prefix) or name.startswith(".") or name in _NOT_SHIPPED:
            continue
        if os.path.realpath(path) in withheld:
            continue
        yield path
        if path.is_dir() and not any((path / mark).exists() for mark in _ENVIRONMENT_MARKS):
            yield from _entries(path, "", withheld)
