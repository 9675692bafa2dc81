"""The GET routes that MLflow, SageMaker and Hugging Face's clients expect."""

from __future__ import annotations

from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse

from ...errors import HttpError
from ...version import __version__
from ...wire.http import JSON
from ..service import Service

# SageMaker allows a batch job 100 MB in flight: its requests at once, times their size.
_TRANSFORMS_AT_ONCE = 16
_TRANSFORM_MEGABYTES = 6


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["Hugging Face, MLflow and SageMaker"])

    @routes.get("/ping", summary="Whether every model can answer")
    @routes.get("/health", summary="Whether every model can answer")
    async def ping() -> Response:
        if not service.ready:
            raise HttpError(503, "the server is not ready; /readyz says why")
        return Response("\n", media_type=JSON)

    @routes.get("/version", summary="Carpool's version, as bare text")
    async def version() -> Response:
        return Response(__version__, media_type=JSON)

    @routes.get("/execution-parameters", summary="How a SageMaker batch job should send its rows")
    async def execution_parameters() -> Response:
        megabytes = max(1, min(_TRANSFORM_MEGABYTES, service.options.max_body_bytes >> 20))
        return JSONResponse(
            {
                "MaxConcurrentTransforms": _TRANSFORMS_AT_ONCE,
                "BatchStrategy": "MULTI_RECORD",
                "MaxPayloadInMB": megabytes,
            }
        )

    @routes.get("/models/{name}", summary="Whether a model can answer")
    @routes.get("/models/{name}/health", summary="Whether a model can answer")
    async def model_health(name: str) -> Response:
        if not service.registry.find(name).ready or service.leaving:
            raise HttpError(503, f"model {name!r} is not ready")
        return JSONResponse({"ok": "ok"})

    return routes
