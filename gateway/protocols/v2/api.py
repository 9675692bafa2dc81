"""The Open Inference Protocol's routes, and the state that REST and gRPC share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...serving.description import ModelDescription
from ...serving.model_config import model_config
from ...serving.registry import Registry
from ...serving.repository import Repository
from ...wire.v2.rest import MODEL_PATHS
from ..base import Api, Route, Server
from ..examples import Examples
from ..openapi import (
    Schema,
    json_operation,
    place_of,
    row_schema,
)
from .generate import Generate, GenerateStream
from .log_settings import LogSettings
from .rest import Infer, InferStream
from .shared_memory import SharedMemory
from .tracing import Tracing

if TYPE_CHECKING:
    from fastapi import APIRouter


_VERBS = {
    "infer": Infer,
    "infer_stream": InferStream,
    "generate": Generate,
    "generate_stream": GenerateStream,
}


class OpenInferenceApi(Api):
    def __init__(self, registry: Registry) -> None:
        super().__init__(registry)
        self.memory = SharedMemory(registry.settings.server.max_body_bytes)
        self.repository = Repository(registry)
        self.tracing = Tracing(registry)
        self.logging = LogSettings()

    @property
    def routes(self) -> list[Route]:
        return [
            Route(f"{path}/{verb}", protocol, self.memory, self.registry.settings.server)
            for verb, protocol in _VERBS.items()
            for path in MODEL_PATHS
        ]

    def router(self, server: Server) -> APIRouter:
        from .routes import router

        return router(self, server)

    def paths(self, models: Sequence[ModelDescription], by_version: bool) -> dict[str, dict[str, Any]]:
        return {
            f"/v2/models/{place_of(model, by_version)}/{verb}": described
            for model in models
            for verb, described in _operations(model).items()
        }


def _operations(model: ModelDescription) -> dict[str, dict[str, Any]]:
    examples, streams = Examples(model), model.signature.streams
    tensors, text = {"inputs": _tensors_schema(model)}, {"text_input": {"type": "string"}}
    operations = {"infer": json_operation(model, "Open Inference Protocol", tensors, examples.infer)}
    if streams:
        operations["infer_stream"] = json_operation(model, "Tensors, streamed", tensors, examples.infer, True)
    if row_schema(model).get("type") == "string":
        operations["generate"] = json_operation(model, "Triton's generate", text, examples.generate)
        if streams:
            summary = "Triton's generate, streamed"
            operations["generate_stream"] = json_operation(model, summary, text, examples.generate, True)
    return operations


def _tensors_schema(model: ModelDescription) -> Schema:
    def tensor(name: Schema, note: str) -> Schema:
        fields = {
            "name": name,
            "datatype": {"type": "string"},
            "shape": {"type": "array", "items": {"type": "integer"}},
            "data": {"type": "array", "items": {}},
        }
        return {"type": "object", "description": note, "required": list(fields), "properties": fields}

    choices = []
    for declared in model_config(model)["input"]:
        datatype = declared["data_type"].removeprefix("TYPE_").replace("STRING", "BYTES")
        note = f"{datatype} with shape {[-1, *declared['dims']]}"
        choices.append(tensor({"type": "string", "default": declared["name"]}, note))
    return {"type": "array", "items": choices[0] if len(choices) == 1 else {"anyOf": choices}}
