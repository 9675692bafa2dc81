"""Request parameters, checked and written in one canonical way. The worker gives them their types."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from carpool.handlers.errors import BadInput

from ..model.parameters import SCALARS, ParameterSpec, convert

_encode_sorted = json.JSONEncoder(sort_keys=True).encode


class Parameters:
    """Checks names and plain types in the front. Equal requests give equal text, and so share batches."""

    def __init__(self, specs: Iterable[ParameterSpec], any_name: bool) -> None:
        self.specs = {spec.name: spec for spec in specs}
        self._any_name = any_name
        self._required = [spec.name for spec in self.specs.values() if spec.required]

    def takes(self, name: str) -> bool:
        return self._any_name or name in self.specs

    def encode(self, values: Mapping[str, Any]) -> str:
        """The text for `Inference.parameters`; empty if the defaults apply."""
        changed = {}
        for name, value in values.items():
            if not self.takes(name):
                known = ", ".join(self.specs) or "none"
                raise BadInput(f"unknown parameter {name[:80]!r}; this model takes: {known}")
            spec = self.specs.get(name)
            if spec is not None and spec.kind in SCALARS and value is not None:
                value = convert(name, value, SCALARS[spec.kind])
            if spec is None or _to_json(value) != spec.default:
                changed[name] = value
        for name in self._required:
            if name not in changed:
                raise BadInput(f"parameter {name!r} is required")
        return _to_json(changed) if changed else ""

    def read_query(self, pairs: Iterable[tuple[str, str]]) -> dict[str, Any]:
        """Values from a query string, where everything is text and a list may repeat its name."""
        texts: dict[str, list[str]] = {}
        for name, text in pairs:
            texts.setdefault(name, []).append(text)
        return {name: self._from_texts(name, given) for name, given in texts.items()}

    def _from_texts(self, name: str, texts: list[str]) -> Any:
        kind = self.specs[name].kind if name in self.specs else "any"
        if len(texts) > 1:
            if kind in SCALARS:
                raise BadInput(f"parameter {name!r} is given {len(texts)} times, but takes one value")
            return texts
        value: Any = texts[0]
        if kind != "str":
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return texts if kind == "list" and not isinstance(value, list) else value


def _to_json(value: Any) -> str:
    try:
        return _encode_sorted(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"parameters must be JSON values: {error}") from None
