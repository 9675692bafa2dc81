"""What every HTTP protocol is: a way to parse a body, and a way to render a result."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Struct

from carpool.batching.ticket import Failure, Timing
from carpool.handlers.errors import BadInput

from ..models.job import Inference, Terms
from ..models.served import ServedModel

if TYPE_CHECKING:
    from ..models.registry import Registry

JSON = "application/json"
MAX_REQUEST_ID_CHARS = 256

_PRINTABLE = re.compile(r"[\x20-\x7e]*")


class Head(Struct):
    """A request's line and headers."""

    method: str
    path: str  # With its escapes decoded.
    query: str
    headers: dict[str, str]  # Names in lower case; repeated ones joined by commas.


class Reply(Struct, gc=False):
    body: bytes
    content_type: str = JSON
    headers: Sequence[tuple[str, str]] = ()
    status: int = 200


class Protocol(ABC):
    """Made once for each distinct head, then used for every request that has that head.

    So the work on headers goes in `__init__`, and nothing about one request is kept on the object.
    Any method may raise `BadInput` or `HttpError`.
    """

    model: ServedModel | None = None  # If the head names it.
    inline_bytes: int = 64 << 10  # A longer body is parsed on a thread.
    _terms: Terms  # From `read_terms`; nothing else may depend on a request's id or tracing headers.
    priority_in_body = False
    bare = False  # A result that is JSON already is the whole reply.
    error_event = b""  # Lines that go before the data of an error that ends a stream.
    stream_end = b""  # Whole events that follow the last one of a stream that has not failed.

    @abstractmethod
    def __init__(self, registry: Registry, head: Head, place: Mapping[str, str]) -> None:
        """`place` holds the route's path parameters."""

    def relabelled(self, request_id: str | None, headers: Mapping[str, str]) -> Self:
        copy, terms = object.__new__(type(self)), self._terms
        copy.__dict__ = self.__dict__.copy()
        copy._terms = Terms(request_id, terms.timeout, terms.priority, terms.sequence, headers)
        return copy

    @abstractmethod
    def parse(self, body: bytes) -> Inference: ...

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


def error_reply(status: int, message: str) -> Reply:
    text = message.encode(errors="backslashreplace").decode()
    return Reply(msgspec.json.encode({"error": text}), status=status)


def read_terms(headers: Mapping[str, str]) -> Terms:
    request_id, timeout, priority = map(headers.get, ("x-request-id", "x-timeout-ms", "x-priority"))
    if request_id is not None and not is_request_id(request_id):
        raise BadInput(f"x-request-id must be at most {MAX_REQUEST_ID_CHARS} printable ASCII characters")
    if priority is not None and not (priority.isascii() and priority.isdigit() and len(priority) < 10):
        raise BadInput(f"x-priority must be a whole number, 1 being the highest; got {priority[:40]!r}")
    seconds = None if timeout is None else _milliseconds(timeout) / 1000
    return Terms(request_id or None, seconds, int(priority or 0), None, headers)


def is_request_id(text: str) -> bool:
    return len(text) <= MAX_REQUEST_ID_CHARS and _PRINTABLE.fullmatch(text) is not None


def read_flag(headers: Mapping[str, str], name: str, default: bool) -> bool:
    text = headers.get(name)
    if text is None:
        return default
    if text.lower() not in ("true", "false", "1", "0"):
        raise BadInput(f"header {name} must be true or false; got {text[:40]!r}")
    return text.lower() in ("true", "1")


def _milliseconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise BadInput(f"x-timeout-ms must be a number above 0; got {text[:40]!r}")
    return value
