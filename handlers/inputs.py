"""Chooses the handler for each of a model's inputs. Those for tables and media load only when needed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from msgspec import structs

from .annotations import array_schema, is_array, item_annotation, optional_array, packages_named, unwrap
from .arrays import ArrayDecoder, ArrayJoiner
from .arrow_frames import takes_arrow
from .contract import Decoder, InputLimits, InputSpec, Joiner
from .item_types import json_schema
from .items import ItemDecoder, ItemJoiner
from .named import NamedInputs, SoleInput
from .schema import Tensor, TensorRole
from .shared_arrays import SharedArrayJoiner

_PACKAGES = {"frame": "tables", "series": "tables", "image": "media", "audio": "media", "bytes": "media"}
_CHOICES = (
    "list, list[T], np.ndarray, pd.DataFrame, pd.Series, list[PIL.Image.Image], list[carpool.Audio] "
    "or list[bytes]"
)


def _handler(package: str) -> Any:
    return import_module(f".{package}.kind", __package__)


def describe_inputs(annotations: Mapping[str, Any]) -> tuple[InputSpec, ...]:
    """Raises TypeError for an annotation that no handler takes."""
    if not annotations:
        raise TypeError(f"a model needs a positional parameter for its batch, annotated as {_CHOICES}")
    specs = tuple(_describe(name, annotation) for name, annotation in annotations.items())
    if all(spec.optional for spec in specs):
        raise TypeError(f"a model needs one input that is not optional: take '| None' off {specs[0].name!r}")
    return specs


def _describe(name: str, annotation: Any) -> InputSpec:
    if (array := optional_array(annotation)) is not None:
        return structs.replace(_describe(name, array), optional=True)
    bare, markers = unwrap(annotation)
    item = item_annotation(bare)
    modules = [f"{module}." for module in packages_named(annotation)]
    spec: InputSpec | None = None
    if takes_arrow(bare) or any(m.startswith(("pandas.", f"{__package__}.tables.")) for m in modules):
        spec = _handler("tables").describe(name, annotation)
    elif unwrap(item)[0] is bytes or any(m.startswith(("PIL.", f"{__package__}.media.")) for m in modules):
        spec = _handler("media").describe(name, annotation)
    elif is_array(bare):
        schema = array_schema(annotation)
        roles = [marker.value for marker in markers if isinstance(marker, TensorRole)]
        options = {"role": roles[0]} if roles else {}
        spec = InputSpec(name, "array", schema.dtype, schema.shape, options=options)
    elif any(isinstance(marker, Tensor) for marker in (*markers, *unwrap(item)[1])):
        raise TypeError(f"parameter {name!r}: Tensor describes an np.ndarray, not {_spell(bare)}")
    elif item is not None:
        try:
            spec = InputSpec(name, "json", schema=json_schema(item))
        except TypeError as error:
            raise TypeError(
                f"parameter {name!r} is annotated {_spell(bare)}, but {str(error).splitlines()[0]}. "
                f"Use {_CHOICES}, where T is a JSON type, a dataclass, a TypedDict, a Struct "
                "or a pydantic model"
            ) from None
    if spec is None:
        raise TypeError(
            f"parameter {name!r} is annotated {_spell(bare)}, but a model is given a whole batch: "
            f"use {_CHOICES}. A request parameter goes after a * in the signature"
        )
    return spec


def _spell(annotation: Any) -> str:
    return annotation.__name__ if isinstance(annotation, type) else repr(annotation)


def decoder_for(specs: Sequence[InputSpec], limits: InputLimits) -> Decoder:
    decoders = [_decoder(spec, limits) for spec in specs]
    return (
        SoleInput(specs[0], decoders[0], limits) if len(specs) == 1 else NamedInputs(specs, decoders, limits)
    )


def _decoder(spec: InputSpec, limits: InputLimits) -> Decoder:
    if spec.kind == "json":
        return ItemDecoder(spec, limits)
    if spec.kind == "array":
        return ArrayDecoder(spec, limits)
    decoder: Decoder = _handler(_PACKAGES[spec.kind]).decoder(spec, limits)
    return decoder


def joiner_for(spec: InputSpec, annotation: Any) -> Joiner:
    if spec.kind == "json":
        return ItemJoiner(spec.name, item_annotation(unwrap(annotation)[0]))
    if spec.kind == "array":
        return SharedArrayJoiner() if spec.has_role(TensorRole.SHARED) else ArrayJoiner()
    joiner: Joiner = _handler(_PACKAGES[spec.kind]).joiner(spec, annotation)
    return joiner
