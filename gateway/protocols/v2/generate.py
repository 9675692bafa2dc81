"""`generate` and `generate_stream`: flat JSON, as for Triton, or else tensors, as for MLServer."""

from __future__ import annotations

from typing import Any

from carpool.handlers import jsonio
from carpool.handlers.contract import BodyHints
from carpool.handlers.errors import BadInput
from carpool.handlers.forms import ReplyForm
from carpool.handlers.results import SOLE_OUTPUT
from carpool.handlers.tensors import show

from ...serving.request import Inference, RequestOptions
from ...wire.http import Reply
from ...wire.v2.messages import text_in
from .options import RESERVED, model_parameters, request_options
from .rest import Infer

_VALUES = ReplyForm("values")
_TEXT_INPUT, _TEXT_OUTPUT = "text_input", "text_output"


class Generate(Infer):
    def parse_json(self, value: Any, rest: memoryview, options: RequestOptions) -> Inference:
        if type(value) is not dict:
            raise BadInput(f"the body is {show(value)}; expected an object with {_TEXT_INPUT!r}")
        if _holds_tensors(value.get("inputs")):
            return super().parse_json(value, rest, options)
        model, nested = self.model, value.pop("parameters", None) or {}
        if type(nested) is not dict:
            raise BadInput(f"parameters is {show(nested)}; expected an object")
        request_id = text_in(value, "id")
        fields = {name: item for name, item in (nested | value).items() if name != "id"}
        if not model.parameters.takes("stream"):
            fields.pop("stream", None)  # Callers of Triton's LLM backends send it; here the route decides.
        decoded = model.plain_decoder.from_value(self._take_input(fields), BodyHints())
        options = request_options(options, request_id, fields)
        return Inference(model, decoded, _VALUES, options, model_parameters(model, fields), self.streams)

    def _take_input(self, fields: dict[str, Any]) -> Any:
        """Takes the input out of the fields, which leaves the parameters."""
        specs = self.model.signature.inputs
        if len(specs) > 1:
            return {spec.name: fields.pop(spec.name) for spec in specs if spec.name in fields}
        spec = specs[0]
        for name in (spec.name, _TEXT_INPUT):
            if name in fields:
                value = fields.pop(name)
                return [value] if spec.shape and type(value) is not list else value
        parameters = self.model.parameters.specs
        names = [name for name in fields if name not in RESERVED and name not in parameters]
        if not names or spec.kind not in ("json", "frame") or (spec.schema or {}).get("type") == "string":
            raise BadInput(f"the body lacks {_TEXT_INPUT!r}, or the input's own name, {spec.name!r}")
        return {name: fields.pop(name) for name in names}

    def render_result(self, inference: Inference, result: Any) -> Reply:
        if inference.form is not _VALUES:
            return super().render_result(inference, result)
        value = result[0] if len(result) == 1 else result
        if type(value) is not dict:
            value = {_TEXT_OUTPUT if type(value) is str else SOLE_OUTPUT: value}
        model = self.model
        own = {"id": inference.options.id, "model_name": model.name, "model_version": model.version}
        return Reply(jsonio.dumps(own | value))


class GenerateStream(Generate):
    streams = True


def _holds_tensors(inputs: Any) -> bool:
    return type(inputs) is list and any(type(item) is dict and "datatype" in item for item in inputs)
