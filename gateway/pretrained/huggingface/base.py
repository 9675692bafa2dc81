"""What every Hugging Face model shares: its weights, its device, and how rows become forward passes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import torch
import transformers
from msgspec import Meta

from ...errors import StartupError
from ...model.ready_made import ReadyMadeModel
from .repository import ONE_LOAD_AT_ONCE, HubRepository

Row = TypeVar("Row")
Count = Annotated[int, Meta(ge=1)]
ScoreFunction = Literal["sigmoid", "softmax", "none"]

# Weights that a checkpoint may lack, because no answer depends on them.
_UNUSED = ("pooler.", "masked_spec_embed", "num_batches_tracked")


class Pretrained(ReadyMadeModel):
    auto_class = "AutoModel"

    def __init__(
        self,
        source: str,
        *,
        task: str | None = None,
        revision: str | None = None,
        device: str | None = None,
        dtype: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        if not isinstance(trust_remote_code, bool):
            raise StartupError(f"trust_remote_code is true or false, not {trust_remote_code!r}")
        self.repository, self.task = HubRepository(source, revision), task
        self.device = torch.device(device or _best_device())
        self.compute_type = "cpu" if self.device.type == "cpu" else "gpu"
        # Half precision is slow on a CPU, and makes answers depend more on the batch.
        self._dtype = dtype or ("float32" if self.device.type == "cpu" else "auto")
        self.loading: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
        transformers.logging.disable_progress_bar()
        with ONE_LOAD_AT_ONCE:
            self.load()

    def load(self) -> None:
        self.config = self.part("AutoConfig")
        self.network, report = self.part(self.network_class(), dtype=self._dtype, output_loading_info=True)
        missing = sorted(key for key in report["missing_keys"] if not self.is_unused(key))
        if missing:
            raise StartupError(
                f"{self.repository.name} was not trained for {self.task or type(self).__name__}: "
                f"it has no weights for {', '.join(missing[:4])}, so its answers would be random"
            )
        self.network.to(self.device).eval().requires_grad_(False)
        self.config = self.network.config

    def network_class(self) -> str:
        return self.auto_class

    def is_unused(self, key: str) -> bool:
        return any(part in key for part in _UNUSED)

    def part(self, auto_class: str, **options: Any) -> Any:
        try:
            return getattr(transformers, auto_class).from_pretrained(
                self.repository.name, **self.loading, **options
            )
        except (OSError, ValueError, ImportError) as error:
            if "trust_remote_code" in str(error) and not self.loading["trust_remote_code"]:
                raise StartupError(
                    f"{self.repository.name} needs to run code of its own. If you have read and trust it, "
                    "set init = { trust_remote_code = true }, with a fixed revision"
                ) from None
            raise StartupError(f"cannot load {self.repository.name}: {str(error).strip()[:1000]}") from error

    def on_device(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {
            name: tensor.to(self.device, self.network.dtype if tensor.is_floating_point() else None)
            for name, tensor in inputs.items()
        }

    def labelled(
        self, logits: Any, function: ScoreFunction | None, top_k: int | None
    ) -> list[dict[str, Any]]:
        """One row's best labels, by the function that suits what the model was trained on."""
        problem = getattr(self.config, "problem_type", None)
        if function is None and problem == "regression":
            function = "none"
        elif function is None:
            function = "sigmoid" if problem == "multi_label_classification" or len(logits) == 1 else "softmax"
        scores = (
            logits
            if function == "none"
            else logits.sigmoid()
            if function == "sigmoid"
            else logits.softmax(-1)
        )
        values, indices = scores.topk(min(top_k or len(scores), len(scores)))
        return [
            {"label": self.config.id2label[index], "score": score}
            for index, score in zip(indices.tolist(), values.tolist(), strict=True)
        ]


def in_passes(
    rows: Sequence[Row],
    run: Callable[[list[Row]], Iterable[Any]],
    key: Callable[[Row], Hashable] = lambda row: None,
    size: Callable[[Row], int] = lambda row: 1,
    most: float = float("inf"),
) -> list[Any]:
    """Each row's result, from as few calls of `run` as can be: as a rule, one.

    Rows share a call if their keys are equal and, padded to the largest, they are within `most`.
    A row that is an exception is its own result.
    """
    results: list[Any] = list(rows)
    groups: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        if not isinstance(row, Exception):
            groups.setdefault(key(row), []).append(index)
    for group in groups.values():
        group.sort(key=lambda index: -size(rows[index]))
        start = 0
        while start < len(group):
            count = max(1, int(min(len(group), most / max(1, size(rows[group[start]])))))
            chosen = group[start : start + count]
            with torch.inference_mode():
                for index, result in zip(chosen, run([rows[index] for index in chosen]), strict=True):
                    results[index] = result
            start += count
    return results


def regrouped(flat: Sequence[Row], counts: Iterable[int]) -> list[Sequence[Row]]:
    groups, start = [], 0
    for count in counts:
        groups.append(flat[start : start + count])
        start += count
    return groups


def _best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
