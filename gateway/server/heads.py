"""The express lane's memory of request heads. Clients repeat theirs, so most need no parsing or planning."""

from __future__ import annotations

import re
from collections.abc import Hashable

from ..protocols.base import MAX_REQUEST_ID_CHARS
from .plan import Plan

MOST_HEADS = 2048
LONGEST_HEAD = 4096

# Proxies and tracers give these a new value for each request. No plan turns on them.
_LABELS = (
    "x-request-id",
    "x-correlation-id",
    "traceparent",
    "tracestate",
    "x-forwarded-for",
    "x-real-ip",
    "x-amzn-trace-id",
    "x-cloud-trace-context",
    "x-b3-(?:trace|span|parentspan)id",
    "x-datadog-(?:trace|parent)-id",
    "b3",
    "sentry-trace",
    "uber-trace-id",
)
# Only a value that the parser would take unchanged, and that is a valid request id.
_VALUE = f"[!-~][ -~]{{0,{MAX_REQUEST_ID_CHARS - 1}}}+(?<! )"
_LABEL_LINE = re.compile(rf"\r\n((?i:{'|'.join(_LABELS)})): ({_VALUE})(?=\r\n|\Z)")


class Heads:
    def __init__(self, plans: dict[Hashable, Plan]) -> None:
        """`plans` is the service's, which empties it whenever plans go stale."""
        self._plans = plans

    def recall(self, head: bytes) -> Plan | None:
        """The plan of a remembered head that is this one, or differs from it only in its labels."""
        return self._plans.get(head) or self.recall_alike(head)

    def recall_alike(self, head: bytes) -> Plan | None:
        if len(head) > LONGEST_HEAD:
            return None
        pattern, labels = _take_labels(head)
        model = self._plans.get(pattern) if labels else None
        return None if model is None else model.relabelled(labels)

    def remember(self, head: bytes, plan: Plan, length: int) -> None:
        if len(head) > LONGEST_HEAD or plan.length == length:
            return
        if len(self._plans) >= MOST_HEADS:
            self._plans.clear()
        plan.length = length
        pattern, labels = _take_labels(head)
        # A label that comes twice is joined into one value, which a copy would not repeat.
        once = all(head.lower().count(b"\n%b:" % name.encode()) == 1 for name in labels)
        self._plans[pattern if labels and once and plan.can_be_relabelled else head] = plan


def _take_labels(head: bytes) -> tuple[Hashable, dict[str, str]]:
    """The head less its labels' values, and those by name."""
    pieces = _LABEL_LINE.split(head.decode("latin-1"))
    labels = dict(zip(map(str.lower, pieces[1::3]), pieces[2::3], strict=True))
    del pieces[2::3]
    return tuple(pieces), labels
