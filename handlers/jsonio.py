"""Reading and writing JSON, and reading the formats that carry the same values."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np

from . import json_steps, media_types, memory, msgpack_steps
from .base64_text import decode_base64, encode_base64
from .charsets import decode_text, is_utf8
from .contract import BodyHints, InputLimits
from .errors import BadInput, TooLarge, UnsupportedMedia
from .to_builtins import simplify, to_builtins

_decode = msgspec.json.Decoder().decode
encode = msgspec.json.Encoder(enc_hook=simplify).encode
_AS_SQUARE = bytes.maketrans(b"{}", b"[]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_OPEN_LIST, _OPEN_OBJECT = b"[{"
_SCAN_BYTES = 1 << 20
_UNCOUNTED_BYTES = 1 << 10
_LINE_END = re.compile(rb"\r\n?|\n")
_CONTAINERS = frozenset({list, dict})
_SLIPS = {
    ("//", "/*", "#"): "JSON has no comments",
    ("```",): "remove the Markdown fence",
    ("'", "\u2018", "\u201c"): "text needs plain double quotes",
    ("True", "False", "None"): "write true, false and null in lower case",
}


def loads(body: bytes, limits: InputLimits) -> Any:
    """Parses JSON in any Unicode encoding, with bare NaN and Infinity allowed."""
    if len(body) > _UNCOUNTED_BYTES:
        body = _as_utf8(body)
        if len(body) > 2 * json_steps.STEP_BYTES:
            return _load_in_steps(body, limits)
        memory.reserve(json_steps.parsed_bytes(body))
    # Only a long body with a bracket in it can nest too deeply.
    if len(body) > 2 * limits.max_json_depth and (_OPEN_LIST in body or _OPEN_OBJECT in body):
        body = _as_utf8(body)
        check_depth(body, limits)
    try:
        return _decode(body)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return _loads_leniently(_as_utf8(body), limits)


def _load_in_steps(body: bytes, limits: InputLimits) -> Any:
    steps = []
    for step in json_steps.steps(body, limits.max_json_depth):
        memory.reserve(step.nbytes)
        steps.append(step)
    whole = json_steps.Grafting()
    for step in steps:
        with memory.borrowed(step.stop - step.start):
            text = step.document(body)
            if step.has_brackets:
                check_depth(text, limits)
            try:
                piece = _decode(text)
            except (ValueError, RecursionError, msgspec.DecodeError):
                if not is_utf8(text):
                    decode_text(body)  # Which says where in the whole.
                piece = _loads_leniently(text, limits, partial(step.place, body))
        memory.free_in_steps(whole.add(piece, step))
    return whole.value


def check_depth(body: bytes, limits: InputLimits) -> None:
    """Refuses UTF-8 JSON that nests too deeply, without parsing it."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = body.translate(_AS_SQUARE, _NOT_STRUCTURE)
    if marks.count(b"[") <= limits.max_json_depth:
        return
    marks = marks.replace(b'""', b"")
    depth = quotes = 0
    for start in range(0, len(marks), _SCAN_BYTES):
        codes = np.frombuffer(marks[start : start + _SCAN_BYTES], np.uint8)
        steps = (codes == ord("[")).view(np.int8) - (codes == ord("]")).view(np.int8)
        quotes_seen = np.cumsum(codes == ord('"'), dtype=np.int32) + quotes
        depths = np.cumsum(np.where(quotes_seen & 1, 0, steps), dtype=np.int32) + depth
        if depths.max() > limits.max_json_depth:
            raise _too_deep(limits)
        depth, quotes = int(depths[-1]), int(quotes_seen[-1])


def _too_deep(limits: InputLimits) -> TooLarge:
    return TooLarge(f"the body nests more than {limits.max_json_depth} levels deep (max_json_depth)")


def _as_utf8(body: bytes) -> bytes:
    encoding = json.detect_encoding(bytes(body[:4]))
    if encoding == "utf-8":
        return body
    memory.reserve(2 * len(body))
    return decode_text(body, encoding).encode()


def _loads_leniently(
    body: bytes, limits: InputLimits, place: Callable[[int, int], tuple[int, int]] = lambda *same: same
) -> Any:
    """The standard parser is slower, but takes NaN and says where a fault is."""
    text = decode_text(body)
    if not text.strip():
        raise BadInput("the body is empty; expected JSON")
    try:
        value = json.loads(text, parse_float=_finite)
        if "\\u" in text:
            encode(value)
    except json.JSONDecodeError as error:
        line, column = place(error.lineno, error.colno)
        raise BadInput(f"invalid JSON at line {line}, column {column}: {_cause(error)}") from None
    except RecursionError:
        raise _too_deep(limits) from None
    except UnicodeEncodeError:
        raise BadInput("invalid JSON: a \\u escape is half of a surrogate pair") from None
    except BadInput:
        raise
    except ValueError:
        raise BadInput("invalid JSON: an integer has too many digits") from None
    return value


