"""Each model's part of the OpenAPI documents: its real inputs, on each protocol that reaches it."""

from __future__ import annotations

import html
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from carpool.handlers.contract import InputSpec

from ...config.tasks import TASKS
from ...serving.model_config import model_config
from ...serving.served import ServedModel
from .openapi_examples import Examples

Schema = dict[str, Any]

_MEDIA_KINDS = ("image", "audio", "bytes")
_FILE = {"type": "string", "format": "binary"}
_B64 = {"type": "object", "properties": {"b64": {"type": "string", "contentEncoding": "base64"}}}
_ERROR = {"application/json": {"schema": {"type": "object", "properties": {"error": {"type": "string"}}}}}
_FIELDS: dict[str, Schema] = {
    "text": {"type": "string"},
    "texts": {"type": "array", "items": {"type": "string"}},
    "table": {"type": "object", "additionalProperties": {"type": "array", "items": {}}},
    "image": {"type": "string", "contentEncoding": "base64"},
}
_EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")
_GREETING = {"role": "user", "content": "Hello"}
_FAILURES = {"400": "Bad input", "500": "The model failed", "503": "Refused", "504": "The deadline passed"}
_TYPES = {"bool": "boolean", "int": "integer", "uint": "integer", "float": "number", "object": None}


def model_paths(models: Iterable[ServedModel]) -> dict[str, Any]:
    """For each model's default version."""
    listed = list(models)
    own = {path: item for model in listed for path, item in paths_of(model).items()}
    return own | _embeddings_path(listed)


def paths_of(model: ServedModel, by_version: bool = False) -> dict[str, Any]:
    """With `by_version`, the paths name the version."""
    examples, streams = Examples(model), model.signature.streams
    place = f"{model.name}/versions/{model.version}" if by_version else model.name
    native = _operation(model, "The input as the body", _native_content(model, examples), streams)
    native["parameters"] = [
        {"name": name, "in": "query", "required": model.parameters.specs[name].required, "schema": schema}
        | ({"example": examples.query[name]} if name in examples.query else {})
        for name, schema in _parameter_schemas(model).items()
    ]

    def posting(summary: str, fields: Schema, example: Any, events: bool = False) -> dict[str, Any]:
        parameters = {"type": "object", "properties": _parameter_schemas(model)}
        extra = {"parameters": parameters} if parameters["properties"] else {}
        schema = {"type": "object", "required": list(fields), "properties": fields | extra}
        return _operation(model, summary, {"application/json": _body(schema, example)}, events)

    rows = {"instances": {"type": "array", "items": _row_schema(model)}}
    tensors, infer = {"inputs": _tensors_schema(model)}, examples.infer
    operations = {
        f"/_carpool/models/{place}" if by_version else f"/{place}": native,
        f"/v2/models/{place}/infer": posting("Open Inference Protocol", tensors, infer),
        f"/v1/models/{place}:predict": posting("TensorFlow Serving and KServe v1", rows, examples.predict),
    }
    if streams:
        operations[f"/v2/models/{place}/infer_stream"] = posting("Tensors, streamed", tensors, infer, True)
    if _row_schema(model).get("type") == "string":
        text = {"text_input": {"type": "string"}}
        operations[f"/v2/models/{place}/generate"] = posting("Triton's generate", text, examples.generate)
        if streams:
            streamed = posting("Triton's generate, streamed", text, examples.generate, True)
            operations[f"/v2/models/{place}/generate_stream"] = streamed
    if not by_version:
        operations |= _hosted_operations(model, examples)
    return {path: {"post": {**operation, "operationId": path[1:]}} for path, operation in operations.items()}


def path_parameters(path: str) -> list[dict[str, Any]]:
    names = [part[1:-1] for part in path.split("/") if part.startswith("{")]
    return [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]


def _hosted_operations(model: ServedModel, examples: Examples) -> dict[str, Any]:
    """MLflow's route and, for a model with a task, Hugging Face's. Neither can name a version."""

    def posting(summary: str, fields: Schema, given: Any, key: str) -> dict[str, Any]:
        parameters = {key: {"type": "object", "properties": _parameter_schemas(model)}}
        schema = {"type": "object", "required": list(fields), "properties": fields | parameters}
        example = given and dict.fromkeys(fields, given) | ({key: examples.query} if examples.query else {})
        return _operation(model, summary, {"application/json": _body(schema, example or None)}, False)

    base, rows = f"/models/{model.name}", {"instances": {"type": "array", "items": _row_schema(model)}}
    operations = {f"{base}/invocations": posting("MLflow and SageMaker", rows, examples.rows, "params")}
    if (task := TASKS.get(model.options.task or "")) is None:
        return operations
    summary, row = f"Hugging Face: {model.options.task}", examples.rows[0] if examples.rows else None
    if task.takes == "text":
        schema: Schema = {"type": "string"}
        row = row if isinstance(row, str) else "text"
    elif task.takes == "object":
        schema = {"type": "object", "properties": {name: _FIELDS[kind] for name, kind in task.fields.items()}}
        row = row if isinstance(row, dict) and row.keys() <= task.fields.keys() else None
    elif task.takes == "table":
        schema = _FIELDS["table"]
        row = {name: [cell] for name, cell in row.items()} if isinstance(row, dict) else None
    else:
        schema, row = _FIELDS["image"], row["b64"] if isinstance(row, dict) and "b64" in row else None
    operations[base] = posting(summary, {"inputs": schema}, row, "parameters")
    if task.takes in _MEDIA_KINDS:
        operations[base]["requestBody"]["content"]["application/octet-stream"] = {"schema": _FILE}
    if task.gives == "conversation":
        messages = {"messages": {"type": "array", "items": {"type": "object"}}}
        chat = _body({"type": "object", "properties": messages}, {"messages": [_GREETING], **examples.query})
        operations[f"{base}/v1/chat/completions"] = _operation(
            model, "Chat", {"application/json": chat}, False
        )
    return operations


