"""The quick way for the commonest request: one JSON object of numbers and text.

Nothing here refuses a request. Whatever is unusual gives None, and takes the general way, which packs
the same values into the same bytes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from types import NoneType
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import astuple

from ..contract import Decoded, InputLimits, Reader
from ..errors import BadInput
from .layout import PACKED, Declared, Name, Rows, layout_of
from .names import places
from .schema import CATEGORY, categories_of

_Packer = Callable[[tuple[Any, ...]], Rows]

_MAX_SHAPES = 512
_MAX_SHAPE_COLUMNS = 2048
_MAX_BODY = 64 << 10
_INFERRED: dict[type, str] = {float: "float64", int: "int64", bool: "bool", str: "str", NoneType: "float64"}
_decode_flat = msgspec.json.Decoder(dict[str, float | int | str | bool | None]).decode
_UNFIT = (msgspec.DecodeError, ValueError, RecursionError, OverflowError, struct.error)


def _accepted(type_name: str) -> tuple[type, ...]:
    """The Python types that a column takes with no conversion but `struct`'s."""
    if type_name in PACKED:
        if type_name.startswith("float"):
            return float, int, NoneType
        return (bool,) if type_name == "bool" else (int,)
    return (str, NoneType) if type_name == "str" else ()


def _getter(chosen: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(chosen) > 1:
        return itemgetter(*chosen)
    return itemgetter(slice(chosen[0], chosen[0] + 1) if chosen else slice(0))


def _packer(names: Sequence[Name], types: Sequence[str], chosen: Sequence[int], given: int) -> _Packer:
    key = layout_of(names, types).key
    pack = struct.Struct("=" + "".join(PACKED.get(name, "") for name in types)).pack
    packed = [place for place, name in zip(chosen, types, strict=True) if name in PACKED]
    if packed == list(range(given)):
        return lambda values: (key, pack(*values), (), None)
    numbers = _getter(packed)
    others = _getter([place for place, name in zip(chosen, types, strict=True) if name not in PACKED])
    return lambda values: (key, pack(*numbers(values)), others(values), None)


def _pack_with_gaps(packer: _Packer, gaps: list[int], values: tuple[Any, ...]) -> Rows:
    filled = list(values)
    for place in gaps:
        filled[place] = math.nan
    return packer(tuple(filled))


class RowFastPath:
    """Remembers how to pack each shape of object: its keys, in order, and the types of its values."""

    def __init__(self, declared: Declared | None, limits: InputLimits) -> None:
        self._declared = declared
        self._max_columns = min(_MAX_SHAPE_COLUMNS, limits.max_tensor_elements)
        self._max_cells = limits.max_tensor_elements
        self._packers: dict[tuple[Any, ...], _Packer | None] = {}
        # Comparing with the last shape is quicker than hashing this one.
        self._last: tuple[list[Any], list[type], _Packer | None] = ([], [], None)

    def pack(self, row: dict[Any, Any]) -> Rows | None:
        values = tuple(row.values())
        names, types = list(row), list(map(type, values))
        last_names, last_types, packer = self._last
        if types != last_types or names != last_names:
            packer = self._find(names, types)
        try:
            return None if packer is None else packer(values)
        except _UNFIT:
            return None

    def pack_few(self, rows: list[Any]) -> Decoded | None:
        """A short list of objects that are all alike."""
        if not 0 < len(rows) <= 32:
            return None
        datas: list[Rows] = []
        for row in rows:
            data = self.pack(row) if type(row) is dict and len(rows) * len(row) <= self._max_cells else None
            if data is None or (datas and data[0] != datas[0][0]):
                return None
            datas.append(data)
        key, packed = datas[0][0], b"".join([data[1] for data in datas])
        return Decoded((key, packed, [cell for data in datas for cell in data[2]], None), len(rows), key)

    def _find(self, names: list[Any], types: list[type]) -> _Packer | None:
        shape = (*names, *types)
        try:
            packer = self._packers[shape]
        except KeyError:
            if not 0 < len(names) <= self._max_columns or set(map(type, names)) != {str}:
                return None
            if sum(map(len, names)) > _MAX_BODY:
                return None
            if len(self._packers) >= _MAX_SHAPES:
                self._packers.clear()
            packer = self._packers[shape] = self._plan(names, types)
        self._last = names, types, packer
        return packer

    def _plan(self, names: list[str], given: list[type]) -> _Packer | None:
        if list in given or dict in given:  # Perhaps not a row at all.
            return None
        declared = self._declared or [(name, None) for name in names]
        wanted = [name for name, _ in declared]
        try:
            chosen = places(wanted, names)
        except BadInput:
            return None
        types = [
            name or _INFERRED.get(given[place], "") for (_, name), place in zip(declared, chosen, strict=True)
        ]
        if any(given[place] not in _accepted(name) for name, place in zip(types, chosen, strict=True)):
            return None
        packer = _packer(wanted, types, chosen, len(names))
        gaps = [
            place
            for name, place in zip(types, chosen, strict=True)
            if given[place] is NoneType and name in PACKED
        ]
        return partial(_pack_with_gaps, packer, gaps) if gaps else packer

    def reader(self, otherwise: Reader) -> Reader:
        """Reads a JSON body if it is one plain row, and hands any other to `otherwise`."""
        pack = self.pack

        def read_any_shape(body: bytes) -> Decoded:
            if body[:1] == b"{" and len(body) <= _MAX_BODY:
                try:
                    data = pack(_decode_flat(body))
                except _UNFIT:
                    data = None
                if data is not None:
                    return Decoded(data, 1, data[0], True)
            return otherwise(body)

        typed = self._typed()
        if typed is None:
            return read_any_shape
        decode, packer = typed

        def read_declared(body: bytes) -> Decoded:
            if body[:1] == b"{" and len(body) <= _MAX_BODY:
                try:
                    data = packer(astuple(decode(body)))
                    return Decoded(data, 1, data[0], True)
                except _UNFIT:
                    pass
            return read_any_shape(body)

        return read_declared

    def _typed(self) -> tuple[Callable[[bytes], Any], _Packer] | None:
        """A parser that checks and orders the declared columns itself, if all their types are simple."""
        if self._declared is None or len(self._declared) > self._max_columns:
            return None
        names, types = [name for name, _ in self._declared], [name or "" for _, name in self._declared]
        fields = [(f"field{place}", _annotation(name)) for place, name in enumerate(types)]
        if any(annotation is None for _, annotation in fields):
            return None
        rename = {field: name for (field, _), name in zip(fields, names, strict=True)}
        try:
            row = msgspec.defstruct("Row", fields, rename=rename, forbid_unknown_fields=True, gc=False)
        except ValueError:  # A name with a quote, a backslash or a control character.
            return None
        return msgspec.json.Decoder(row).decode, _packer(names, types, range(len(names)), len(names))


def _annotation(type_name: str) -> Any:
    if type_name.startswith(CATEGORY) and type_name != CATEGORY:
        categories, _ = categories_of(type_name)
        allowed: Any = Literal
        return allowed[(*categories, None)] if all(type(value) is str for value in categories) else None
    if type_name in ("Int64", "boolean"):
        bounded: Any = msgspec.Meta(ge=-(1 << 63), le=(1 << 63) - 1)
        return (bool if type_name == "boolean" else Annotated[int, bounded]) | None
    accepted = _accepted(type_name)
    return str | None if type_name == "str" else accepted[0] if accepted else None
