"""Reads MessagePack, a step at a time if it is long, since a parser holds the GIL until it returns."""

from __future__ import annotations

import re
from collections import Counter
from itertools import chain
from typing import Any, NoReturn

import msgspec

from . import memory
from .errors import BadInput

STEP_BYTES = 128 << 10

_SIZES: dict[type, int] = {
    list: memory.LIST_BYTES,
    dict: memory.DICT_BYTES,
    str: memory.TEXT_BYTES,
    bytes: memory.TEXT_BYTES,
}
_CONTAINERS = frozenset({list, dict})
_LONG_HEADS = {0xDC: (list, 2), 0xDD: (list, 4), 0xDE: (dict, 2), 0xDF: (dict, 4)}  # With the count's bytes.
_TRAILING = re.compile(r"trailing characters \(byte (\d+)\)")


def _refuse_extension(code: int, data: memoryview) -> NoReturn:
    raise BadInput(f"MessagePack extension type {code} is not supported")


_unpack = msgspec.msgpack.Decoder(ext_hook=_refuse_extension).decode
_skim = msgspec.msgpack.Decoder(msgspec.Raw).decode


def load(body: bytes, max_depth: int) -> Any:
    """Raises RecursionError if it nests too deeply."""
    if len(body) <= STEP_BYTES:
        _skim(body)  # Proves that each list holds what it claims, before memory is set aside for it.
        return _built(body, max_depth)
    value, end = _read(memoryview(body), 0, max_depth)
    if end < len(body):
        raise ValueError(f"more follows the first value (byte {end})")
    return value


def _read(body: memoryview, position: int, levels: int) -> tuple[Any, int]:
    """One value, and where it ends."""
    kind, count, start = _head(body, position)
    if kind is None:
        if (length := _first_length(body[position:])) is None:
            raise ValueError("Input data was truncated")
        return _built(body[position : position + length], levels), position + length
    if not levels:
        raise RecursionError
    if count > len(body) - start:
        raise ValueError("Input data was truncated")
    memory.reserve(8 * count)
    values: list[Any] = []
    position, run = start, 1024
    while len(values) < count:
        run = min(run, count - len(values))
        head = b"\xdd" + run.to_bytes(4)  # The next values, as a list of their own.
        window = head + body[position : position + STEP_BYTES]
        if (length := _first_length(window)) is not None:
            values += (piece := _built(window[:length], levels))
            memory.free_in_steps(piece)
            position += length - len(head)
            run *= 2 if 2 * length < STEP_BYTES else 1
        elif run > 1:
            run //= 2
        else:
            value, position = _read(body, position, levels - 1)
            values.append(value)
    if kind is list:
        return values, position
    keys_and_values = iter(memory.paced(values))
    return dict(zip(keys_and_values, keys_and_values, strict=True)), position


def _head(body: memoryview, position: int) -> tuple[type | None, int, int]:
    """A container's type, its count of keys and values, and where they start."""
    mark = body[position] if position < len(body) else 0
    if mark in _LONG_HEADS:
        kind, width = _LONG_HEADS[mark]
        count = int.from_bytes(body[position + 1 : position + 1 + width])
    elif 0x80 <= mark < 0xA0:
        kind, width, count = dict if mark < 0x90 else list, 0, mark & 15
    else:
        return None, 0, position
    return kind, count * (2 if kind is dict else 1), position + 1 + width


def _first_length(data: bytes | memoryview) -> int | None:
    """Of the value that the data starts with; None if it is cut short. msgspec tells only in its error."""
    try:
        _skim(data)
    except msgspec.DecodeError as error:
        if trailing := _TRAILING.search(str(error)):
            return int(trailing[1])
        if "truncated" in str(error):
            return None
        raise
    return len(data)


def _built(data: bytes | memoryview, levels: int) -> Any:
    """Only its length says anything of a value before it is built, so the rest is counted right after."""
    memory.reserve(len(data))
    value = _unpack(data)
    level, nbytes = [value] if type(value) in _CONTAINERS else [], 0
    for _ in range(levels):
        if not level:
            break
        children = list(chain.from_iterable(item.values() if type(item) is dict else item for item in level))
        types = Counter(map(type, children))
        nbytes += sum(count * _SIZES.get(kind, memory.VALUE_BYTES) for kind, count in types.items())
        is_last = _CONTAINERS.isdisjoint(types)
        level = [] if is_last else [item for item in children if type(item) in _CONTAINERS]
    if level:
        raise RecursionError
    memory.reserve(nbytes)
    return value
