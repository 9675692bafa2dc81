"""Where the load goes: a URL, the protocol that it speaks, and what the server says about the model."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlsplit

from ...wire import huggingface, mlflow, native, openai, tfserving
from ...wire.routes import ROUTE_PATTERNS
from ...wire.v2 import rest as v2
from .generator import ask
from .http import HttpChannel, HttpRequest
from .results import BenchError

ROUTES = {
    "native": native.PATH,
    "tfserving": tfserving.PATH,
    "v2": v2.PATH,
    "v2-binary": v2.PATH,
    "huggingface": huggingface.PATH,
    "openai": openai.PATH,
    "mlflow": mlflow.PATH,
}
# Load can go to more routes than can be merged.
_PATTERNS = [
    *ROUTE_PATTERNS.items(),
    ("tfserving", re.compile(r"/v1/models/(?P<name>[^/:]+).*:(predict|classify|regress)$")),
    ("v2", re.compile(r"/v2/models/(?P<name>.+?)(/versions/[^/]+)?/infer$")),
    ("huggingface", re.compile(huggingface.PATH.format(name="(?P<name>.+)$"))),
    ("native", re.compile(native.PATH.format(name="(?P<name>[^/]*)$"))),
]
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):[ \t]*([^\r\n\0]*)", re.ASCII)
LOOKUP_TIMEOUT_S = 10


@dataclass(frozen=True)
class Endpoint:
    url: str
    protocol: str
    model: str | None
    headers: Mapping[str, str]
    prefix: str = ""
    """The path before the protocol's own route, where a proxy adds one."""

    @property
    def parts(self) -> SplitResult:
        return urlsplit(self.url)

    @property
    def shown(self) -> str:
        """Without the query, which may hold a key."""
        return self.parts._replace(query="").geturl()

    async def look_up(self, path: str) -> dict[str, Any]:
        """The JSON object at a path of the same server; empty if there is none."""
        url = self.parts._replace(path=path, query="").geturl()
        channel = HttpChannel(url, [HttpRequest(b"", method="GET")], self.headers)
        try:
            reply = await ask(channel, 0, LOOKUP_TIMEOUT_S)
        finally:
            await channel.close()
        if not reply.status:
            raise BenchError(f"{self.shown}: {reply.describe()}")
        if reply.status == 401:
            raise BenchError(f"{self.shown} wants a key: add -H 'authorization: Bearer KEY'")
        try:
            found = json.loads(reply.body) if reply.status == 200 else None
        except (ValueError, RecursionError):
            found = None
        return found if isinstance(found, dict) else {}

    async def carpool_models(self) -> dict[str, dict[str, Any]]:
        """By name; empty unless the server is Carpool."""
        listed = (await self.look_up(f"{self.prefix}/_carpool/models")).get("models")
        entries = listed if isinstance(listed, list) else []
        return {entry["name"]: entry for entry in entries if isinstance(entry, dict) and "name" in entry}


def parse_headers(lines: Sequence[str]) -> dict[str, str]:
    headers = {}
    for number, line in enumerate(lines, 1):
        if not (match := _HEADER.fullmatch(line)):
            raise BenchError(f"header {number} is not written as 'name: value' on one line")
        if (name := match[1].lower()) in ("content-length", "transfer-encoding"):
            raise BenchError(f"the {name} header cannot be set: it follows from each input")
        headers[name] = match[2].strip()
    return headers


def check_url(url: str) -> SplitResult:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https", "grpc") and parts.hostname and parts.port != 0
    except ValueError as error:
        raise BenchError(f"the URL cannot be read: {error}") from None
    if parts.username is not None:
        raise BenchError("give credentials with -H 'authorization: ...', not in the URL")
    if not usable:
        raise BenchError(f"{url} is not an http://, https:// or grpc:// URL with a host")
    return parts


async def locate(url: str, protocol: str | None, model: str | None, headers: Mapping[str, str]) -> Endpoint:
    """A URL with a path is used as it is. One without gets the route of the protocol and the model."""
    parts = check_url(url)
    if parts.scheme == "grpc":
        model = unquote(parts.path.strip("/")) or model
        if protocol or not model:
            raise BenchError("a gRPC URL is grpc://HOST:PORT/MODEL, and takes no --protocol")
        for name, value in headers.items():
            if not (re.fullmatch(r"[a-z0-9_.-]+(?<!-bin)", name) and value.isascii() and value.isprintable()):
                raise BenchError(f"the header {name} cannot be sent as gRPC metadata, which is plain ASCII")
        return Endpoint(url, "grpc", model, headers)
    if not parts.path:
        endpoint = Endpoint(url, protocol or "native", model, headers)
        route = ROUTES[endpoint.protocol]
        if model is None and "{name}" in route:
            model = await _sole_model(endpoint)
        url = parts._replace(path=route.format(name=quote(model or ""))).geturl()
        endpoint = replace(endpoint, url=url, model=model)
    else:
        found = ((name, pattern.search(parts.path)) for name, pattern in _PATTERNS)
        detected, match = next((name, match) for name, match in found if match)
        named = unquote(match.groupdict().get("name") or "")
        if model and named and model != named:
            raise BenchError(f"the URL names the model {named!r}, but --model says {model!r}")
        endpoint = Endpoint(
            url, protocol or detected, model or named or None, headers, parts.path[: match.start()]
        )
    if endpoint.protocol == "openai" and endpoint.model is None:
        return replace(endpoint, model=await _sole_model(endpoint))
    return endpoint


async def _sole_model(endpoint: Endpoint) -> str:
    names = list(await endpoint.carpool_models())
    if len(names) == 1:
        return names[0]
    if names:
        raise BenchError(f"choose a model with --model: {', '.join(names)}")
    raise BenchError(f"{endpoint.shown} does not list its models: give the model's whole URL, or --model")
