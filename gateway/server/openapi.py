"""The OpenAPI document: FastAPI's own routes, and each model's with its real inputs."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from ..models.samples import sample_request
from ..models.served import ServedModel

_FILE = {"type": "string", "format": "binary"}
_ERROR = {"application/json": {"schema": {"type": "object", "properties": {"error": {"type": "string"}}}}}
_RESPONSES = {
    "200": {"description": "The result", "content": {"application/json": {}}},
    "400": {"description": "Bad input", "content": _ERROR},
    "503": {"description": "Refused, or not ready", "content": _ERROR},
    "504": {"description": "The deadline passed", "content": _ERROR},
}


def model_paths(models: Iterable[ServedModel]) -> dict[str, Any]:
    return {f"/{model.name}": {"post": _native_operation(model)} for model in models}


def _native_operation(model: ServedModel) -> dict[str, Any]:
    parameters = [
        {
            "name": spec.name,
            "in": "query",
            "required": spec.required,
            "schema": inline_references(spec.schema),
        }
        for spec in model.signature.parameters
    ]
    return {
        "tags": [model.name],
        "summary": f"Call {model.name}",
        "description": model.signature.summary,
        "operationId": f"call_{model.name}",
        "parameters": parameters,
        "requestBody": {"required": True, "content": _content(model)},
        "responses": _RESPONSES,
    }


def _content(model: ServedModel) -> dict[str, Any]:
    inputs, sample = model.signature.inputs, sample_request(model)
    if any(spec.kind in ("image", "audio", "bytes") for spec in inputs):
        form = {"type": "object", "properties": {spec.name: _FILE for spec in inputs}}
        raw = {"application/octet-stream": {"schema": _FILE}} if len(inputs) == 1 else {}
        return {**raw, "multipart/form-data": {"schema": form}}
    body: dict[str, Any] = {"schema": inline_references(inputs[0].schema or {}) if len(inputs) == 1 else {}}
    if model.options.batch_input and body["schema"]:
        body["schema"] = {"type": "array", "items": body["schema"]}
    if sample is not None and sample.content_type == "application/json" and sample.body is not None:
        body["example"] = json.loads(sample.body)
    table = {"text/csv": {"schema": {"type": "string"}}} if inputs[0].kind == "frame" else {}
    return {"application/json": body, **table}


def inline_references(schema: dict[str, Any]) -> Any:
    """A schema that can stand anywhere in a document. A type that contains itself is left open there."""
    definitions = schema.get("$defs", {})

    def expand(node: Any, inside: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [expand(item, inside) for item in node]
        if not isinstance(node, dict):
            return node
        if isinstance(node.get("$ref"), str):
            name = node["$ref"].rpartition("/")[2]
            return {} if name in inside else expand(definitions.get(name, {}), (*inside, name))
        return {key: expand(value, inside) for key, value in node.items() if key != "$defs"}

    return expand(schema, ())
