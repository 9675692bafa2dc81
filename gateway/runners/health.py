"""Tells a spoiled worker from a bad request, and both from an outage. Pure: it is given the time.

A worker that fails is sent a probe: a request that the model is known to have answered. If it answers
that, the caller's rows were at fault. If it fails that too, it is replaced, and the new worker is probed
first. Should even that one fail, the trouble is outside the workers, and more restarts would not help.
"""

from __future__ import annotations

import re
from collections.abc import Hashable
from math import inf

from carpool.batching.worker import Fault, Trouble

from ..worker.messages import Payload

PROBES = 3  # A worker is spoiled once it has failed this many in a row.
PROBING_SHARE = 0.03  # Of the time, for a kind of failure that has proved harmless.
WARY_SECONDS = 60.0  # After a worker was spoiled, every failed call is followed by a probe.
FIRST_OUTAGE_RESTART = 60.0  # Doubling. It mends a worker that cannot reconnect by itself.
RECENT_SECONDS = 10.0
BLIND_FAILURES = 10  # With no probe to send, this many in a row, over RECENT_SECONDS, count as a failed one.

_MOST_KINDS = 64
_FRAME_OR_TYPE = re.compile(r'^  File ".*", line \d+|^[\w.]+(?=:|$)', re.MULTILINE)


class Health:
    """What a model's workers share."""

    def __init__(self, may_rerun: bool) -> None:
        self.probe: Payload | None = None
        self.learns = True  # Whether an answered request may become the probe.
        self.in_outage = False
        self.may_rerun = may_rerun
        self._learned_at = self._spoiled_at = self._failed_at = self._restart_at = -inf
        self._restart_pause = FIRST_OUTAGE_RESTART
        self._harmless_until: dict[Hashable, float] = {}

    def warmed_up(self) -> None:
        """All that has been answered so far is the example. If there is one, it stays the probe."""
        self.learns = self.may_rerun and self.probe is None

    def learn(self, now: float, answered: Payload) -> None:
        """Keeps the smallest of the recent requests."""
        if answered.is_huge:
            return
        known, options = self.probe, answered.options
        if known is not None and answered.rows > known.rows and now - self._learned_at < RECENT_SECONDS:
            return
        if options is None or options.context is None or options.context.sequence is None:
            self.probe, self._learned_at = answered, now

    def forget_probe(self) -> None:
        self.probe, self.in_outage = None, False

    def worked(self) -> None:
        self.in_outage, self._restart_at, self._restart_pause = False, -inf, FIRST_OUTAGE_RESTART

    def is_useless(self, now: float) -> bool:
        # A caller's request may have gone stale, and a model that is unready gets no better one.
        return self.in_outage and (not self.learns or now - self._failed_at < RECENT_SECONDS)

    def is_final(self, requests: int) -> bool:
        """Whether the failure of such a call would reach its callers."""
        return requests == 1 or not self.may_rerun

    def doubts(self, now: float, fault: Fault, requests: int, final_failures: int) -> bool:
        """Whether to look into a failed call. `final_failures` counts those in a row, with this one."""
        self._failed_at = now
        if not self.may_restart(now):
            return False
        if final_failures > 1 or now - self._spoiled_at < WARY_SECONDS:
            return True
        # Running out of memory lowers the batch cap, which is no cure for a leak.
        matters = self.is_final(requests) or fault.trouble is Trouble.TOO_LARGE
        return matters and now >= self._harmless_until.get(_kind(fault), -inf)

    def cleared(self, now: float, fault: Fault, probe_seconds: float) -> None:
        if len(self._harmless_until) >= _MOST_KINDS:
            self._harmless_until.clear()
        self._harmless_until[_kind(fault)] = now + probe_seconds / PROBING_SHARE

    def may_restart(self, now: float) -> bool:
        return now >= self._restart_at

    def spoiled(self, now: float) -> None:
        self._spoiled_at = now

    def restart_was_futile(self, now: float) -> None:
        """No more of them for a while, unless a call succeeds."""
        self._restart_at = now + self._restart_pause
        self._restart_pause *= 2
        self.in_outage = self.probe is not None


def _kind(fault: Fault) -> Hashable:
    """Where it was raised, and as what. The message is left out, since it varies with the input."""
    return fault.trouble, tuple(_FRAME_OR_TYPE.findall(str(fault.failure.detail)))
