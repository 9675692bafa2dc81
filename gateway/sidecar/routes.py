"""Which requests the sidecar tries to merge."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec import Struct

from ..errors import StartupError
from ..wire.http import Head, Headers
from ..wire.native import BATCH_HEADER
from ..wire.routes import ROUTE_PATTERNS, ProtocolName
from .dialects import Dialect, Embeddings, Invocations, ListRoute, Predict
from .open_inference import OpenInference

OWN_PREFIX = "/_carpool"

_DIALECTS: dict[ProtocolName, Dialect] = {
    "tfserving": Predict(),
    "v2": OpenInference(),
    "mlflow": Invocations(),
    "openai": Embeddings(),
}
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
            or _lower(headers, BATCH_HEADER, "true") != "true"
        ):
            return None
        if path in self.custom:
            return Destination(self.custom[path], path)
        for protocol, pattern in ROUTE_PATTERNS.items():
            if match := pattern.match(path):
                found = match.groupdict()
                return Destination(_DIALECTS[protocol], found.get("name", path), found.get("version") or "")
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
