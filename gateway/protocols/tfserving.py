"""TensorFlow Serving's and KServe v1's `:predict`, in row and column form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from carpool.handlers import jsonio
from carpool.handlers.errors import BadInput
from carpool.handlers.forms import ReplyForm

from ..models.job import Inference
from ..models.registry import Registry
from ..models.served import ServedModel
from .base import Head, Protocol, Reply, Route, read_flag, read_terms
from .native import BATCH_HEADER, query_parameters

_ROWS = ReplyForm("rows", nan_tokens=True)
_COLUMNS = ReplyForm("columns", nan_tokens=True)
_ONE_ROW = ReplyForm("native", "application/json", nan_tokens=True)


class Predict(Protocol):
    model: ServedModel

    def __init__(self, registry: Registry, head: Head, place: Mapping[str, str]) -> None:
        self.model = model = registry.find(place["name"], place.get("version"))
        self.inline_bytes = model.decoder.inline_bytes
        self._many = read_flag(head.headers, BATCH_HEADER, True)
        self._terms = read_terms(head.headers)
        self._query = query_parameters(model, head.query)

    def parse(self, body: bytes) -> Inference:
        model = self.model
        request = jsonio.loads(body, model.limits)
        if not isinstance(request, dict) or ("instances" in request) == ("inputs" in request):
            raise BadInput('the body must be a JSON object with exactly one of "instances" and "inputs"')
        signature = request.get("signature_name")
        if signature not in (None, "", "serving_default"):
            raise BadInput(f"unknown signature_name {str(signature)[:80]!r}; the model has 'serving_default'")
        given = request.get("parameters") or {}
        if not isinstance(given, dict):
            raise BadInput('"parameters" must be an object')
        parameters = model.parameters.encode(self._query | given)
        if "inputs" in request:
            decoded, form = model.decoder.from_columns(request["inputs"]), _COLUMNS
        elif not self._many:
            decoded = structs.replace(model.decoder.from_rows([request["instances"]]), single=True)
            form = _ONE_ROW
        elif isinstance(request["instances"], list):
            decoded, form = model.decoder.from_rows(request["instances"]), _ROWS
        else:
            raise BadInput('"instances" must be a list, with one entry for each row')
        return Inference(model, decoded, form, self._terms, parameters)

    def render(self, inference: Inference, result: Any) -> Reply:
        template = b'{"outputs":%b}' if inference.form is _COLUMNS else b'{"predictions":%b}'
        return Reply(template % (result if type(result) is bytes else result.body))


ROUTES = [
    Route("/v1/models/{name}:predict", Predict),
    Route("/v1/models/{name}/versions/{version}:predict", Predict),
]
