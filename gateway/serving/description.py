"""What one version of a model takes and gives. It is all that a protocol needs, and it never changes."""

from __future__ import annotations

from msgspec import Struct

from carpool.handlers.contract import BodyHints, Decoder, InputLimits
from carpool.handlers.inputs import decoder_for

from ..config.options import ModelOptions, ServerOptions
from ..model.signature import Signature
from .parameters import Parameters


class ModelName(Struct, frozen=True):
    """What a request calls its model."""

    name: str
    version: str | None = None  # None leaves the choice to the server.


class ModelDescription(Struct, frozen=True, eq=False):
    name: str
    version: str
    options: ModelOptions
    signature: Signature
    limits: InputLimits
    decoder: Decoder
    parameters: Parameters
    hints: BodyHints  # How the options say that a native body is laid out.

    __hash__ = object.__hash__


def describe_model(
    name: str,
    options: ModelOptions,
    signature: Signature,
    limits: InputLimits,
    decoder: Decoder | None = None,
) -> ModelDescription:
    return ModelDescription(
        name,
        str(options.version),
        options,
        signature,
        limits,
        decoder or decoder_for(signature.inputs, limits),
        Parameters(signature.parameters, signature.any_parameter),
        BodyHints(many=options.batch_input, orient=options.orient),
    )


def input_limits(options: ServerOptions) -> InputLimits:
    return InputLimits(**{name: getattr(options, name) for name in InputLimits.__struct_fields__})
