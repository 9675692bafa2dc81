"""Triton's trace settings: one request in so many has its timings written to the log."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from carpool.handlers.errors import BadInput
from carpool.handlers.tensors import show

from ...logs import log
from ...serving.description import ModelDescription
from ...serving.registry import Registry
from ...serving.request import Ended

MAX_LOG_FREQUENCY = 10_000

_DEFAULTS: dict[str, Any] = {
    "trace_level": ["OFF"],
    "trace_rate": 1000,
    "trace_count": -1,
    "log_frequency": 0,
    "trace_file": "",
    "trace_mode": "triton",
}
_RANGES = {"trace_rate": (1, 1 << 32), "trace_count": (-1, 1 << 31), "log_frequency": (0, MAX_LOG_FREQUENCY)}

# With a level of its own, since traces that were asked for must show whatever the server's level is.
_trace_log = log.getChild("trace")
_trace_log.setLevel(logging.INFO)


class Tracing:
    """It watches requests only while some trace level is on."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._changed: dict[str, dict[str, Any]] = {"": {}}  # By model; "" holds those for all.
        self._seen: Counter[str] = Counter()
        self._unwritten: list[str] = []

    def settings(self, model: str = "") -> dict[str, Any]:
        if model:
            self._registry.find(model)
        values = _DEFAULTS | self._changed[""] | self._changed.get(model, {})
        return {name: str(value) if name in _RANGES else value for name, value in values.items()}

    def update(self, model: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        """None clears a setting. If one is refused, none changes."""
        if model:
            self._registry.find(model)
        checked = {name: _checked(name, value) for name, value in changes.items()}
        merged = self._changed.get(model, {}) | checked
        self._changed[model] = {name: value for name, value in merged.items() if value is not None}
        self._flush()
        is_on = any(own.get("trace_level") == ["TIMESTAMPS"] for own in self._changed.values())
        observers = self._registry.observers
        observers[:] = [observer for observer in observers if observer != self._watch]
        if is_on:
            observers.append(self._watch)
        return self.settings(model)

    def _watch(self, ended: Ended) -> None:
        if ended.model is None or ended.rows is None:  # It was never queued.
            return
        name = ended.model.name
        own, common = self._changed.get(name, {}), self._changed[""]
        settings = _DEFAULTS | common | own
        if settings["trace_level"] != ["TIMESTAMPS"] or settings["trace_count"] == 0:
            return
        self._seen[name] += 1
        if self._seen[name] % settings["trace_rate"]:
            return
        if settings["trace_count"] > 0:
            (own if "trace_count" in own else common)["trace_count"] -= 1
        self._unwritten.append(_trace(ended, ended.model))
        if len(self._unwritten) >= settings["log_frequency"] or settings["trace_count"] == 1:
            self._flush()

    def _flush(self) -> None:
        for trace in self._unwritten:
            _trace_log.info("trace %s", trace)
        self._unwritten.clear()


def _trace(ended: Ended, model: ModelDescription) -> str:
    timing = ended.timing
    moments = {"REQUEST_START": ended.arrival}
    if timing is not None:
        moments |= {"COMPUTE_START": timing.started, "COMPUTE_END": timing.ended}
    moments["REQUEST_END"] = time.monotonic()
    trace = {
        "model_name": model.name,
        "model_version": model.version,
        "request_id": ended.options.id,
        "status": ended.status,
        "batch_size": timing.rows if timing else None,
        "timestamps": [{"name": name, "ns": round(moment * 1e9)} for name, moment in moments.items()],
    }
    return json.dumps(trace)


def _checked(name: str, value: Any) -> Any:
    if name not in _DEFAULTS:
        raise BadInput(f"there is no trace setting {show(name)}; there are {', '.join(_DEFAULTS)}")
    if value is None:
        return None
    if name == "trace_level":
        levels = value if type(value) is list else [value]
        if levels not in (["OFF"], ["TIMESTAMPS"]):
            raise BadInput('trace_level must be ["TIMESTAMPS"] or ["OFF"]; tensors are never traced')
        return levels
    if name not in _RANGES:
        if value != _DEFAULTS[name]:
            raise BadInput(f"{name} cannot be changed: traces go to the server's log")
        return None
    low, high = _RANGES[name]
    text = str(value)
    if not (len(text) < 12 and text.removeprefix("-").isdecimal() and low <= int(text) <= high):
        raise BadInput(f"{name} is {show(value)}; expected a whole number from {low} to {high}")
    return int(text)
