"""A native request that a model accepts, for the banner, the docs and the load tester."""

from __future__ import annotations

import io
from typing import Any
from urllib.parse import urlencode

from msgspec import Struct

from carpool.handlers import jsonio
from carpool.handlers.item_types import ItemType
from carpool.handlers.tables.keeping import KeepingDecoder

from .description import ModelDescription


class Sample(Struct):
    content_type: str
    body: bytes | None  # None where the user has to bring a file.
    query: str  # Required parameters, with a leading "?".


def sample_query(model: ModelDescription) -> str:
    """Made-up values for the required parameters, with a leading "?" if there are any."""
    required = {spec.name: _made_up(spec.schema) for spec in model.signature.parameters if spec.required}
    return f"?{urlencode(required)}" if required else ""


def sample_request(model: ModelDescription) -> Sample | None:
    query = sample_query(model)
    if model.options.example is not None:
        content_type, body = _encode(model.options.example)
        if isinstance(model.decoder, KeepingDecoder) and content_type == "application/json":
            body = jsonio.dumps(model.decoder.completed(jsonio.loads(body, model.limits)))
        return Sample(content_type, body, query)
    made_up = model.decoder.sample()
    if made_up is None:
        return None
    content_type, value = made_up
    if content_type != "application/json":
        return Sample(content_type, value if isinstance(value, bytes) else None, query)
    many = model.options.batch_input and model.signature.inputs[0].kind == "json"
    return Sample(content_type, jsonio.dumps([value] if many else value), query)


def _made_up(schema: dict[str, Any]) -> str:
    try:
        value = ItemType(schema).example()
    except LookupError:
        return "{}" if schema.get("type") == "object" else "VALUE"
    return value if isinstance(value, str) else jsonio.dumps(value).decode()


def _encode(example: Any) -> tuple[str, bytes]:
    library = type(example).__module__.partition(".")[0]
    if isinstance(example, bytes):
        return "application/octet-stream", example
    if library == "PIL":
        file = io.BytesIO()
        example.save(file, "PNG")
        return "image/png", file.getvalue()
    if library == "carpool":
        from carpool.handlers.media.writing import encode_media

        encoded = encode_media(example, "audio/wav")
        return encoded.content_type, encoded.body
    if library == "pandas":
        from carpool.handlers.tables.writing import frame_to_json_value

        example = frame_to_json_value(example, "records", None)
    return "application/json", jsonio.dumps(example)
