"""The DataFrame and Series kinds of input."""

from __future__ import annotations

import sys
import typing
from typing import Any

from ..annotations import unwrap
from ..arrow_frames import takes_arrow
from ..contract import Decoder, InputLimits, InputSpec, Joiner
from .decoding import FrameDecoder, SeriesDecoder
from .schema import Columns, ModelColumns, type_name


def describe(name: str, annotation: Any) -> InputSpec | None:
    """The spec of a parameter annotated as a DataFrame or a Series; None for any other."""
    pandas = sys.modules.get("pandas")  # Whoever names its classes has imported it.
    base, extras = unwrap(annotation)
    schemas = [extra for extra in extras if isinstance(extra, Columns)]
    origin = typing.get_origin(base) or base
    is_arrow = takes_arrow(origin)
    if not is_arrow and (pandas is None or not (origin is pandas.DataFrame or origin is pandas.Series)):
        if schemas:
            raise TypeError(
                f"parameter {name!r}: Columns goes on pd.DataFrame, pd.Series or their kin, not {base!r}"
            )
        return None
    if len(schemas) > 1:
        raise TypeError(f"parameter {name!r} has more than one Columns")
    for extra in extras:
        if type(extra).__module__.startswith("carpool.") and not isinstance(extra, Columns):
            raise TypeError(
                f"parameter {name!r}: {type(extra).__name__} does not apply to a table; use Columns"
            )
    columns = schemas[0].columns if schemas else None
    options = {"arrow": True} if is_arrow else {}
    if schemas and isinstance(schemas[0], ModelColumns):
        options["from_model"] = True
    if origin.__name__ != "Series":
        return InputSpec(name, "frame", columns=columns, options=options)
    if columns is not None and len(columns) > 1:
        raise TypeError(f"parameter {name!r}: a Series has one column, but Columns declares {len(columns)}")
    if columns is None and typing.get_args(base):
        columns = ((name, type_name(typing.get_args(base)[0])),)
    return InputSpec(name, "series", columns=columns, options=options)


def decoder(spec: InputSpec, limits: InputLimits) -> Decoder:
    return (SeriesDecoder if spec.kind == "series" else FrameDecoder)(spec, limits)


def joiner(spec: InputSpec, annotation: Any) -> Joiner:
    from .joining import ArrowJoiner, FrameJoiner, SeriesJoiner  # pandas, which the front does without.

    if spec.options.get("arrow"):
        name = spec.columns[0][0] if spec.columns else spec.name
        return ArrowJoiner(unwrap(annotation)[0], name if spec.kind == "series" else None)
    if spec.kind == "series":
        return SeriesJoiner(spec.columns[0][0] if spec.columns else None)
    return FrameJoiner()
