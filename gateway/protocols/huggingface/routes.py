"""The health checks that Hugging Face's clients expect."""

from __future__ import annotations

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...errors import HttpError
from ...serving.registry import Registry
from ..base import Server


def router(registry: Registry, server: Server) -> APIRouter:
    routes = APIRouter(tags=["Hugging Face"])

    @routes.get("/models/{name}", summary="Whether a model can answer")
    @routes.get("/models/{name}/health", summary="Whether a model can answer")
    async def model_health(name: str) -> Response:
        if not registry.find(name).ready or server.leaving:
            raise HttpError(503, f"model {name!r} is not ready")
        return JSONResponse({"ok": "ok"})

    return routes
