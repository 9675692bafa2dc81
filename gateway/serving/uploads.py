"""The files of a load request, kept in a private folder for as long as their model is loaded."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from carpool.handlers.base64_text import decode_base64

from ..config.folder import VERSION_PATTERN
from ..errors import HttpError

MAX_FILES = 1000  # In one request, whose bytes `max_body_bytes` bounds.
MAX_MODELS = 100
MAX_BYTES = 16 << 30  # Of all the models together.

# No part is "." or "..", so a path cannot leave its folder.
_PATH = re.compile(VERSION_PATTERN + r"(/(?!\.\.?(/|\Z))[^/\\\x00-\x1f\ud800-\udfff]{1,255}){1,16}")


class Upload:
    def __init__(self, name: str, files: Mapping[str, Any], others: Collection[Upload]) -> None:
        """`files` holds bytes or base64 by path. `name` must be a checked one."""
        if len(files) > MAX_FILES:
            raise HttpError(413, f"a load request may bring {MAX_FILES} files, not {len(files)}")
        contents = {_checked(path): _content(path, value) for path, value in files.items()}
        self.nbytes = sum(map(len, contents.values()))
        if len(others) >= MAX_MODELS or self.nbytes + sum(other.nbytes for other in others) > MAX_BYTES:
            limit = f"{MAX_MODELS} uploaded models and {MAX_BYTES >> 30} GiB of their files"
            raise HttpError(413, f"the server keeps at most {limit}; unload one first")
        self._private = tempfile.TemporaryDirectory(prefix="carpool-upload-", ignore_cleanup_errors=True)
        self.folder = Path(self._private.name, name)
        for path, content in contents.items():
            try:
                (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / path).write_bytes(content)
            except OSError as error:
                self.remove()
                raise HttpError(400, f"cannot save the file {path[:200]!r}: {error.strerror}") from None

    def remove(self) -> None:
        self._private.cleanup()


def _checked(path: str) -> str:
    if not _PATH.fullmatch(path):
        raise HttpError(
            400, f"a file is named file:VERSION/NAME, as in file:1/model.onnx; got {path[:200]!r}"
        )
    return path


def _content(path: str, value: Any) -> bytes:
    if isinstance(value, bytes):
        return value
    try:
        return decode_base64(value)
    except (TypeError, ValueError):
        raise HttpError(400, f"the file {path[:200]!r} must be base64 text") from None
