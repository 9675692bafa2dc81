"""Makes a request ready for its model's queue."""

from __future__ import annotations

from carpool.handlers.forms import ReplyForm

from ...serving.description import ModelDescription
from ...serving.request import Inference, RequestOptions
from ...wire.v2.messages import Request, flag_in
from .content_types import REQUEST_TYPES, content_type_in
from .inputs import is_unbatched, read_inputs, sample_names
from .options import model_parameters, request_options
from .outputs import PLAIN, Asked, Wanted, read_wishes
from .shared_memory import SharedMemory

TENSORS = ReplyForm("tensors")
FLAT = ReplyForm("flat")


def to_inference(
    model: ModelDescription,
    request: Request,
    options: RequestOptions,
    memory: SharedMemory,
    over_grpc: bool = False,
) -> Inference:
    """Its state is a `Wanted`."""
    parameters = request.parameters or {}
    options = request_options(options, request.id, parameters)
    encoded = model_parameters(model, parameters)
    content_type = content_type_in(parameters, REQUEST_TYPES)
    uses_codecs = content_type or any(
        tensor.parameters and tensor.parameters.get("content_type") for tensor in request.inputs
    )
    binary = over_grpc or flag_in(parameters, "binary_data_output")
    wanted = Wanted(
        read_wishes(request, binary, memory),
        Asked(binary),
        "STRING" if any(tensor.datatype == "STRING" for tensor in request.inputs) else "BYTES",
        content_type if uses_codecs else None,
        tuple(sample_names(model, request)),
        is_unbatched(model, request),
    )
    form = FLAT if wanted == PLAIN else TENSORS
    if wanted.named:
        form = ReplyForm("tensors", outputs=tuple(wanted.named))
    return Inference(
        model, read_inputs(model, request, content_type, memory), form, options, encoded, False, wanted
    )
