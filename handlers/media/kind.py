"""Images, audio and raw bytes: which annotations ask for them, and who handles each."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Annotated, Any, get_args, get_origin

import numpy as np

from ..contract import Decoder, InputLimits, InputSpec, Joiner
from .schema import Audio, Pixels, SampleRate


def describe(name: str, annotation: Any) -> InputSpec | None:
    """The input that this annotation asks for, or None if it is of another kind."""
    holder, item, marks = _take_apart(annotation)
    pixels, rate = _mark(marks, Pixels), _mark(marks, SampleRate)
    if rate and item is not Audio:
        raise TypeError(f"{name}: carpool.SampleRate goes on list[carpool.Audio]")
    if pixels or _is_image(item):
        return _image_spec(name, holder, item, pixels or Pixels())
    if item is Audio:
        return InputSpec(name, "audio", options={"rate": rate.rate if rate else None})
    if item is bytes:
        return InputSpec(name, "bytes")
    if holder is Audio or _is_image(holder):
        wanted = "carpool.Audio" if holder is Audio else "PIL.Image.Image"
        raise TypeError(f"{name}: a model takes a whole batch, so annotate it as list[{wanted}]")
    return None


def decoder(spec: InputSpec, limits: InputLimits) -> Decoder:
    if spec.kind == "image":
        from .images import ImageDecoder

        return ImageDecoder(spec, limits)
    if spec.kind == "audio":
        from .audio import AudioDecoder

        return AudioDecoder(spec, limits)
    from .blobs import BytesDecoder

    return BytesDecoder(spec, limits)


def joiner(spec: InputSpec, annotation: Any) -> Joiner:
    if spec.kind == "image":
        from .image_batches import ImageJoiner

        return ImageJoiner(_mark(_take_apart(annotation)[2], Pixels) or Pixels(), spec.options["batch"])
    if spec.kind == "audio":
        from .audio import AudioJoiner

        return AudioJoiner()
    from .blobs import BytesJoiner

    return BytesJoiner()


def _image_spec(name: str, holder: Any, item: Any, pixels: Pixels) -> InputSpec:
    if _is_image(item):
        batch = "images"
        if pixels.scale is not None or pixels.layout != "HWC" or pixels.mode == "BGR":
            raise TypeError(f"{name}: scale, layout and mode 'BGR' are for arrays, not for PIL images")
    elif _is_array(item):
        batch = "arrays"
    elif _is_array(holder):
        batch = "array"
    else:
        raise TypeError(
            f"{name}: carpool.Pixels goes on np.ndarray, list[np.ndarray] or list[PIL.Image.Image]"
        )
    options = {
        "batch": batch,
        "size": pixels.size,
        "mode": pixels.mode,
        "layout": pixels.layout,
        "formats": pixels.formats,
        "transformed": pixels.transform is not None,
    }
    return InputSpec(name, "image", options=options)


def _take_apart(annotation: Any) -> tuple[Any, Any, list[Any]]:
    """The bare type, its item type if it is a list, and what `Annotated` adds to either."""
    holder, marks = _unwrap(annotation)
    if get_origin(holder) not in (list, Sequence) or not get_args(holder):
        return holder, None, marks
    item, item_marks = _unwrap(get_args(holder)[0])
    return holder, item, marks + item_marks


def _unwrap(annotation: Any) -> tuple[Any, list[Any]]:
    annotation = getattr(annotation, "__value__", annotation)  # A `type` statement's alias.
    if get_origin(annotation) is Annotated:
        bare, *marks = get_args(annotation)
        return bare, marks
    return annotation, []


def _mark(marks: list[Any], wanted: type) -> Any:
    return next((mark for mark in marks if isinstance(mark, wanted)), None)


def _is_array(annotation: Any) -> bool:
    return (get_origin(annotation) or annotation) is np.ndarray


def _is_image(annotation: Any) -> bool:
    # Whoever names the class has imported it. The module is an easy slip, with only one meaning.
    module = sys.modules.get("PIL.Image")
    return module is not None and (annotation is module or annotation is getattr(module, "Image", module))
