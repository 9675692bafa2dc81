"""Follows a call of `generate` token by token, for the rows that stream or want details."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ...model.streaming import Stream
from .sampling import cut_after_stop


class Transcript:
    """One row's new tokens. The texts of those that are not special add up to `text`."""

    def __init__(self, decode: Callable[[list[int]], str], stops: list[str], most: int) -> None:
        self._decode, self._stops, self._most = decode, stops, most
        self.tokens: list[dict[str, Any]] = []
        self.text = ""
        self.finish_reason: str | None = None

    def add(self, token: int, logprob: float, special: str | None, is_end: bool) -> dict[str, Any]:
        """`special` is the token's name, if it is not text."""
        written = [one["id"] for one in self.tokens]
        text = self._decode(written if is_end else [*written, token])
        if any(stop in text for stop in self._stops):
            text, self.finish_reason = cut_after_stop(text, self._stops), "stop_sequence"
        elif is_end or len(written) + 1 == self._most:
            self.finish_reason = "eos_token" if is_end else "length"
        else:
            text = text.rstrip("\ufffd")  # The next token may hold the rest of a character.
        new, self.text = text[len(self.text) :], text
        is_special = special is not None and not new
        self.tokens.append(
            {"id": token, "text": special if is_special else new, "logprob": logprob, "special": is_special}
        )
        return self.tokens[-1]


class TokenRecorder:
    """A forward hook, which sees the model's own scores, and a stopping criterion, which sees the choice."""

    def __init__(
        self,
        transcripts: Mapping[int, tuple[int, Transcript]],
        specials: Mapping[int, str],
        ends: Collection[int],
        stream: Stream | None,
        result_of: Callable[[int], Any],
    ) -> None:
        """`transcripts` holds, by place in this pass, a row of the batch and its transcript."""
        self._open, self._specials, self._ends = dict(transcripts), specials, ends
        self._stream, self._result_of = stream, result_of
        self._logits: Any = None

    def note_scores(self, _network: Any, _inputs: Any, output: Any) -> None:
        self._logits = output.logits[:, -1].clone()  # Penalties may change them in place.

    def __call__(self, ids: Any, scores: Any, **_: Any) -> Any:
        logprobs = self._logits.float().log_softmax(-1).gather(1, ids[:, -1:])[:, 0].tolist()
        chosen, chunks, ended = ids[:, -1].tolist(), [], []
        for place, (row, transcript) in list(self._open.items()):
            token = chosen[place]
            added = transcript.add(token, logprobs[place], self._specials.get(token), token in self._ends)
            if transcript.finish_reason:
                del self._open[place]
            if self._stream and row in self._stream.listeners:
                request = self._stream.listeners[row]
                chunks.append((request, [{"token": added}]))
                if transcript.finish_reason:
                    ended.append((request, [self._result_of(row)]))
        if self._stream:
            self._stream.send(chunks, ended)
        return torch.full((len(ids),), bool(self._stream and self._stream.abandoned()), device=ids.device)
