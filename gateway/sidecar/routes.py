"""Which requests the sidecar tries to merge."""

from __future__ import annotations

import re
from collections.abc import Iterable

from msgspec import Struct

from ..errors import StartupError
from ..models.job import Headers
from ..protocols.base import Head
from .dialects import Dialect, Embeddings, Invocations, ListRoute, Predict
from .open_inference import OpenInference

OWN_PREFIX = "/_carpool"

_MODEL = r"/models/(?P<name>[^/]+?)(?:/(?:versions|labels)/(?P<version>[^/]+?))?"
KNOWN: list[tuple[re.Pattern[str], Dialect]] = [
    (re.compile(f"/v1{_MODEL}:predict$"), Predict()),
    (re.compile(f"/v2{_MODEL}/infer$"), OpenInference()),
    (re.compile("/invocations$"), Invocations()),
    (re.compile("/v1/embeddings$"), Embeddings()),
]
_CODINGS = ("identity", "gzip", "deflate")
_NEVER_JSON = ("multipart/", "image/", "audio/", "video/", "text/csv", "application/vnd.apache.")


class Destination(Struct, frozen=True):
    dialect: Dialect
    name: str
    version: str = ""


class Routes:
    def __init__(self, batch_routes: Iterable[str]) -> None:
        self.custom = dict(map(_parse_batch_route, batch_routes))

    def find(self, head: Head) -> Destination | None:
        path, headers = head.path, head.headers
        content_type = _lower(headers, "content-type", "")
        if (
            head.method != "POST"
            or not head.query.isascii()
            or content_type.startswith(_NEVER_JSON)
            or ("charset" in content_type and "utf-8" not in content_type)
            or _lower(headers, "content-encoding", "identity") not in _CODINGS
            or _lower(headers, "accept", "").startswith("text/event-stream")
            or _lower(headers, "bentoml-is-batch-request", "true") != "true"
        ):
            return None
        if path in self.custom:
            return Destination(self.custom[path], path)
        for pattern, dialect in KNOWN:
            if match := pattern.match(path):
                found = match.groupdict()
                return Destination(dialect, found.get("name", path), found.get("version") or "")
        return None


def _lower(headers: Headers, name: str, default: str) -> str:
    value = headers.get(name)
    return default if value is None else value.lower()


def is_own(path: str) -> bool:
    return path == OWN_PREFIX or path.startswith(OWN_PREFIX + "/")


def _parse_batch_route(text: str) -> tuple[str, Dialect]:
    path, *fields = (word.strip() for word in text.split(","))
    if not path.startswith("/") or "?" in path or len(fields) > 2:
        raise StartupError(
            f"--batch-route cannot be {text!r}: write PATH or PATH,REQUEST_FIELD,RESPONSE_FIELD, "
            "as in /classify,texts,labels"
        )
    if is_own(path):
        raise StartupError(f"--batch-route cannot be {path!r}: {OWN_PREFIX}/ is the sidecar's own")
    return path, ListRoute(*fields)
