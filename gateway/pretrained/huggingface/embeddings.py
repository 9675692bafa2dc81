"""Text embeddings, pooled and normalised as the model's sentence-transformers files say."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypedDict

import numpy as np
import torch
from msgspec import Meta

from ...errors import StartupError
from ...model.context import Context
from ...model.declaration import model
from .base import regrouped
from .text import Text, TextModel, length_of

# In the order in which several are joined: each one's name, and its flag in older files.
_POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_unit_length = partial(torch.nn.functional.normalize, dim=-1)


class Comparison(TypedDict):
    source_sentence: Text
    sentences: Annotated[list[Text], Meta(min_length=1, max_length=10_000)]


@model(task="feature-extraction", example="What a lovely day.")
class Embeddings(TextModel):
    """Turns a text or its token ids into a vector, and {source_sentence, sentences} into similarities."""

    def __init__(self, source: str, *, pooling: str | None = None, **options: Any) -> None:
        self._poolings = [pooling] if pooling else []
        super().__init__(source, **options)

    def network_class(self) -> str:
        return "AutoModelForTextEncoding" if self.config.model_type in ("t5", "mt5", "umt5") else "AutoModel"

    def load(self) -> None:
        modules = [
            (module["type"].rpartition(".")[2], PurePosixPath(module["path"]))
            for module in self.repository.json("modules.json") or ()
        ]
        folder = next((path for kind, path in modules if kind == "Transformer"), PurePosixPath())
        if folder.name:
            self.loading["subfolder"] = str(folder)
        super().load()
        reading = (modules and self.repository.json(str(folder / "sentence_bert_config.json"))) or {}
        self.window = reading.get("max_seq_length") or self.window
        self._lower_case = bool(reading.get("do_lower_case"))
        settings = (modules and self.repository.json("config_sentence_transformers.json")) or {}
        self._prompts: dict[str, str] = settings.get("prompts") or {}
        self._default_prompt = settings.get("default_prompt_name")
        self._similarity = settings.get("similarity_fn_name") or "cosine"
        self._pools_prompt, self._normalizes = True, False
        self._layers: list[Callable[[Any], Any]] = []
        for kind, path in modules:
            self._add(kind, path)
        self._poolings = self._poolings or ["mean"]
        if unknown := [name for name in self._poolings if name not in _POOLINGS]:
            raise StartupError(f"pooling is one of {', '.join(_POOLINGS)}, not {unknown[0]!r}")
        (probe,) = self.tokenize(["a"], return_special_tokens_mask=True)
        own = [at for at, special in enumerate(probe["special_tokens_mask"]) if not special]
        self._opening, self._closing = probe["input_ids"][: own[0]], probe["input_ids"][own[-1] + 1 :]
        self._vocabulary = self.network.get_input_embeddings().num_embeddings

    def __call__(
        self,
        inputs: list[Text | Annotated[list[int], Meta(min_length=1)] | Comparison],
        *,
        normalize: bool | None = None,
        prompt_name: str | None = None,
        truncate: bool = True,
        truncation_direction: Literal["left", "right"] = "right",
        contexts: Sequence[Context] = (),
    ) -> Any:
        parts: list[list[Any]] = [
            [row["source_sentence"], *row["sentences"]] if isinstance(row, dict) else [row] for row in inputs
        ]
        prompt = self._prompt(prompt_name)
        prompt_ids = self._ids([prompt])[0] if prompt else []
        flat = [part for row in parts for part in row]
        texts = iter(self._ids([prompt + part for part in flat if isinstance(part, str)]))
        rows = [
            self._framed(
                next(texts) if isinstance(part, str) else self._given(part, prompt_ids),
                truncate,
                truncation_direction,
            )
            for part in flat
        ]
        skipped = len(self._opening) + len(prompt_ids) if prompt and not self._pools_prompt else 0
        vectors = self.forward(
            rows, partial(self._pool, skipped, self._normalizes if normalize is None else normalize)
        )
        _count_tokens(contexts, regrouped(rows, map(len, parts)))
        if not any(isinstance(row, dict | Exception) for row in (*inputs, *vectors)):
            return np.stack(vectors)
        return [
            next((one for one in own if isinstance(one, Exception)), None)
            or (self._compare(own[0], np.stack(own[1:])) if isinstance(row, dict) else own[0])
            for row, own in zip(inputs, regrouped(vectors, map(len, parts)), strict=True)
        ]

    def _add(self, kind: str, path: PurePosixPath) -> None:
        if self._normalizes and kind == "Dense":  # So it was not the last step, which a request can switch.
            self._layers.append(_unit_length)
            self._normalizes = False
        if kind == "Pooling":
            config = self._module_config(path)
            named = config.get("pooling_mode") or [
                name for name, flag in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")
            ]
            self._poolings = self._poolings or ([named] if isinstance(named, str) else named)
            self._pools_prompt = config.get("include_prompt", True)
        elif kind == "Dense":
            self._layers.append(self._dense(path))
        elif kind == "Normalize":
            self._normalizes = True
        elif kind not in ("Transformer", "Dropout"):
            raise StartupError(
                f"{self.repository.name} has a {kind} module; serve it from a model.py of your own"
            )

    def _module_config(self, path: PurePosixPath) -> dict[str, Any]:
        config = self.repository.json(str(path / "config.json"))
        if config is None:
            raise StartupError(f"{self.repository.name} lacks {path}/config.json, which modules.json names")
        return dict(config)

    def _dense(self, path: PurePosixPath) -> Any:
        from safetensors.torch import load_file

        config = self._module_config(path)
        if file := self.repository.file(str(path / "model.safetensors")):
            weights = load_file(file)
        elif file := self.repository.file(str(path / "pytorch_model.bin")):
            weights = torch.load(file, "cpu", weights_only=True)
        else:
            raise StartupError(f"{self.repository.name} has no weights in {path}")
        linear = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
        linear.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
        activation = config.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.nn."):
            raise StartupError(f"{path} of {self.repository.name} needs the activation {activation}")
        return torch.nn.Sequential(linear, getattr(torch.nn, activation.rpartition(".")[2])()).to(self.device)

    def _prompt(self, name: str | None) -> str:
        name = name or self._default_prompt
        if name and name not in self._prompts:
            raise ValueError(
                f"there is no prompt {name[:80]!r}; this model has: {', '.join(self._prompts) or 'none'}"
            )
        return self._prompts[name] if name else ""

    def _ids(self, texts: list[str]) -> list[list[int]]:
        texts = [text.strip().lower() if self._lower_case else text.strip() for text in texts]
        return [
            row["input_ids"]
            for row in self.tokenize(texts, add_special_tokens=False, return_token_type_ids=False)
        ]

    def _given(self, ids: list[int], prompt_ids: list[int]) -> Any:
        """A caller's token ids, without the special tokens that it may have put around them."""
        if not 0 <= min(ids) <= max(ids) < self._vocabulary:
            return ValueError(f"token ids run from 0 to {self._vocabulary - 1} in this model's own tokenizer")
        if ids[: len(self._opening)] == self._opening:
            ids = ids[len(self._opening) :]
        if ids[len(ids) - len(self._closing) :] == self._closing:
            ids = ids[: len(ids) - len(self._closing)]
        return prompt_ids + ids

    def _framed(self, ids: Any, truncate: bool, direction: str) -> Any:
        if isinstance(ids, Exception):
            return ids
        frame = len(self._opening) + len(self._closing)
        if not truncate and (error := self.too_long(len(ids) + frame)):
            return error
        room = self.window - frame
        return {
            "input_ids": self._opening + (ids[:room] if direction == "right" else ids[-room:]) + self._closing
        }

    def _pool(self, skipped: int, normalize: bool, output: Any, inputs: dict[str, Any]) -> Any:
        states, mask = output[0].float(), inputs["attention_mask"]
        last = mask.sum(1) - 1
        weights = mask.float()[:, :, None]
        weights[:, :skipped] = 0
        vectors = torch.cat([_pooled(name, states, weights, last) for name in self._poolings], dim=1)
        for layer in self._layers:
            vectors = layer(vectors)
        return (_unit_length(vectors) if normalize else vectors).cpu().numpy()

    def _compare(self, source: Any, others: Any) -> Any:
        if self._similarity in ("euclidean", "manhattan"):
            return -np.linalg.norm(others - source, 2 if self._similarity == "euclidean" else 1, axis=1)
        if self._similarity == "cosine":
            return (
                others @ source / np.maximum(np.linalg.norm(others, axis=1) * np.linalg.norm(source), 1e-12)
            )
        return others @ source


def _pooled(name: str, states: Any, weights: Any, last: Any) -> Any:
    if name == "cls":
        return states[:, 0]
    if name == "lasttoken":
        return states[torch.arange(len(states), device=states.device), last]
    if name == "max":
        return states.masked_fill(weights == 0, -1e9).amax(1)
    if name == "weightedmean":
        weights = weights * torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    total = weights.sum(1).clamp(min=1e-9)
    return (states * weights).sum(1) / (total.sqrt() if name == "mean_sqrt_len_tokens" else total)


def _count_tokens(contexts: Sequence[Context], rows: list[Sequence[Any]]) -> None:
    totals: dict[int, int] = {}
    for context, parts in zip(contexts, rows, strict=False):
        count = sum(length_of(part) for part in parts if not isinstance(part, Exception))
        totals[id(context)] = totals.get(id(context), 0) + count
        context.response_headers["x-prompt-tokens"] = str(totals[id(context)])
