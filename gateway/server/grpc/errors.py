"""What each failure is called in gRPC."""

from __future__ import annotations

from typing import Any

from grpc import StatusCode

from ...errors import Failed
from ...serving.job import for_caller
from ..http.plan import explain

_CODES = {
    401: StatusCode.UNAUTHENTICATED,
    403: StatusCode.PERMISSION_DENIED,
    404: StatusCode.NOT_FOUND,
    408: StatusCode.RESOURCE_EXHAUSTED,
    409: StatusCode.FAILED_PRECONDITION,
    413: StatusCode.RESOURCE_EXHAUSTED,
    429: StatusCode.RESOURCE_EXHAUSTED,
    500: StatusCode.INTERNAL,
    501: StatusCode.UNIMPLEMENTED,
    502: StatusCode.INTERNAL,
    503: StatusCode.UNAVAILABLE,
    504: StatusCode.DEADLINE_EXCEEDED,
}
# The text travels percent-encoded in a header, and clients drop a call whose headers pass 8 KiB.
_MAX_TEXT_BYTES = 2000


def describe(error: Exception) -> tuple[Any, str]:
    status, failure = explain(error)
    if not isinstance(error, Failed):  # A job has logged its own.
        failure = for_caller(failure, "the server", None)
    text = failure.message.encode(errors="backslashreplace")[:_MAX_TEXT_BYTES].decode(errors="ignore")
    return _CODES.get(status, StatusCode.INVALID_ARGUMENT), text
