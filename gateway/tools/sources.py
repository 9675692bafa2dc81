"""What `--input` names: files, folders, globs, URLs, inline JSON or standard input."""

from __future__ import annotations

import glob
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec import Struct

from carpool.handlers import media_types
from carpool.handlers.compression import inflate
from carpool.handlers.contract import BodyHints, Decoded
from carpool.handlers.errors import MissingExtra

from ..client.file_types import type_of_file
from ..serving.served import ServedModel

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")
_NAME_CHARS = 60


class Unreadable(Exception):
    """An input cannot be had."""


class Source(Struct):
    name: str  # As the user knows it.
    read: Callable[[], bytes]
    filename: str = ""  # Its ending tells the format.

    def decode(self, model: ServedModel) -> Decoded:
        """Raises `Unreadable`, `BadInput` or `MissingExtra`. It blocks, so call it on a thread."""
        try:
            body = self.read()
        except OSError as error:
            raise Unreadable(error.strerror or str(error)) from None
        filename = self.filename
        if filename.lower().endswith(".gz") and model.signature.inputs[0].kind != "bytes":
            body, filename = inflate(body, "gzip", model.limits), filename[:-3]
        content_type = type_of_file(filename)
        many = model.hints.many and content_type != media_types.TEXT
        decoded = model.decoder.reader(BodyHints(content_type, many, model.hints.orient))(body)
        decoded.nbytes = decoded.nbytes or len(body)
        return decoded


def find_sources(texts: Iterable[str]) -> list[Source]:
    """In order. Where a text names nothing, its source says so when it is read."""
    sources: list[Source] = []
    for text in texts:
        try:
            found = list(_expand(text))
            sources += found or [Source(text, partial(_raise, Unreadable("it holds or matches no file")))]
        except (Unreadable, MissingExtra) as error:
            sources.append(Source(text, partial(_raise, error)))
    return sources


def _expand(text: str) -> Iterator[Source]:
    path = os.path.expanduser(text)
    if text == "-":
        yield Source("-", sys.stdin.buffer.read)
    elif os.path.lexists(path):
        yield from _local(path)
    elif text.lower().startswith(("http://", "https://")):
        # A URL that has escapes is sent as it is, since a signature may cover them.
        yield _remote(_filesystem("http", encoded="%" in text), text, text.partition("#")[0])
    elif text.startswith("s3://"):
        yield from _bucket(text)
    elif _is_json(text):
        yield _inline(text)
    elif matches := glob.glob(path, recursive=True):
        # "**" matches a folder and also each file in it.
        yield from {source.name: source for match in sorted(matches) for source in _local(match)}.values()
    elif text.lstrip().startswith(("{", "[", '"')):
        yield _inline(text)  # The handler says what is wrong with it.
    elif "://" in text:
        raise Unreadable("only http://, https:// and s3:// URLs can be read")
    elif not _is_pattern(text):
        raise Unreadable("no such file or folder, and it is not JSON (text needs its double quotes)")


def _local(path: str) -> Iterator[Source]:
    if not os.path.isdir(path):
        yield Source(path, Path(path).read_bytes, path)
        return
    closed: list[OSError] = []
    for folder, folders, files in os.walk(path, onerror=closed.append):
        folders[:] = sorted(filter(_is_wanted, folders))
        for name in sorted(filter(_is_wanted, files)):
            file = os.path.join(folder, name)
            yield Source(file, Path(file).read_bytes, name)
    for error in closed:
        yield Source(str(error.filename), partial(_raise, error))


def _bucket(url: str) -> Iterator[Source]:
    store = _filesystem("s3")
    if not _is_pattern(url) and _fetch(store.isfile, url):
        keys = [url.removeprefix("s3://")]
    elif _is_pattern(url):
        found = _fetch(partial(store.glob, detail=True), url)
        keys = [key for key, details in found.items() if details["type"] == "file"]
    else:
        keys = [key for key in _fetch(store.find, url) if _is_wanted(key.rpartition("/")[2])]
    for key in sorted(keys):
        yield Source(f"s3://{key}", partial(_fetch, store.cat_file, key), key)


def _remote(store: Any, name: str, url: str) -> Source:
    return Source(name, partial(_fetch, store.cat_file, url), _fetch(urlsplit, url).path)


def _filesystem(protocol: str, **options: Any) -> Any:
    try:
        import fsspec

        return fsspec.filesystem(protocol, **options)
    except ImportError:
        raise MissingExtra(f"Reading {protocol} URLs", "remote") from None


def _fetch(call: Callable[[str], Any], url: str) -> Any:
    try:
        return call(url)
    except FileNotFoundError:
        raise Unreadable("not found") from None
    except Exception as error:  # Each store's library has errors of its own.
        raise Unreadable(str(error) or type(error).__name__) from None


def _inline(text: str) -> Source:
    name = text if len(text) <= _NAME_CHARS else f"{text[: _NAME_CHARS - 3]}..."
    return Source(name, partial(os.fsencode, text), "inline.json")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _is_pattern(text: str) -> bool:
    return any(mark in text for mark in "*?[")


def _is_wanted(name: str) -> bool:
    return bool(name) and not name.startswith(".") and name.lower() not in _CLUTTER


def _raise(error: Exception) -> bytes:
    raise error
