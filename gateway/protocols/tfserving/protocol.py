"""TensorFlow Serving's and KServe v1's inference: `:predict`, `:classify` and `:regress`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec import structs

from carpool.handlers import jsonio
from carpool.handlers.errors import BadInput
from carpool.handlers.forms import ReplyForm

from ...serving.description import ModelDescription, ModelName
from ...serving.registry import Registry
from ...serving.request import Inference, RequestOptions
from ...wire.http import Reply
from ...wire.native import BATCH_HEADER
from ...wire.tfserving import write_reply
from ..base import Place, Protocol, read_flag
from ..native.protocol import query_parameters
from .examples import rows_of_examples, to_classes, to_number

_ROWS = ReplyForm("rows", nan_tokens=True)
_COLUMNS = ReplyForm("columns", nan_tokens=True)
_ONE_ROW = ReplyForm("native", "application/json", nan_tokens=True)
_VALUES = ReplyForm("values")

SIGNATURE = "serving_default"


def name_model(registry: Registry, headers: Mapping[str, str], place: Place) -> ModelName:
    if "label" in place:
        return ModelName(place["name"], registry.find_labelled(place["name"], place["label"]).version)
    return ModelName(place["name"], place.get("version"))


class _Verb(Protocol):
    reads = (BATCH_HEADER,)

    def __init__(self, model: ModelDescription, headers: Mapping[str, str]) -> None:
        self.model = model
        self.inline_bytes = model.decoder.inline_bytes
        self._many = read_flag(headers, BATCH_HEADER, True)
        self._plain: str | None = (
            None  # The parameters of a request that gives none, unless some are required.
        )
        with suppress(BadInput):
            self._plain = model.parameters.encode({})

    def _parameters(self, request: dict[str, Any], query: str) -> str:
        signature = request.get("signature_name")
        if signature not in (None, "", SIGNATURE):
            raise BadInput(f"unknown signature_name {str(signature)[:80]!r}; the model has {SIGNATURE!r}")
        given = request.get("parameters") or {}
        if not isinstance(given, dict):
            raise BadInput('"parameters" must be an object')
        return self.model.parameters.encode(query_parameters(self.model, query) | given)


class Predict(_Verb):
    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        model = self.model
        request = jsonio.loads(body, model.limits)
        if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
            raise BadInput('the body must be a JSON object with exactly one of "instances" and "inputs"')
        parameters = self._plain if len(request) == 1 and not options.query else None
        if parameters is None:
            parameters = self._parameters(request, options.query)
        if "inputs" in request:
            decoded, form = model.decoder.from_columns(request["inputs"]), _COLUMNS
        elif not self._many:
            decoded = structs.replace(model.decoder.from_rows([request["instances"]]), single=True)
            form = _ONE_ROW
        elif isinstance(request["instances"], list):
            decoded, form = model.decoder.from_rows(request["instances"]), _ROWS
        else:
            raise BadInput('"instances" must be a list, with one entry for each row')
        return Inference(model, decoded, form, options, parameters)

    def render(self, inference: Inference, result: Any) -> Reply:
        results = result if type(result) is bytes else result.body
        return Reply(write_reply(results, by_column=inference.form is _COLUMNS))


class _OnExamples(_Verb):
    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        model = self.model
        request = jsonio.loads(body, model.limits)
        decoded = model.plain_decoder.from_rows(rows_of_examples(request, model))
        return Inference(model, decoded, _VALUES, options, self._parameters(request, options.query))


class Classify(_OnExamples):
    def render(self, inference: Inference, result: Any) -> Reply:
        labels = self.model.options.labels
        return Reply(jsonio.dumps({"results": [to_classes(row, labels) for row in result]}, nan_tokens=True))


class Regress(_OnExamples):
    def render(self, inference: Inference, result: Any) -> Reply:
        return Reply(jsonio.dumps({"results": list(map(to_number, result))}, nan_tokens=True))
