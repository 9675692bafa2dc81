"""From bytes to text.

A statistical detector is no help with the few encodings taken here. On short files, charset-normalizer reads
Windows-1252 such as "€5" as UTF-16, refuses "jää", and takes Mac Roman and Shift JIS for Windows-1252.
"""

from __future__ import annotations

import codecs
import json
import re

from .errors import BadInput, UnsupportedMedia

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
# What Western text in Windows-1252 does not hold, but text in other code pages or in part UTF-8 does.
_NOT_1252 = re.compile(
    rb"[\x81\x8d\x8f\x90\x9d]|[\x80-\x9f\xa1-\xff]{4}|[\xc0-\xff]{3}|[\xc2\xc3][\x80-\xbf]|\xe2\x80"
    rb"|[A-Za-z][\x82-\x84\x86-\x8c\x8e\x98\x9b\x9f](?![A-Z])|[a-z][\xa3\xa5\xb3\xb9\xbf][a-z]"
)
_STEP = 1 << 20


def as_utf8(body: bytes, charset: str | None = None, *, strict: bool = True) -> bytes:
    """A file in UTF-8: by its byte order mark, else the named charset, else UTF-16, UTF-8 or Windows-1252.

    With `strict`, bytes that look like another code page are refused.
    """
    if body.startswith(codecs.BOM_UTF8):
        body, charset = body[3:], "utf-8"
    elif body.startswith(_MARKS):
        return decode_text(body).encode()
    elif charset is None:
        charset = _unmarked_utf16(body[:256])
    if (charset is None or charset.lower() in ("utf-8", "utf8")) and is_utf8(body):
        return body
    if charset is None:
        if strict:
            _refuse_other_code_pages(body)
        charset = "cp1252"
    elif charset.lower() in ("iso-8859-1", "latin-1", "latin1") and not _NOT_1252.search(body):
        charset = "cp1252"  # As on the web, whoever says Latin-1 means Windows-1252.
    return decode_text(body, charset).encode()


def decode_text(body: bytes, charset: str | None = None) -> str:
    """Text by its byte order mark, else by the named charset, else as UTF-8."""
    if body.startswith(_MARKS):
        charset = json.detect_encoding(bytes(body[:4]))
    try:
        name = codecs.lookup(charset or "utf-8").name
        if name in ("punycode", "idna") or "escape" in name:  # Python's own; no client means them.
            raise LookupError(name)
    except (LookupError, ValueError):
        raise UnsupportedMedia(f"unknown charset {charset!r:.50}; send UTF-8") from None
    try:
        return body.decode(name)
    except LookupError:
        raise UnsupportedMedia(f"{name} is not a charset; send UTF-8") from None
    except UnicodeError as error:
        start = getattr(error, "start", 0)
        line = body.count(b"\n", 0, start) + 1
        raise BadInput(
            f"the body is not valid {name.upper()} text at line {line} (byte {start}); save it as UTF-8"
        ) from None


def _unmarked_utf16(head: bytes) -> str | None:
    zeros = head.count(0)
    if 0 not in head[:2] and zeros < max(len(head) // 4, 1):
        return None
    return "utf-16-le" if head[1::2].count(0) * 2 > zeros else "utf-16-be"


def is_utf8(body: bytes) -> bool:
    if body.isascii():
        return True
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for start in range(0, len(body), _STEP):
            decoder.decode(body[start : start + _STEP], final=start + _STEP >= len(body))
    except UnicodeDecodeError:
        return False
    return True


def _refuse_other_code_pages(body: bytes) -> None:
    for start in range(0, len(body), _STEP // 16):
        if odd := _NOT_1252.search(body, start, start + _STEP // 16 + 4):
            line = body.count(b"\n", 0, odd.start()) + 1
            raise BadInput(
                f"line {line}: the file's encoding is neither UTF-8 nor Windows-1252; save it as UTF-8, or "
                "name the encoding, as in Content-Type: text/csv; charset=windows-1251"
            )