def _cause(error: json.JSONDecodeError) -> str:
    """The parser says what it expected. For the commonest slips, say what it found instead."""
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos : error.pos + 8]
    if before.endswith(",") and after.startswith(("]", "}")):
        return f"a comma comes before the closing {after[0]}"
    for starts, cause in _SLIPS.items():
        if after.startswith(starts):
            return cause
    if error.msg == "Extra data":
        return "more follows the first value; send JSON Lines as application/x-ndjson"
    return error.msg.removesuffix(" at") + ("" if after else ", but the text ends")


def _finite(text: str) -> float:
    number = float(text)
    if math.isinf(number):
        raise BadInput(f"the number {text:.40} is too large for a 64-bit float")
    return number


def _load_lines(body: bytes, limits: InputLimits) -> list[Any]:
    values = []
    for number, line in enumerate(_lines(_as_utf8(body)), 1):
        if line.strip():
            try:
                values.append(loads(line, limits))
            except BadInput as error:
                text = str(error).replace(" at line 1, ", " at ").replace(" at line 1 ", " ")
                text = text.partition("; send JSON Lines")[0]
                raise type(error)(f"line {number}: {text}") from None
            if not len(values) % memory.STEP:
                memory.free_in_steps(values[-memory.STEP :])
    return values


def _lines(body: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(body):
        end = _LINE_END.search(body, start + json_steps.STEP_BYTES)
        stop = end.end() if end else len(body)
        lines = body[start:stop].splitlines()
        short = [line for line in lines if 0 < len(line) <= _UNCOUNTED_BYTES]  # `loads` counts the others.
        memory.reserve(json_steps.parsed_bytes(b",".join(short)))
        yield from lines
        start = stop


def _load_msgpack(body: bytes, limits: InputLimits) -> Any:
    try:
        return msgpack_steps.load(body, limits.max_json_depth)
    except TooLarge:
        raise
    except RecursionError:
        raise _too_deep(limits) from None
    except (ValueError, TypeError, OverflowError, msgspec.DecodeError) as error:
        raise BadInput(f"invalid MessagePack: {error}") from None


def is_json(media_type: str) -> bool:
    """Whether a body of this type is read as JSON."""
    return (
        media_type == media_types.JSON or media_type in media_types.UNLABELLED or media_type.endswith("+json")
    )


def value_reader(hints: BodyHints, limits: InputLimits) -> Callable[[bytes], Any]:
    """The parser for bodies of this type. JSON Lines give a list with one value a line."""
    media_type, parameters = media_types.parse_content_type(hints.content_type)
    if media_type == media_types.MSGPACK:
        return partial(_load_msgpack, limits=limits)
    if media_type != media_types.JSON_LINES and not is_json(media_type):
        raise UnsupportedMedia(
            f"this model cannot read Content-Type {media_type!r:.80}; send {media_types.JSON}"
        )
    load = _load_lines if media_type == media_types.JSON_LINES else loads
    charset = parameters.get("charset", "utf-8")
    if charset.lower().startswith("utf"):
        return lambda body: load(body, limits)
    return lambda body: load(decode_text(body, charset).encode(), limits)


def dumps(value: Any, nan_tokens: bool = False) -> bytes:
    """JSON with every float digit. NaN and infinities are null, or bare tokens if asked.

    Raises TypeError or ValueError for a value that JSON cannot hold.
    """
    try:
        body = encode(value)
    except TypeError:  # Keys such as None, True and tuples.
        body = encode(to_builtins(value))
    if nan_tokens and b"null" in body:
        return encode(_with_nan_tokens(to_builtins(value)))
    return body


def _with_nan_tokens(value: Any) -> Any:
    if type(value) is list:
        return list(map(_with_nan_tokens, value))
    if type(value) is dict:
        return {key: _with_nan_tokens(item) for key, item in value.items()}
    is_token = type(value) is float and not math.isfinite(value)
    return msgspec.Raw(json.dumps(value).encode()) if is_token else value


def unwrap_b64(value: Any) -> Any:
    """The value with each `{"b64": text}` in it, at any depth, replaced by its bytes."""
    if type(value) is list:
        return [unwrap_b64(item) if type(item) in _CONTAINERS else item for item in value]
    if type(value) is not dict:
        return value
    if len(value) == 1 and type(value.get("b64")) is str:
        try:
            return decode_base64(value["b64"])
        except ValueError:
            raise BadInput('a "b64" value is not valid base64') from None
    return {key: unwrap_b64(item) for key, item in value.items()}


def wrap_b64(value: Any, text_too: bool = False) -> Any:
    """A plain value with all bytes in it, and all text if asked, written as `{"b64": text}`."""
    if type(value) is list:
        return [wrap_b64(item, text_too) for item in value]
    if type(value) is dict:
        return {key: wrap_b64(item, text_too or key.endswith("_bytes")) for key, item in value.items()}
    if text_too and type(value) is str:
        value = value.encode()
    return {"b64": encode_base64(value)} if type(value) is bytes else value
