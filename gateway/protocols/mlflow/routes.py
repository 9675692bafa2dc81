"""The GET routes that MLflow's and SageMaker's clients expect."""

from __future__ import annotations

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...errors import HttpError
from ...serving.registry import Registry
from ...version import __version__
from ...wire.http import JSON
from ..base import Server

# SageMaker allows a batch job 100 MB in flight: its requests at once, times their size.
_TRANSFORMS_AT_ONCE = 16
_TRANSFORM_MEGABYTES = 6


def router(registry: Registry, server: Server) -> APIRouter:
    routes = APIRouter(tags=["MLflow and SageMaker"])

    @routes.get("/ping", summary="Whether every model can answer")
    @routes.get("/health", summary="Whether every model can answer")
    async def ping() -> Response:
        if not server.ready:
            raise HttpError(503, "the server is not ready; /readyz says why")
        return Response("\n", media_type=JSON)

    @routes.get("/version", summary="Carpool's version, as bare text")
    async def version() -> Response:
        return Response(__version__, media_type=JSON)

    @routes.get("/execution-parameters", summary="How a SageMaker batch job should send its rows")
    async def execution_parameters() -> Response:
        megabytes = max(1, min(_TRANSFORM_MEGABYTES, registry.settings.server.max_body_bytes >> 20))
        return JSONResponse(
            {
                "MaxConcurrentTransforms": _TRANSFORMS_AT_ONCE,
                "BatchStrategy": "MULTI_RECORD",
                "MaxPayloadInMB": megabytes,
            }
        )

    return routes
