"""A request's `parameters`: those that the protocol reserves, and those that are the model's."""

from __future__ import annotations

import random
import uuid

from msgspec import structs

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from ...model.context import SequenceStep
from ...serving.description import ModelDescription
from ...serving.request import RequestOptions
from ...wire.v2.messages import Values, count_in, flag_in
from ..base import MAX_REQUEST_ID_CHARS

RESERVED = frozenset(
    {"binary_data_output", "content_type", "headers", "priority", "timeout"}
    | {"sequence_id", "sequence_start", "sequence_end"}
)

_random_bits = random.Random().getrandbits
_ID_PATTERN = f"%08x{str(uuid.uuid4())[8:24]}%012x"


def new_id() -> str:
    """A UUID with 80 fresh bits, at a quarter of the cost of `uuid4`."""
    return _ID_PATTERN % (_random_bits(32), _random_bits(48))


def request_options(
    from_headers: RequestOptions, request_id: str | None, parameters: Values
) -> RequestOptions:
    """The body wins over the headers, except that the shorter deadline holds."""
    if request_id and len(request_id) > MAX_REQUEST_ID_CHARS:
        raise BadInput(f"id must be at most {MAX_REQUEST_ID_CHARS} characters")
    timeout, priority, sequence = from_headers.timeout, from_headers.priority, None
    if parameters:
        if seconds := count_in(parameters, "timeout") / 1e6:
            timeout = min(seconds, timeout or seconds)
        priority = count_in(parameters, "priority") or priority
        sequence = _sequence(parameters)
    request_id = request_id or from_headers.id or new_id()
    return structs.replace(from_headers, id=request_id, timeout=timeout, priority=priority, sequence=sequence)


def model_parameters(model: ModelDescription, parameters: Values) -> str:
    return model.parameters.encode(
        {
            name: value
            for name, value in parameters.items()
            if name not in RESERVED and not name.startswith("triton_")
        }
    )


def _sequence(parameters: Values) -> SequenceStep | None:
    name = parameters.get("sequence_id")
    if type(name) is not str:
        name = count_in(parameters, "sequence_id")
    elif len(name) > MAX_REQUEST_ID_CHARS:
        raise BadInput(f"sequence_id {show(name)} is over {MAX_REQUEST_ID_CHARS} characters")
    start, end = flag_in(parameters, "sequence_start"), flag_in(parameters, "sequence_end")
    if not name and (start or end):
        raise BadInput("sequence_start and sequence_end need a sequence_id that is not 0 or empty")
    return SequenceStep(name, start, end) if name else None
