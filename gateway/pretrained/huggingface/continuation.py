"""The task `text-generation`: whole, with details, or token by token."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from ...model.declaration import model
from .base import Count, in_passes
from .generation import Writer
from .sampling import Search, checked, cut_after_stop
from .text import Text, length_of
from .transcript import TokenRecorder, Transcript

_COUNT_PADDING = ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "bad_words_ids", "sequence_bias")


@model(task="text-generation", max_batch_size=32)
class TextGeneration(Writer):
    """Continues a text."""

    auto_class = "AutoModelForCausalLM"
    default_new_tokens = 100

    def load(self) -> None:
        super().load()
        added = self.tokenizer.added_tokens_decoder
        self._specials = {token: entry.content for token, entry in added.items() if entry.special}

    def __call__(
        self,
        inputs: list[Text],
        *,
        return_full_text: bool = False,
        truncate: Count | None = None,
        details: bool = False,
        **settings: Any,
    ) -> list[Any]:
        given = checked(settings)
        search, stops = Search(self.own, given), given.get("stop", [])
        if details and search.beams > 1:
            raise ValueError("details need num_beams=1")
        pads = self.can_pad and not any(search.settings.get(name) for name in _COUNT_PADDING)
        rows = [
            self._prompt(row["input_ids"][-(truncate or 0) :], given, at)
            for at, row in enumerate(self.tokenize(inputs))
        ]
        # A beam search may take any token back, so its text comes whole.
        stream = self.token_stream
        listeners = stream.listeners if stream and search.beams == 1 else ()
        transcripts = {
            at: Transcript(partial(self._continuation, row["input_ids"]), stops, row["limits"][1])
            for at, row in enumerate(rows)
            if (details or at in listeners) and not isinstance(row, Exception)
        }

        def result_of(at: int, text: str | None = None) -> dict[str, Any]:
            text = transcripts[at].text if text is None else cut_after_stop(text, stops)
            result: dict[str, Any] = {"generated_text": inputs[at] * return_full_text + text}
            if details:
                result["details"] = {
                    "finish_reason": transcripts[at].finish_reason or "length",
                    "generated_tokens": len(transcripts[at].tokens),
                    "input_length": length_of(rows[at]),
                    "seed": given.get("seed"),
                    "prefill": [],
                    "tokens": transcripts[at].tokens,
                }
            return result

        def key(row: Any) -> Hashable:
            return row["limits"], pads or length_of(row)

        def run(some: list[Any]) -> list[Any]:
            followed = {
                place: (row["at"], transcripts[row["at"]])
                for place, row in enumerate(some)
                if row["at"] in transcripts
            }
            recorder = (
                TokenRecorder(followed, self._specials, self.ends, stream, result_of) if followed else None
            )
            return [
                result_of(row["at"], self._continuation(row["input_ids"], new))
                for row, new in zip(some, self._write(some, search, recorder), strict=True)
            ]

        return in_passes(
            rows, run, key, lambda row: length_of(row) + row["limits"][1], self.pass_tokens / search.beams
        )

    def _write(self, rows: list[Any], search: Search, recorder: TokenRecorder | None) -> list[list[int]]:
        batch = self.padded(rows, left=True)
        # Padded with its own first token, a row gives the repetition penalty nothing new to punish.
        firsts = torch.tensor([row["input_ids"][:1] for row in rows], device=self.device)
        batch["input_ids"] = torch.where(batch["attention_mask"] == 1, batch["input_ids"], firsts)
        with ExitStack() as hooks:
            if recorder:
                hooks.enter_context(self.network.register_forward_hook(recorder.note_scores))
            return self.generate(batch, batch["input_ids"].shape[1], search, rows[0]["limits"], recorder)

    def _prompt(self, ids: list[int], given: dict[str, Any], at: int) -> Any:
        if not ids and self.tokenizer.bos_token_id is None:
            return ValueError("the text is empty")
        ids = ids or [self.tokenizer.bos_token_id]
        # A model's own max_length is mostly its whole window, which is no default for one reply.
        own = {name: self.own[name] for name in ("max_new_tokens", "min_new_tokens") if name in self.own}
        try:
            limits = self.limits(given, own, len(ids), self.window - len(ids))
        except ValueError as error:
            return error
        return {"input_ids": ids, "limits": limits, "at": at}

    def _continuation(self, prompt: list[int], new: list[int]) -> str:
        def decode(ids: list[int]) -> str:
            return str(
                self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            )

        # Decoded alone, the first new word would lose its leading space with some tokenizers.
        before, whole = decode(prompt[-8:]), decode(prompt[-8:] + new)
        return whole[len(before) :] if whole.startswith(before) else decode(new)
