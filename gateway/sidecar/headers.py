"""Which headers cross the sidecar, and which of them keep requests from sharing a call."""

from __future__ import annotations

from collections.abc import Iterable

from ..server.access import SIDECAR_KEY_HEADER
from .link import Fields
from .open_inference import HEADER_LENGTH

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "http2-settings"}
)
NOT_FORWARDED = frozenset({"host", "content-length", "expect", SIDECAR_KEY_HEADER})
NOT_RETURNED = frozenset({"content-length", "date"})

# They name or trace one request. Any header that is not listed may be a credential or a parameter.
_PER_REQUEST = frozenset(
    {"x-request-id", "request-id", "x-correlation-id", "x-client-request-id", "x-ms-client-request-id"}
    | {"traceparent", "tracestate", "b3", "x-amzn-trace-id", "x-cloud-trace-context", "sentry-trace"}
    | {"uber-trace-id", "user-agent", "date", "x-request-start", "x-timeout-ms", "x-priority"}
    | {"x-envoy-attempt-count", "x-envoy-expected-rq-timeout-ms", HEADER_LENGTH}
)
_PER_REQUEST_FAMILIES = ("x-b3-", "x-datadog-", "x-stainless-")

# In a reply to a merged call, they describe that call or its body, or would give callers one session.
OF_THE_WHOLE_REPLY = frozenset(
    {"etag", "digest", "content-digest", "repr-digest", "content-md5", "content-encoding", "set-cookie"}
    | {"x-request-id", "ce-id", "ce-requestid", HEADER_LENGTH}
)


def end_to_end(fields: Iterable[tuple[str, str]], without: frozenset[str]) -> Fields:
    fields = list(fields)
    named = {
        word.strip() for name, value in fields if name == "connection" for word in value.lower().split(",")
    }
    return [
        field for field in fields if not (field[0] in _HOP_BY_HOP or field[0] in without or field[0] in named)
    ]


def shared(fields: Fields, ignored: frozenset[str]) -> Fields:
    """The headers that every request in a call must have in common, and which the call then carries."""
    return sorted(
        (name, value)
        for name, value in fields
        if not (name in _PER_REQUEST or name in ignored or name.startswith(_PER_REQUEST_FAMILIES))
    )
