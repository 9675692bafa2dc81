"""gzip and deflate bodies."""

from __future__ import annotations

import io
import zlib

from . import memory
from .contract import InputLimits
from .errors import BadInput, TooLarge, UnsupportedMedia

_GZIP, _ZLIB, _RAW = 31, 15, -15  # zlib's `wbits` for each framing.
_GZIP_MAGIC = b"\x1f\x8b"
_STEP_BYTES = 4 << 10  # Which inflate to 4 MiB at most.
_MAX_CODINGS = 2


def inflate(body: bytes, content_encoding: str, limits: InputLimits) -> bytes:
    """The plain body. Its first bytes decide the framing, since some clients mislabel it."""
    codings = [name for name in content_encoding.lower().replace(",", " ").split() if name != "identity"]
    if len(codings) > _MAX_CODINGS or not {"gzip", "x-gzip", "deflate"}.issuperset(codings):
        raise UnsupportedMedia(
            f"Content-Encoding {content_encoding!r:.80} is not supported; use gzip or deflate"
        )
    for coding in reversed(codings):
        try:
            if body.startswith(_GZIP_MAGIC):
                body = _inflate(body, _GZIP, limits)
            elif len(body) > 1 and body[0] & 0x8F == 8 and int.from_bytes(body[:2]) % 31 == 0:
                body = _inflate(body, _ZLIB, limits)
            elif coding == "deflate":
                body = _inflate(body, _RAW, limits)
        except zlib.error as error:
            raise BadInput(f"the {coding} body is damaged: {str(error).rpartition(': ')[2]}") from None
    return body


def _inflate(body: bytes, framing: int, limits: InputLimits) -> bytes:
    plain = io.BytesIO()  # It grows in place, where a join would need the memory twice.
    room, position = limits.max_inflated_bytes, 0
    stream = zlib.decompressobj(framing)
    while position < len(body):
        if stream.eof:
            if framing != _GZIP:
                raise zlib.error("there is data after its end")
            stream = zlib.decompressobj(framing)  # Joined gzip files are one gzip file.
        step = body[position : position + _STEP_BYTES]
        piece = stream.decompress(step, room + 1)
        room -= len(piece)
        if room < 0:
            raise TooLarge(
                f"the body inflates to more than {limits.max_inflated_bytes} bytes (max_inflated_bytes)"
            )
        memory.reserve(len(piece))
        plain.write(piece)
        position += len(step) - len(stream.unused_data)
    if not stream.eof:
        raise zlib.error("it is cut short")
    return plain.getvalue()


def compress(body: bytes, coding: str) -> bytes:
    """`coding` is "gzip" or "deflate". The lowest level is used: replies are waited for."""
    return zlib.compress(body, 1, {"gzip": _GZIP, "deflate": _ZLIB}[coding])
