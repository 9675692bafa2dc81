"""`Columns`: the names, order and types of the DataFrame that a model takes."""

from __future__ import annotations

import json
import re
import typing
from collections.abc import Iterable, Mapping
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal

from .zones import known_zone

CATEGORY = "category"

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
NULLABLE = {name: name.capitalize().replace("Uint", "UInt") for name in _INTEGERS} | {"bool": "boolean"}
_NAMES = {*NULLABLE, *NULLABLE.values(), "float16", "float32", "float64"}
_NAMES |= {"str", "bytes", "date", "decimal", "object", CATEGORY}
_DATETIME = re.compile(r"datetime64\[(s|ms|us|ns)(, [\w/+:-]+)?\]")
_ALIASES: dict[Any, str] = {
    str: "str",
    int: "int64",
    float: "float64",
    bool: "bool",
    bytes: "bytes",
    object: "object",
    Any: "object",
    list: "object",
    dict: "object",
    date: "date",
    datetime: "datetime64[us]",
    Decimal: "decimal",
    "int": "int64",
    "float": "float64",
    "double": "float64",
    "Float32": "float32",
    "Float64": "float64",
    "string": "str",
    "String": "str",  # This and the next three are Polars' types.
    "Boolean": "boolean",
    "Date": "date",
    "Datetime": "datetime64[us]",
    "string[python]": "str",
    "string[pyarrow]": "str",
    "datetime": "datetime64[us]",
    "datetime64": "datetime64[us]",
}


class Columns:
    """Declares a DataFrame's columns: `Annotated[pd.DataFrame, Columns({"zip": str, "amount": float})]`.

    The model gets these columns in this order, and no others. A type is `str`, `int`, `float`, `bool`,
    `datetime`, `date`, `Decimal`, a NumPy or pandas dtype or its name, `"category"`, or a list or
    `Literal` of the allowed categories. `int | None` and `bool | None` allow missing values, which the
    other types always do. `None`, or a plain list of names, leaves the types to each request.
    """

    __slots__ = ("columns",)

    def __init__(self, columns: Mapping[str, Any] | Iterable[str]) -> None:
        if isinstance(columns, str):
            raise TypeError(f"Columns takes a dict or a list of names, as in Columns([{columns!r}])")
        pairs = list(columns.items()) if hasattr(columns, "items") else [(name, None) for name in columns]
        if not pairs:
            raise ValueError("Columns needs at least one column")
        found: dict[str, str | None] = {}
        for name, declared in pairs:
            if not isinstance(name, str):
                raise TypeError(f"Columns: a column's name must be text, not {name!r}")
            if name in found:
                raise ValueError(f"Columns: {name!r} is declared twice")
            try:
                found[str(name)] = None if declared is None else type_name(declared)
            except TypeError as error:
                raise TypeError(f"Columns: column {name!r}: {error}") from None
        self.columns: tuple[tuple[str, str | None], ...] = tuple(found.items())

    # `Annotated[...]` is cached by equality, so two orders of the same columns must differ.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columns) and type(other) is type(self) and self.columns == other.columns

    def __hash__(self) -> int:
        return hash(self.columns)

    def __repr__(self) -> str:
        return f"Columns({dict(self.columns)!r})"


class ModelColumns(Columns):
    """Columns read from a saved model, whose author never saw how a request is typed.

    An untyped column is not guessed at, and a float may be true or false, since models do not record that.
    """

    __slots__ = ()


def type_name(declared: Any) -> str:
    """The one name by which both processes know a declared type."""
    origin, arguments = typing.get_origin(declared), typing.get_args(declared)
    if origin in (typing.Union, UnionType) and len(arguments) == 2 and NoneType in arguments:
        name = type_name(next(argument for argument in arguments if argument is not NoneType))
        return NULLABLE.get(name, name)
    if origin is Literal:
        return category_name(arguments)
    if origin in (list, dict):
        return "object"
    if isinstance(declared, list | tuple) and declared:
        return category_name(declared)
    if isinstance(declared, type) and issubclass(declared, Enum):
        return category_name([member.value for member in declared])
    if type(declared).__name__ == "CategoricalDtype" and declared.categories is not None:
        return category_name(declared.categories.tolist(), ordered=bool(declared.ordered))
    if isinstance(declared, type) and declared in _ALIASES:
        return _ALIASES[declared]
    if isinstance(declared, type) and issubclass(declared, datetime):  # pd.Timestamp
        return _ALIASES[datetime]
    from_numpy = isinstance(declared, type) and declared.__module__ == "numpy"
    name = declared.__name__.rstrip("_") if from_numpy else str(declared)
    name = _ALIASES.get(name, name)
    if name in _NAMES:
        return name
    if match := _DATETIME.fullmatch(name):
        if match[2] and not known_zone(match[2][2:]):
            raise TypeError(f"{match[2][2:]!r} is not a known time zone")
        return name
    raise TypeError(
        f"{declared!r} is not a column type; use str, int, float, bool, datetime, date, Decimal, "
        "'category', a list of categories, or a NumPy dtype such as 'float32'"
    )


def category_name(categories: Iterable[Any], *, ordered: bool = False) -> str:
    """A categorical type's name holds its list, because the list decides the codes that a model sees."""
    values = [value for value in categories if value is not None]
    if not all(isinstance(value, str | int | float) for value in values) or len(set(values)) < len(values):
        raise TypeError("categories must be distinct strings or numbers")
    return f"{CATEGORY}{'<' if ordered else ''}{json.dumps(values, ensure_ascii=False)}"


def categories_of(name: str) -> tuple[list[Any], bool]:
    """The list in a name that `category_name` made, and whether it is ordered."""
    return json.loads(name[name.index("[") :]), name.startswith(f"{CATEGORY}<")
