"""MLServer's `content_type` parameter, which says what a tensor's elements stand for."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

from carpool.handlers import jsonio
from carpool.handlers.base64_text import decode_base64, encode_base64
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import object_array, show

from ...wire.v2.messages import Values, text_in
from ...wire.v2.tensors import Array, byte_strings

REQUEST_TYPES = ("np", "pd", "str")
TENSOR_TYPES = ("np", "str", "base64", "datetime", "pd_json", "pillow_image")
OUTPUT_TYPES = ("np", "str", "base64", "datetime")


def content_type_in(parameters: Values, known: tuple[str, ...]) -> str:
    name = text_in(parameters, "content_type")
    if name and name not in known:
        raise BadInput(f"content_type {show(name)} is not known here; expected one of {', '.join(known)}")
    return name


def decode(name: str, array: Array, content_type: str, limits: InputLimits, keeps_times: bool) -> Array:
    """With `keeps_times`, dates become objects; otherwise they are checked, and stay text."""
    if content_type in ("", "np"):
        return array
    if not array.dtype.hasobject:
        raise BadInput(f"input {show(name)} has content_type {content_type}, which needs datatype BYTES")
    readers: dict[str, Callable[[Any], Any]] = {
        "str": _text,
        "base64": _from_base64,
        "pillow_image": _from_base64,
        "datetime": _time if keeps_times else lambda item: _time(item).isoformat(),
        "pd_json": lambda item: jsonio.loads(item.encode() if type(item) is str else item, limits),
    }
    try:
        return _mapped(array, readers[content_type])
    except ValueError as error:
        raise BadInput(f"input {show(name)} is not valid as {content_type}: {error!s:.200}") from None


def as_text(array: Array) -> Array | None:
    """None if an element is not UTF-8."""
    try:
        return _mapped(array, _text)
    except UnicodeDecodeError:
        return None


def to_base64(array: Array) -> Array:
    return object_array([encode_base64(item) for item in byte_strings(array)]).reshape(array.shape)


def _mapped(array: Array, function: Callable[[Any], Any]) -> Array:
    return object_array([function(item) for item in array.ravel().tolist()]).reshape(array.shape)


def _text(item: Any) -> Any:
    return item.decode() if type(item) is bytes else item


def _time(item: str | bytes) -> datetime:
    return datetime.fromisoformat(_text(item))


def _from_base64(item: str | bytes) -> bytes:
    """What is not base64 is taken to be the bytes themselves, as gRPC clients send them."""
    encoded = item.encode() if isinstance(item, str) else item
    try:
        return decode_base64(encoded, strict=True)
    except ValueError:
        return encoded
