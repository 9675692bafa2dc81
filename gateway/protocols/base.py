"""What every HTTP protocol is: a way to parse a body, and a way to render a result."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from carpool.batching.ticket import Failure, Timing
from carpool.handlers.errors import BadInput

from ..serving.job import Inference, RequestOptions
from ..serving.served import ServedModel
from ..wire.http import Headers, Reply, error_reply

if TYPE_CHECKING:
    from ..serving.registry import Registry

MAX_REQUEST_ID_CHARS = 256

_PRINTABLE = re.compile(r"[\x20-\x7e]*")


class Ended(Struct, gc=False):
    """How a request ended."""

    method: str
    path: str
    headers: Headers
    client: str | None
    status: int
    model: ServedModel | None = None
    arrival: float | None = None  # Unknown for one that was turned away before it could be queued.
    request_id: str | None = None
    rows: int | None = None
    timing: Timing | None = None  # Of the call that answered it.
    trace_id: str | None = None


class Protocol(ABC):
    """Made once for a path and the headers in `reads`, then used for every request that agrees in those.

    So the work on headers goes in `__init__`, and nothing about one request is kept on the object.
    Any method may raise `BadInput` or `HttpError`.
    """

    reads: tuple[str, ...] = ()  # The request headers that `__init__` looks at.
    model: ServedModel | None = None  # If the head names it.
    inline_bytes: int = 64 << 10  # A longer body is parsed on a thread.
    priority_in_body = False
    bare = False  # A result that is JSON already is the whole reply.
    error_event = b""  # Lines that go before the data of an error that ends a stream.
    stream_end = b""  # Whole events that follow the last one of a stream that has not failed.

    @abstractmethod
    def __init__(self, registry: Registry, headers: Mapping[str, str], place: Mapping[str, str]) -> None:
        """`place` holds the route's path parameters."""

    @abstractmethod
    def parse(self, body: bytes, options: RequestOptions) -> Inference: ...

    @abstractmethod
    def render(self, inference: Inference, result: Any) -> Reply: ...

    def render_with(
        self, inference: Inference, result: Any, timing: Timing, headers: dict[str, str] | None
    ) -> Reply:
        """For a protocol that needs the call's timing, or takes some of the model's response headers out."""
        return self.render(inference, result)

    def render_event(self, inference: Inference, chunk: Any) -> bytes | None:
        """A server-sent event's data, for an inference that streams. None holds the event back."""
        return self.render(inference, chunk).body

    def render_last_event(self, inference: Inference) -> bytes | None:
        return None

    @staticmethod
    def render_error(status: int, failure: Failure) -> Reply:
        return error_reply(status, failure.message)


class Route:
    """A POST path, such as `/v1/models/{name}:predict`, and the protocol that answers it."""

    def __init__(self, path: str, protocol: type[Protocol]) -> None:
        self.path = path
        self.protocol = protocol
        self.pattern = re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^/]+)", re.escape(path)))


def read_options(
    headers: Headers, query: str = "", path: str = "", client: str | None = None
) -> RequestOptions:
    request_id, timeout, priority = map(headers.get, ("x-request-id", "x-timeout-ms", "x-priority"))
    if request_id is not None and not is_request_id(request_id):
        raise BadInput(f"x-request-id must be at most {MAX_REQUEST_ID_CHARS} printable ASCII characters")
    level = 0 if priority is None else read_priority(priority)
    seconds = None if timeout is None else read_timeout(timeout)
    return RequestOptions(request_id or None, seconds, level, None, headers, query, path, client)


def given_id(headers: Headers) -> str | None:
    given = headers.get("x-request-id")
    return given if given and is_request_id(given) else None


def read_priority(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise BadInput(f"x-priority must be a whole number, 1 being the highest; got {text[:40]!r}")
    return int(text)


def is_request_id(text: str) -> bool:
    return len(text) <= MAX_REQUEST_ID_CHARS and _PRINTABLE.fullmatch(text) is not None


def read_flag(headers: Mapping[str, str], name: str, default: bool) -> bool:
    text = headers.get(name)
    if text is None:
        return default
    if text.lower() not in ("true", "false", "1", "0"):
        raise BadInput(f"header {name} must be true or false; got {text[:40]!r}")
    return text.lower() in ("true", "1")


def read_timeout(text: str) -> float:
    """In seconds."""
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise BadInput(f"x-timeout-ms must be a number above 0; got {text[:40]!r}")
    return value / 1000