def _embeddings_path(models: list[ServedModel]) -> dict[str, Any]:
    """OpenAI's route, which all these models share."""
    embedders = [model for model in models if model.options.task in _EMBEDDING_TASKS]
    if not embedders:
        return {}
    names = [model.name for model in embedders]
    fields = {"model": {"type": "string", "enum": names}, "input": _one_or_many({"type": "string"})}
    body = _body({"type": "object", "properties": fields}, {"model": names[0], "input": "text"})
    operation = _operation(embedders[0], "OpenAI's embeddings", {"application/json": body}, False)
    return {"/v1/embeddings": {"post": {**operation, "tags": names, "description": ""}}}


def _operation(model: ServedModel, summary: str, content: dict[str, Any], events: bool) -> dict[str, Any]:
    result = {
        "description": "The result",
        "content": {"text/event-stream" if events else "application/json": {}},
    }
    failures = {status: {"description": text, "content": _ERROR} for status, text in _FAILURES.items()}
    return {
        "tags": [model.name],
        "summary": summary,
        "description": _as_text(model.signature.summary),
        "requestBody": {"required": True, "content": content},
        "responses": {"200": result, **failures},
    }


def _body(schema: Schema, example: Any) -> dict[str, Any]:
    return {"schema": schema} if example is None else {"schema": schema, "example": example}


def _native_content(model: ServedModel, examples: Examples) -> dict[str, Any]:
    inputs, row = model.signature.inputs, _row_schema(model)
    if any(spec.kind in _MEDIA_KINDS for spec in inputs):
        fields = {spec.name: _FILE if spec.kind in _MEDIA_KINDS else _value_schema(spec) for spec in inputs}
        form = {"type": "object", "required": list(fields), "properties": fields}
        raw = {"application/octet-stream": {"schema": _FILE}} if len(inputs) == 1 else {}
        return {"multipart/form-data": {"schema": form}, **raw}
    many = {"type": "array", "items": row}
    if len(inputs) > 1:
        columns = {name: _one_or_many(schema) for name, schema in row["properties"].items()}
        schema = {**row, "properties": columns}
    elif inputs[0].kind == "json":
        schema = many if model.options.batch_input else row
    else:
        schema = _one_or_many(row)
    table = {"text/csv": {"schema": {"type": "string"}}} if inputs[0].kind == "frame" else {}
    return {"application/json": _body(schema, examples.native), **table}


def _one_or_many(row: Schema) -> Schema:
    return {"anyOf": [row, {"type": "array", "items": row}]} if row else {}


def _row_schema(model: ServedModel) -> Schema:
    fields = {spec.name: _value_schema(spec) for spec in model.signature.inputs}
    if len(fields) == 1:
        return next(iter(fields.values()))
    return {"type": "object", "required": list(fields), "properties": fields}


def _value_schema(spec: InputSpec) -> Schema:
    """Of one row of one input."""
    if spec.kind == "json":
        item: Schema = inline_references(spec.schema or {})
        return item
    if spec.kind == "array":
        if spec.shape is None:
            return {}
        schema = _scalar_schema(spec.dtype or "float")
        for size in reversed(spec.shape):
            schema = {"type": "array", "items": schema} | (
                {"minItems": size, "maxItems": size} if size >= 0 else {}
            )
        return schema
    columns = {str(name): _scalar_schema(kind) for name, kind in spec.columns or ()}
    if spec.kind == "frame":
        return {"type": "object", "required": list(columns), "properties": columns}
    return next(iter(columns.values()), {}) if spec.kind == "series" else _B64


def _scalar_schema(dtype: str | None) -> Schema:
    name = (dtype or "object").lower()
    kind = next((kind for start, kind in _TYPES.items() if name.startswith(start)), "string")
    return {} if kind is None else {"type": kind, "description": _as_text(dtype or "")}


def _tensors_schema(model: ServedModel) -> Schema:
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


def _parameter_schemas(model: ServedModel) -> dict[str, Schema]:
    schemas = {}
    for spec in model.signature.parameters:
        schemas[spec.name] = inline_references(spec.schema)
        if spec.default not in (None, "null"):
            with suppress(msgspec.DecodeError):  # JSON has no NaN or infinities.
                schemas[spec.name]["default"] = msgspec.json.decode(spec.default or "")
    return schemas


def _as_text(text: str) -> str:
    """A description is read as Markdown, in which tags, links and images would come alive."""
    return html.escape(text, quote=False).replace("](", "]&#40;")


def inline_references(schema: Schema) -> Any:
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
        return {
            key: _as_text(value) if key == "description" and isinstance(value, str) else expand(value, inside)
            for key, value in node.items()
            if key != "$defs"
        }

    return expand(schema, ())
