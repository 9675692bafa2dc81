"""Reads an ASGI request's head and body."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..errors import HttpError
from ..wire.http import Head, join_headers

if TYPE_CHECKING:
    from starlette.requests import Request
    from starlette.types import Scope


def read_head(scope: Scope) -> Head:
    root, path = scope.get("root_path", ""), scope["path"]
    if root and (path == root or path.startswith(root + "/")):
        path = path[len(root) :] or "/"
    headers = join_headers([(name.lower(), value) for name, value in scope["headers"]])
    client = scope["client"][0] if scope.get("client") else None
    return Head(scope["method"], path, scope["query_string"].decode(errors="replace"), headers, client)


async def read_body(request: Request, limit: int) -> bytes:
    """The whole body, within the limit."""
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise body_too_large(limit)
    chunks, size = [], 0
    async for chunk in request.stream():
        size += len(chunk)
        if size > limit:
            raise body_too_large(limit)
        chunks.append(chunk)
    return b"".join(chunks)


def body_too_large(limit: int) -> HttpError:
    return HttpError(413, f"the body is over the limit of {limit} bytes (max_body_bytes)")
