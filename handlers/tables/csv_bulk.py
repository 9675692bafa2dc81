"""The quick way through a long CSV file: pandas' parser, with checks for all that it forgives.

pandas pads short rows, drops leading zeros and passes whole numbers through floats. So it is trusted only
with columns of plain numbers, and hands over the others as text. On any doubt the result is None, and the
file is read cell by cell.
"""

from __future__ import annotations

import io
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from .. import memory
from ..contract import InputLimits
from ..tensors import EXACT_IN_FLOAT
from .csv_header import Header
from .csv_text import NO_SEPARATOR, PADDING
from .layout import check_size, steps
from .numbers import decimal_marks, plain_numbers

_BLOCK = 1 << 16  # Bytes checked at a time: they stay in the cache.
_CHUNK_CELLS = 1 << 18
_QUOTE, _CR, _LF = b'"\r\n'


def read_bulk(
    body: bytes, start: int, header: Header, types: Mapping[int, str | None], limits: InputLimits
) -> list[Any] | None:
    """Every column of the file: an array of numbers, or else a list of cells."""
    sample = header.sample
    width = len(header.names or sample[0])
    if not sample or any(len(row) != width for row in sample) or body.find(b"\0", start) >= 0:
        return None
    separator = "\x1f" if header.separator == NO_SEPARATOR else header.separator
    if not separator.isascii() or separator == " " or body.startswith(b"\xef\xbb\xbf", start):
        return None
    codes = np.frombuffer(body, np.uint8, offset=start)
    has_quotes = body.find(b'"', start) >= 0
    if (has_quotes and not _quotes_are_regular(codes, ord(separator))) or (
        b"\r" in body and _has_lone_cr(codes)
    ):
        return None
    mark = "," if header.style.mark == "," else "."
    guesses = {
        place: guess
        for place in range(width)
        if (header.names is None or header.names[place])
        and (guess := _guess([row[place] for row in sample], types.get(place), header, mark))
    }
    sizes = {
        place: size
        for place in range(width)
        if place not in guesses and (size := _fixed_size([row[place] for row in sample]))
    }
    parse = partial(_parse, body, start, separator, mark, width, limits)
    if (columns := parse(guesses, sizes)) is None:
        return None
    fitting = {
        place: guess for place, guess in guesses.items() if _fits(columns[place], guess, types.get(place))
    }
    if fitting != guesses or any(columns[place] is None for place in sizes):
        guesses = fitting
        if (columns := parse(guesses, {})) is None:
            return None
    # What the file holds and its text columns do not lies between cells, or in the columns of numbers.
    texts = [(column, _text_codes(column)) for column in columns if type(column) is list]
    quoted = sum(_count(text, ord(separator)) for _, text in texts)
    if _count(codes, ord(separator)) - quoted != len(columns[0]) * (width - 1):
        return None
    if any(place in types and types[place] is None for place in guesses):
        signs = body.find(b"+", start) >= 0
        found = _count_codes(codes, mark, signs)
        if found and found != sum(_count_codes(text, mark, signs) for _, text in texts):
            return None
    for column, text in texts:
        if _has_padding(text):
            column[:] = [cell.strip(PADDING) for cell in column]
    return _without_blank_rows(columns)


def _guess(cells: list[str], declared: str | None, header: Header, mark: str) -> str | None:
    """The dtype kind of a column that starts with plain numbers: "i" or "f"."""
    if declared is not None and not declared.lower().startswith(("float", "int", "uint")):
        return None
    style = header.style
    if mark == ",":
        if any("." in cell for cell in cells):
            return None
        cells, style = [cell.replace(",", ".") for cell in cells], style._replace(doubt_points=False)
    elif style.doubt_points and decimal_marks(cells) == {"."}:
        style = style._replace(doubt_points=False)
    numbers = plain_numbers(cells, style)
    if numbers is None or "null" in cells:
        return None
    if any(type(number) is float for number in numbers):
        return "f"
    if declared is not None and declared.startswith("float") and not style.doubt_points:
        return "f"
    return None if None in numbers else "i"


def _fixed_size(cells: list[str]) -> int:
    """Bytes enough for a column of short and mostly distinct texts, such as ids; 0 for any other.

    pandas reads those three times as fast into an array of bytes as into strings, which it interns.
    """
    longest = max(len(cell.encode()) for cell in cells)
    return 2 * longest + 4 if longest <= 40 and 2 * len(set(cells)) > len(cells) else 0


