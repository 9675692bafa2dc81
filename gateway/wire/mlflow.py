"""The paths, envelopes and errors of MLflow's scoring server."""

from __future__ import annotations

from typing import Any

import msgspec

from .http import Reply

PATH = "/invocations"

INPUT_KEYS = ("dataframe_split", "dataframe_records", "instances", "inputs")
UNWRAPPED_KEYS = ("messages", "prompt", "input")  # A body with one of these is itself the input.
PARAMETERS_KEY = "params"
RESULT_KEY = "predictions"

_ERROR_CODES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "RESOURCE_DOES_NOT_EXIST",
    429: "REQUEST_LIMIT_EXCEEDED",
    503: "TEMPORARILY_UNAVAILABLE",
    504: "DEADLINE_EXCEEDED",
}


def write_request(rows: list[Any], parameters: dict[str, Any], as_records: bool) -> dict[str, Any]:
    key = "dataframe_records" if as_records else "inputs"
    return {key: rows} | ({PARAMETERS_KEY: parameters} if parameters else {})


def write_reply(results: bytes) -> bytes:
    return b'{"predictions":%b}' % results


def write_error(status: int, message: str) -> Reply:
    code = _ERROR_CODES.get(status, "BAD_REQUEST" if status < 500 else "INTERNAL_ERROR")
    text = message.encode(errors="backslashreplace").decode()
    return Reply(msgspec.json.encode({"error_code": code, "message": text}), status=status)
