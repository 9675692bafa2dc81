"""What the worker and a ready-made model tell each other. A user's own attributes are never read so."""

from __future__ import annotations

from .streaming import Stream


class ReadyMadeModel:
    compute_type: str | None = None  # "cpu" or "gpu": it picks its own device, so its options do not tell.
    token_stream: Stream | None = None  # Set for a call in which some caller takes tokens.
