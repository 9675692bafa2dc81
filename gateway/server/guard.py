"""What stands before the whole ASGI app, so that a route added later is closed by default: keys and CORS."""

from __future__ import annotations

import base64
import re
from collections.abc import Callable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import HttpError
from .asgi_inference import error_response, read_head
from .cors import EXPOSED_HEADERS
from .service import Service

_HEALTH = re.compile(r"(/_carpool)?/(healthz|readyz)|/ping|/health|/v2/health/(live|ready)")


def guarded(
    app: ASGIApp, service: Service, is_health_check: Callable[[str], object] = _HEALTH.fullmatch
) -> ASGIApp:
    async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not service.access.is_open:
            head = read_head(scope)
            exempt = head.method in ("GET", "HEAD") and is_health_check(head.path)
            try:
                if not exempt and service.route(head) is None:  # An inference route's plan checks its own.
                    service.access.admit(_with_browser_key(head.method, head.headers))
            except HttpError as error:
                await error_response(error, basic=head.method == "GET")(scope, receive, send)
                return
        await app(scope, receive, send)

    if not service.options.cors_origins:
        return with_key
    cors = CORSMiddleware(
        with_key, service.options.cors_origins, ["*"], ["*"], expose_headers=EXPOSED_HEADERS
    )

    async def with_cors(scope: Scope, receive: Receive, send: Send) -> None:
        is_inference = scope["type"] == "http" and service.route(read_head(scope)) is not None
        await (with_key if is_inference else cors)(scope, receive, send)

    return with_cors


def _with_browser_key(method: str, headers: dict[str, str]) -> dict[str, str]:
    """A browser can open a page only with Basic credentials, whose password is then taken as the key.

    It sends those unasked ever after, so they count for reading alone.
    """
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    if method != "GET" or scheme.lower() != "basic":
        return headers
    try:
        password = base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return headers
    return {"x-carpool-key": password, **headers, "authorization": f"Bearer {password}"}
