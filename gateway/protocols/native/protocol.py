"""`POST /{name}`: the body is the input, the reply is the bare result, the query string the parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, cast, get_args
from urllib.parse import parse_qsl

from carpool.handlers.contract import NO_ROWS, BodyHints, Orient
from carpool.handlers.errors import BadInput, NoRows
from carpool.handlers.forms import ReplyForm
from carpool.handlers.media_types import EVENT_STREAM, qualities

from ...serving.description import ModelDescription
from ...serving.request import Inference, RequestOptions
from ...wire.http import JSON, Reply
from ...wire.native import BATCH_HEADER
from ..base import Protocol, read_flag

MAX_QUERY_FIELDS = 1000

_MOST_QUERIES = 64
_LONGEST_QUERY = 128


class Native(Protocol):
    reads = ("content-type", "accept", "x-orient", "x-output-orient", BATCH_HEADER)
    bare = True
    error_event = b"event: error\n"

    def __init__(self, model: ModelDescription, headers: Mapping[str, str]) -> None:
        self.model = model
        options = model.options
        many = read_flag(headers, BATCH_HEADER, options.batch_input)
        hints = BodyHints(
            headers.get("content-type", ""), many, _orient(headers, "x-orient") or options.orient
        )
        self.inline_bytes = model.decoder.inline_bytes
        self._read = model.decoder.reader(hints)
        output_orient = _orient(headers, "x-output-orient") or options.output_orient
        accept = headers.get("accept", "")
        self._streams = model.signature.streams and _takes_events(accept)
        self._form = ReplyForm("native", JSON if self._streams else accept, output_orient)
        self._by_query: dict[str, str] = {}  # Parameters that have been read before.

    def parse(self, body: bytes, options: RequestOptions) -> Inference:
        parameters = self._by_query.get(options.query)
        if parameters is None:
            parameters = self._read_parameters(options.query)
        try:
            decoded = self._read(body)
        except NoRows:
            decoded = NO_ROWS
        return Inference(self.model, decoded, self._form, options, parameters, self._streams)

    def _read_parameters(self, query: str) -> str:
        parameters = self.model.parameters.encode(query_parameters(self.model, query))
        if len(self._by_query) >= _MOST_QUERIES:
            self._by_query.clear()
        if len(query) <= _LONGEST_QUERY:
            self._by_query[query] = parameters
        return parameters

    def render(self, inference: Inference, result: Any) -> Reply:
        return Reply(result) if type(result) is bytes else Reply(result.body, result.content_type)


def _takes_events(accept: str) -> bool:
    """Events are the default, and win a tie: only a caller that names JSON, or refuses them, goes without."""
    named = qualities(accept)
    if EVENT_STREAM in named:
        return named[EVENT_STREAM] > 0 and named[EVENT_STREAM] >= named.get(JSON, 0)
    return not named.get(JSON)


def query_parameters(model: ModelDescription, query: str) -> dict[str, Any]:
    if not query:
        return {}
    try:
        pairs = parse_qsl(query, keep_blank_values=True, errors="strict", max_num_fields=MAX_QUERY_FIELDS)
    except UnicodeError:
        raise BadInput("the query string is not valid UTF-8") from None
    except ValueError:
        raise BadInput(f"the query string has more than {MAX_QUERY_FIELDS} fields") from None
    return model.parameters.read_query(pairs)


def _orient(headers: Mapping[str, str], name: str) -> Orient | None:
    text = headers.get(name)
    if text is not None and text not in get_args(Orient):
        raise BadInput(f"header {name} must be one of {', '.join(get_args(Orient))}; got {text[:40]!r}")
    return cast(Orient | None, text)
