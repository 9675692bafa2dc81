"""The user's inputs: files, folders, or JSON typed on the command line."""

from __future__ import annotations

import codecs
import io
import json
import mimetypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carpool.handlers.charsets import as_utf8
from carpool.handlers.errors import BadInput
from carpool.handlers.tables.csv_records import read_records

from .results import BenchError

JSON, CSV, TEXT, NPY = "application/json", "text/csv", "text/plain", "application/x-npy"
MAX_INPUTS = 100_000
MAX_INPUT_BYTES = 1 << 30
_TYPES = {".json": JSON, ".csv": CSV, ".txt": TEXT, ".npy": NPY, ".webp": "image/webp"}


class BenchInput(NamedTuple):
    """The body of one request, as the native route would take it."""

    origin: str
    body: bytes
    content_type: str

    def value(self) -> Any:
        """The input as data to put in another protocol's envelope. A media file stays bytes."""
        try:
            if self.content_type == JSON:
                return json.loads(self.body)
            if self.content_type == TEXT:
                return as_utf8(self.body).decode()
            if self.content_type == NPY:
                return np.load(io.BytesIO(self.body), allow_pickle=False).tolist()
            if self.content_type == CSV:
                return read_records(self.body)
        except (ValueError, EOFError, RecursionError) as error:
            raise BenchError(f"{self.origin} is not valid {self.content_type}: {error}") from None
        return self.body


def from_value(origin: str, value: Any) -> BenchInput:
    return BenchInput(origin, json.dumps(value, separators=(",", ":")).encode(), JSON)


def read_inputs(sources: Sequence[str], each_row: bool) -> list[BenchInput]:
    found: list[BenchInput] = []
    size = 0
    for source in sources:
        for whole in _read(source):
            for item in _rows(whole) if each_row else [whole]:
                found.append(item)
                size += len(item.body)
                if len(found) > MAX_INPUTS or size > MAX_INPUT_BYTES:
                    raise BenchError(
                        f"the inputs come to more than {MAX_INPUTS:,} requests or 1 GiB; give fewer"
                    )
    if sources and not found:
        raise BenchError(f"there are no inputs in {', '.join(sources)}")
    return found


def _read(source: str) -> Iterator[BenchInput]:
    if not os.path.exists(source):
        try:
            json.loads(source)
        except (ValueError, RecursionError):
            raise BenchError(f"--input {source[:80]} is not a file, a folder or valid JSON") from None
        yield BenchInput("--input", os.fsencode(source), JSON)
        return
    root = Path(source)
    for path in _visible_files(root) if root.is_dir() else [root]:
        try:
            with path.open("rb") as file:
                body = file.read(MAX_INPUT_BYTES + 1)
        except OSError as error:
            raise BenchError(f"cannot read {path}: {error.strerror}") from None
        suffix = path.suffix.lower()
        if suffix in (".jsonl", ".ndjson"):
            for number, line in enumerate(body.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
                if line.strip():
                    yield BenchInput(f"{path}, line {number}", line, JSON)
        else:
            guess = _TYPES.get(suffix) or mimetypes.guess_type(path.name)[0]
            yield BenchInput(str(path), body, guess or "application/octet-stream")


def _visible_files(folder: Path) -> list[Path]:
    return sorted(
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def _rows(whole: BenchInput) -> Iterator[BenchInput]:
    if whole.content_type == CSV:
        header, *records = _records(whole) or [""]
        for number, record in enumerate(records, 1):
            yield BenchInput(f"{whole.origin}, row {number}", (header + record).encode(), CSV)
        return
    value = whole.value()
    if whole.content_type == TEXT:
        value = [line.rstrip("\r") for line in value.split("\n") if line.strip()]
    if not isinstance(value, list):
        raise BenchError(
            f"--each-row needs CSV, lines of text, a JSON list or .npy, and {whole.origin} is none"
        )
    for number, row in enumerate(value, 1):
        yield from_value(f"{whole.origin}, row {number}", row)


def _records(whole: BenchInput) -> list[str]:
    """Each CSV record as written, whatever its delimiter. A line break inside quotes ends nothing."""
    try:
        lines = io.StringIO(as_utf8(whole.body).decode(), newline="")
    except BadInput as error:
        raise BenchError(f"{whole.origin} is not valid {CSV}: {error}") from None
    records: list[list[str]] = []
    quoted = False
    for line in lines:
        if quoted:
            records[-1].append(line)
        elif line.strip():
            records.append([line])
        quoted ^= line.count('"') % 2 == 1
    return ["".join(record) for record in records]
