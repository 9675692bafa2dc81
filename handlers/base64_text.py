"""Base64, as clients write it."""

from __future__ import annotations

import binascii

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def encode_base64(data: bytes) -> str:
    return binascii.b2a_base64(data, newline=False).decode()


def decode_base64(text: str | bytes, strict: bool = False) -> bytes:
    """Standard or URL-safe, padded or not, with any white space. Raises `ValueError`.

    Most plain words pass for that. So where text may not be base64 at all, `strict` allows only line breaks.
    """
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raw = text.encode("ascii", "replace") if isinstance(text, str) else text
    if strict:
        return binascii.a2b_base64(raw.translate(None, b"\r\n"), strict_mode=True)
    raw = raw.translate(_URL_SAFE, b" \t\r\n\v\f").rstrip(b"=")
    return binascii.a2b_base64(raw + b"=" * (-len(raw) % 4), strict_mode=True)
