"""Index, load and unload, as Triton's, MLServer's, KServe's and Proteus's clients call them."""

from __future__ import annotations

from typing import Any

import anyio.to_thread
import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse

from carpool.handlers import jsonio
from carpool.handlers.compression import inflate

from ...errors import HttpError
from ..base import Server
from ..requests import read_body, read_head
from .api import OpenInferenceApi


def repository_router(api: OpenInferenceApi, server: Server) -> APIRouter:
    routes = APIRouter(prefix="/v2/repository", tags=["repository"])
    repository = api.repository

    @routes.post("/index", summary="Every model and version, loaded or not")
    async def index(request: Request) -> Response:
        ready = (await _read_object(request, api)).get("ready") or False
        if not isinstance(ready, bool):
            raise HttpError(400, '"ready" must be true or false')
        return Response(msgspec.json.encode(repository.index(ready)), media_type="application/json")

    # Proteus's client takes a reply in JSON for an error, and any other as the name to infer with.
    @routes.post("/models/{name}/load", summary="Load or reload a model", response_class=PlainTextResponse)
    async def load(name: str, request: Request) -> str:
        headers = read_head(request.scope).headers
        server.permit("control", headers)
        parameters = _parameters(await _read_object(request, api), name)
        if server.leaving:
            raise HttpError(503, "the server is shutting down")
        await repository.load(name, parameters, lambda permission: server.permit(permission, headers))
        return name

    @routes.post("/models/{name}/unload", summary="Unload a model", response_class=PlainTextResponse)
    async def unload(name: str, request: Request) -> str:
        server.permit("control", read_head(request.scope).headers)
        _parameters(await _read_object(request, api), name)  # No model has dependents to unload.
        await repository.unload(name)
        return name

    return routes


async def _read_object(request: Request, api: OpenInferenceApi) -> dict[str, Any]:
    body, limits = await read_body(request, api.registry), api.registry.limits
    encoding = request.headers.get("content-encoding", "")

    def parse() -> Any:
        return jsonio.loads(inflate(body, encoding, limits), limits)

    value = await anyio.to_thread.run_sync(parse) if body.strip() else None
    if not isinstance(value, dict | None):
        raise HttpError(400, "the body must be empty or a JSON object")
    return value or {}


def _parameters(body: dict[str, Any], name: str) -> dict[str, Any]:
    if body.get("model_name", name) != name:
        raise HttpError(400, f'"model_name" differs from the name in the path, {name[:100]!r}')
    if unknown := body.keys() - {"model_name", "parameters"}:
        raise HttpError(400, f'unknown key {min(unknown)[:80]!r}; parameters go in "parameters"')
    parameters = body.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise HttpError(400, '"parameters" must be an object')
    return parameters
