"""Which headers cross the sidecar, and which of them keep requests from sharing a call."""

from __future__ import annotations

import re
from collections.abc import Iterable

from ..runners.upstream.link import Fields
from ..server.access import SIDECAR_KEY_HEADER
from ..server.http.scanner import RawHeaders, any_case
from ..wire.http import Headers, header_lines
from ..wire.v2.tensors import JSON_LENGTH

_MOST_REMEMBERED = 1024
_LONGEST_REMEMBERED = 4096

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "http2-settings"}
)
NOT_FORWARDED = frozenset({"host", "content-length", "expect", SIDECAR_KEY_HEADER})
# Bodies that may be merged are read here, so they travel plain in both directions.
_NOT_SENT_PLAIN = NOT_FORWARDED | {"content-encoding", "accept-encoding"}
NOT_RETURNED = frozenset({"content-length", "date"})

# They name or trace one request. Any header that is not listed may be a credential or a parameter.
_PER_REQUEST = frozenset(
    {"x-request-id", "request-id", "x-correlation-id", "x-client-request-id", "x-ms-client-request-id"}
    | {"traceparent", "tracestate", "b3", "x-amzn-trace-id", "x-cloud-trace-context", "sentry-trace"}
    | {"uber-trace-id", "user-agent", "date", "x-request-start", "x-timeout-ms", "x-priority"}
    | {"x-envoy-attempt-count", "x-envoy-expected-rq-timeout-ms", JSON_LENGTH}
)
_PER_REQUEST_FAMILIES = ("x-b3-", "x-datadog-", "x-stainless-")

# In a reply to a merged call, they describe that call or its body, or would give callers one session.
OF_THE_WHOLE_REPLY = frozenset(
    {"etag", "digest", "content-digest", "repr-digest", "content-md5", "content-encoding", "set-cookie"}
    | {"x-request-id", "ce-id", "ce-requestid", JSON_LENGTH}
)


def end_to_end(fields: Iterable[tuple[str, str]], without: frozenset[str]) -> Fields:
    fields = list(fields)
    named = {
        word.strip() for name, value in fields if name == "connection" for word in value.lower().split(",")
    }
    return [
        field for field in fields if not (field[0] in _HOP_BY_HOP or field[0] in without or field[0] in named)
    ]


def forwarded(headers: Headers) -> Fields:
    """The headers of a request that could have been merged, as they go upstream when it is alone."""
    return end_to_end(headers.items(), _NOT_SENT_PLAIN)


class SharedHeaders:
    """Finds the headers that every request in a call must have in common, and which the call then carries."""

    def __init__(self, ignored: frozenset[str]) -> None:
        self._ignored = _PER_REQUEST | ignored
        names = [any_case(name) + ":" for name in sorted(self._ignored - {"connection"} | _NOT_SENT_PLAIN)]
        left_out = "|".join([*names, *map(any_case, _PER_REQUEST_FAMILIES)])
        self._other_lines = re.compile(rf"\r\n(?!{left_out})[^\r]++".encode()).findall
        # Requests whose other lines differ cannot share a call, which costs far more than a miss here.
        self._known: dict[tuple[bytes, ...], bytes] = {}

    def lines(self, headers: Headers) -> bytes:
        if type(headers) is not RawHeaders or len(headers.head) > _LONGEST_REMEMBERED:
            return self._read(headers)
        others = tuple(self._other_lines(headers.head))
        lines = self._known.get(others)
        if lines is None:
            if len(self._known) >= _MOST_REMEMBERED:
                self._known.clear()
            lines = self._known[others] = self._read(headers)
        return lines

    def _read(self, headers: Headers) -> bytes:
        return header_lines(
            sorted(
                (name, value)
                for name, value in forwarded(headers)
                if not (name in self._ignored or name.startswith(_PER_REQUEST_FAMILIES))
            )
        )