def _parse(
    body: bytes,
    start: int,
    separator: str,
    mark: str,
    width: int,
    limits: InputLimits,
    guesses: dict[int, str],
    sizes: dict[int, int],
) -> list[Any] | None:
    """A column is None if it did not hold what was guessed."""
    import pandas as pd

    stream = io.BytesIO(body)
    stream.seek(start)
    options: dict[str, Any] = {"na_values": {place: [""] for place in guesses}}
    if pd.__version__.startswith(("2.", "3.0.")):  # Later versions keep every digit by default.
        options["float_precision"] = "round_trip"
    dtypes: Any = {place: object for place in range(width) if place not in guesses}
    dtypes |= {place: f"S{size}" for place, size in sizes.items()}
    cut_short = set()
    pieces: list[list[Any]] = [[] for _ in range(width)]
    rows = 0
    try:
        with pd.read_csv(
            stream,
            sep=separator,
            decimal=mark,
            header=None,
            dtype=dtypes,
            keep_default_na=False,
            engine="c",
            low_memory=False,
            chunksize=max(_CHUNK_CELLS // width, 1024),
            **options,
        ) as chunks:
            for chunk in chunks:
                if chunk.shape[1] != width:
                    return None
                rows += len(chunk)
                if rows * width > limits.max_tensor_elements:
                    break
                check_size(rows, width, limits)
                memory.reserve_up_to(rows * (width - len(guesses)) * memory.TEXT_BYTES, "texts")
                for place, (_, column) in enumerate(chunk.items()):
                    if place in guesses:
                        pieces[place].append(column.to_numpy())
                    elif place not in sizes:
                        pieces[place] += column.tolist()
                    elif (cells := _decoded(column.to_numpy(), sizes[place])) is not None:
                        pieces[place] += cells
                    else:
                        cut_short.add(place)
    except (ValueError, OverflowError):
        return None
    check_size(rows, width, limits)
    return [
        None if place in cut_short else _joined(found) if place in guesses else found
        for place, found in enumerate(pieces)
    ]


def _decoded(array: Any, size: int) -> list[str] | None:
    codes = np.ascontiguousarray(array, f"S{size}").view(np.uint8).reshape(-1, size)
    if codes[:, -1].any():
        return None
    kept = codes != 0
    kept[:, -1] = True  # One zero byte ends each cell.
    cells: list[str] = codes[kept].tobytes().decode().split("\0")
    cells.pop()
    return cells


def _joined(arrays: list[Any]) -> Any:
    return np.concatenate(arrays) if all(array.dtype in (np.int64, np.float64) for array in arrays) else None


def _fits(array: Any, guess: str, declared: str | None) -> bool:
    if array is None or (guess == "i" and array.dtype.kind != "i"):
        return False
    if array.dtype.kind == "i":
        return True
    # Infinity may be an overflow, and a huge float may be a whole number that lost digits.
    bound = np.inf if declared is not None and declared.startswith("float") else EXACT_IN_FLOAT
    return not (np.fmax.reduce(array) >= bound or np.fmin.reduce(array) <= -bound)


def _blocks(codes: Any, overlap: int = 0) -> Iterator[Any]:
    return (codes[start : start + _BLOCK + overlap] for start in range(0, len(codes), _BLOCK))


def _count(codes: Any, code: int) -> int:
    return sum(int(np.count_nonzero(block == code)) for block in _blocks(codes))


def _has_lone_cr(codes: Any) -> bool:
    return any(((block[:-1] == _CR) & (block[1:] != _LF)).any() for block in _blocks(codes, 1))


def _quotes_are_regular(codes: Any, separator: int) -> bool:
    """Whether quotes only enclose whole cells, none of which starts or ends with a space."""
    quotes = np.flatnonzero(codes == _QUOTE)
    if len(quotes) % 2:
        return False
    edge, padding = np.zeros(256, bool), np.zeros(256, bool)
    edge[[separator, _CR, _LF, _QUOTE]] = padding[list(PADDING.encode())] = True
    for found, outward in ((quotes[0::2], -1), (quotes[1::2], 1)):
        # At either end of the file this finds the quote itself, which passes.
        outside, inside = codes.take(found + outward, mode="clip"), codes[found - outward]
        at_end = (found == 0) | (found == len(codes) - 1)
        if not edge[outside].all() or (padding[inside] & ((outside != _QUOTE) | at_end)).any():
            return False
    return True


def _text_codes(cells: list[str]) -> Any:
    """The cells in UTF-8, with a zero byte on both sides of each."""
    return np.frombuffer(
        b"\0".join([b"", *("\0".join(piece).encode() for piece in steps(cells)), b""]), np.uint8
    )


def _has_padding(text: Any) -> bool:
    for block in _blocks(text, 1):
        padding, edge = (block == ord(" ")) | (block == ord("\t")), block == 0
        if (padding[1:] & edge[:-1]).any() or (padding[:-1] & edge[1:]).any():
            return True
    return False


def _count_codes(codes: Any, mark: str, signs: bool) -> int:
    """How many numbers start with a needless zero or a plus, as postcodes and telephone numbers do."""
    count = 0
    opening = np.concatenate([np.array([_LF, _LF], np.uint8), codes[:3]])
    for block in (opening, *_blocks(codes, 3)):
        earlier, before, first, second = block[:-3], block[1:-2], block[2:-1], block[3:]
        digits = block - np.uint8(48) < 10
        found = (first == 48) & digits[3:] & ~digits[1:-2] & (before != ord(mark))
        if zeros := int(np.count_nonzero(found)):
            found &= earlier | 32 == 101  # A zero may open an exponent, as in 1e-05.
            exponents = np.count_nonzero(found & ((before == 45) | (before == 43))) if found.any() else 0
            count += zeros - int(exponents)
        if signs:
            count += int(
                np.count_nonzero((first == 43) & (before | 32 != 101) & (second - np.uint8(48) < 10))
            )
    return count


def _without_blank_rows(columns: list[Any]) -> list[Any] | None:
    if any(type(column) is not list and not np.isnan(column).any() for column in columns):
        return columns
    if any(type(column) is list and all(column) for column in columns):
        return columns
    if len(columns) == 1:  # A quoted empty cell is a row and a line of spaces is not; here they look alike.
        return None
    filled = np.zeros(len(columns[0]), bool)
    for column in columns:
        filled |= np.array([bool(cell) for cell in column]) if type(column) is list else ~np.isnan(column)
    keep = filled.tolist()
    return [
        [cell for cell, kept in zip(column, keep, strict=True) if kept]
        if type(column) is list
        else column[filled]
        for column in columns
    ]
