"""MLflow's scoring server and SageMaker's container contract: `POST /invocations`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from carpool.batching.ticket import Failure
from carpool.handlers import jsonio, media_types
from carpool.handlers.contract import NO_ROWS, BodyHints, Decoded
from carpool.handlers.errors import BadInput, NoRows
from carpool.handlers.forms import ReplyForm
from carpool.handlers.replies import wants_file
from carpool.handlers.tensors import show

from ...serving.description import ModelDescription, ModelName
from ...serving.registry import Registry
from ...serving.request import Inference, RequestOptions
from ...wire.http import Reply
from ...wire.mlflow import INPUT_KEYS, PARAMETERS_KEY, UNWRAPPED_KEYS, write_error, write_reply
from ..base import Place, Protocol
from ..native.protocol import query_parameters
from ..records import from_table

_CUSTOM_ATTRIBUTES = "x-amzn-sagemaker-custom-attributes"
_CHOSEN = re.compile(r"(?:^|[,;])\s*model\s*=\s*([^,;\s]+)")
_STARTS_AS_OBJECT = re.compile(rb"(?:\xef\xbb\xbf)?\s*\{")


class Invocations(Protocol):
    reads = ("content-type", "accept", _CUSTOM_ATTRIBUTES)

    def __init__(self, model: ModelDescription, headers: Mapping[str, str]) -> None:
        self.model = model
        self.inline_bytes = model.decoder.inline_bytes
        accept = headers.get("accept", "")
        self._wants_file = wants_file(accept)
        self._form = ReplyForm("native", accept)
        hints = BodyHints(headers.get("content-type", ""))
        media_type = media_types.parse_content_type(hints.content_type)[0]
        is_json = jsonio.is_json(media_type)
        self._load = jsonio.value_reader(hints if is_json else BodyHints(), model.limits)
        self._is_unlabelled = media_type in media_types.UNLABELLED
        self._read_file = model.decoder.reader(hints) if self._is_unlabelled or not is_json else None

    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        model, given, is_wrapped = self.model, None, True
        query = query_parameters(model, options.query)
        if self._read_file is not None and not (self._is_unlabelled and _STARTS_AS_OBJECT.match(body)):
            try:
                decoded = self._read_file(body)
            except NoRows:
                decoded = NO_ROWS
        else:
            request = self._load(body)
            if not isinstance(request, dict):
                raise _no_format(f"it is {show(request)}")
            given = request.pop(PARAMETERS_KEY, None)
            keys = request.keys()
            is_wrapped = keys.isdisjoint(UNWRAPPED_KEYS) or not keys.isdisjoint(INPUT_KEYS)
            if not is_wrapped:
                query |= _take_parameters(model, request)
            decoded = _decode(model, request) if is_wrapped else _decode_whole(model, request)
        if not isinstance(given, dict | None):
            raise BadInput(f'"params" is {show(given)}; expected an object')
        if is_wrapped and decoded.single and not self._wants_file:
            decoded = structs.replace(decoded, single=False)
        known = {name: value for name, value in (given or {}).items() if model.parameters.takes(name)}
        parameters = model.parameters.encode(query | known)
        return Inference(model, decoded, self._form, options, parameters, state=is_wrapped)

    def render(self, inference: Inference, result: Any) -> Reply:
        if type(result) is not bytes:
            return Reply(result.body, result.content_type)
        return Reply(write_reply(result) if inference.state else result)

    @staticmethod
    def render_error(status: int, failure: Failure) -> Reply:
        return write_error(status, failure.message)


def name_model(registry: Registry, headers: Mapping[str, str], place: Place) -> ModelName:
    if "name" in place:
        return ModelName(place["name"])
    # Of a caller's own headers, SageMaker passes on only this one.
    if chosen := _CHOSEN.search(headers.get(_CUSTOM_ATTRIBUTES, "")):
        return ModelName(chosen[1])
    if (sole := registry.sole_once_loaded()) is None:
        raise BadInput(
            "name a model: post to /models/NAME/invocations, or on SageMaker give "
            f"CustomAttributes as model=NAME; this server has: {registry.some_names()}"
        )
    return ModelName(sole.name)


def _no_format(found: str) -> BadInput:
    return BadInput(
        f"the body must be an object with one of {', '.join(INPUT_KEYS)}, and perhaps params; {found}"
    )


def _decode(model: ModelDescription, request: dict[str, Any]) -> Decoded:
    given = [name for name in request if name in INPUT_KEYS]  # MLflow ignores any other key.
    if len(given) != 1:
        raise _no_format(f"it has {', '.join(map(show, list(request)[:5])) or 'none'}")
    name, value = given[0], request[given[0]]
    if name == "dataframe_split":
        return _decode_split(model, value)
    if name == "dataframe_records":
        return _decode_records(model, value)
    if name == "instances" and isinstance(value, list):
        return model.decoder.from_rows(value)
    if isinstance(value, dict) and not any(isinstance(column, list | dict) for column in value.values()):
        return model.decoder.from_rows([value])
    if isinstance(value, list) and len(model.signature.inputs) > 1:
        return model.decoder.from_rows(value)
    return model.decoder.from_columns(value)


def _take_parameters(model: ModelDescription, request: dict[str, Any]) -> dict[str, Any]:
    """As in MLflow, a field that names one of the model's parameters is that, and no part of the input."""
    return {name: request.pop(name) for name in model.parameters.specs if name in request}


def _decode_whole(model: ModelDescription, request: dict[str, Any]) -> Decoded:
    return structs.replace(model.decoder.from_rows([request]), single=True)


def _decode_split(model: ModelDescription, table: Any) -> Decoded:
    if not isinstance(table, dict) or not isinstance(table.get("data"), list):
        raise BadInput('dataframe_split must be an object whose "data" is a list of rows')
    if unknown := table.keys() - {"data", "columns", "index"}:
        raise BadInput(
            f"dataframe_split has the unknown key {show(min(unknown))}; it takes data, columns, index"
        )
    rows, names = [row if type(row) is list else [row] for row in table["data"]], table.get("columns")
    if names is not None and not (type(names) is list and all(type(name) in (str, int) for name in names)):
        raise BadInput('"columns" must be a list of names')
    if [spec.kind for spec in model.signature.inputs] == ["frame"]:
        return model.decoder.from_value({**table, "data": rows}, BodyHints(orient="split"))
    return from_table(model, names, rows)


def _decode_records(model: ModelDescription, records: Any) -> Decoded:
    if not isinstance(records, list):
        raise BadInput(f"dataframe_records is {show(records)}; expected a list of objects")
    first, *others = model.signature.inputs
    if first.kind == "frame" or not records or type(records[0]) is not dict:
        return model.decoder.from_rows(records)
    if any(not spec.optional or spec.name in records[0] for spec in others):
        return model.decoder.from_rows(records)
    names = list(records[0])
    for number, record in enumerate(records, 1):
        if type(record) is not dict or record.keys() != records[0].keys():
            if first.kind == "json":  # Its items may have optional fields.
                return model.decoder.from_rows(records)
            raise BadInput(f"row {number} of dataframe_records does not have the keys of row 1")
    return from_table(model, names, [[record[name] for name in names] for record in records])
