"""What a model can know about the request behind each row."""

from __future__ import annotations

from msgspec import Struct


class SequenceStep(Struct, frozen=True):
    id: int | str
    start: bool = False
    end: bool = False


class Context(Struct, kw_only=True):
    """Annotate a keyword-only parameter `list[carpool.Context]` to get one for each row.

    The rows of one request share one object.
    """

    id: str = ""
    headers: dict[str, str] = {}  # Those that the `headers` option names, in lower case.
    sequence: SequenceStep | None = None
    response_headers: dict[str, str] = {}
    warnings: list[str] = []  # Append to it. Hugging Face callers get them in the reply.
