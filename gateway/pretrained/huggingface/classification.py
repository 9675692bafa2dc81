"""Tasks that score a whole text, or a pair of texts."""

from __future__ import annotations

from typing import Annotated, Any, TypedDict

import torch
from msgspec import Meta

from ...errors import StartupError
from ...model.declaration import model
from .base import Count, ScoreFunction, regrouped
from .text import Text, TextModel

MAX_LABELS = 1000


class Candidates(TypedDict):
    query: Text
    texts: Annotated[list[Text], Meta(min_length=1, max_length=10_000)]


class _Classifier(TextModel):
    auto_class = "AutoModelForSequenceClassification"

    def is_unused(self, key: str) -> bool:
        return False  # The pooler feeds these heads.

    def pair_logits(self, pairs: list[list[tuple[str, str]]], truncate: bool) -> list[Any]:
        """For each row, the logits of its pairs as one tensor, or the first error among them."""
        flat = [pair for row in pairs for pair in row]
        logits = self.logits(self.truncated([pair[0] for pair in flat], [pair[1] for pair in flat], truncate))
        return [
            next((one for one in row if isinstance(one, Exception)), None) or torch.stack(list(row))
            for row in regrouped(logits, map(len, pairs))
        ]


@model(task="text-classification", example="What a lovely day.")
class TextClassification(_Classifier):
    """Labels a text. The best label comes first."""

    def __call__(
        self,
        inputs: list[Text],
        *,
        top_k: Count | None = None,
        function_to_apply: ScoreFunction | None = None,
        truncate: bool = True,
    ) -> list[Any]:
        return [
            row if isinstance(row, Exception) else self.labelled(row, function_to_apply, top_k)
            for row in self.logits(self.truncated(inputs, None, truncate))
        ]


@model(task="zero-shot-classification")
class ZeroShotClassification(_Classifier):
    """Scores a text against labels that the request brings."""

    def load(self) -> None:
        super().load()
        labels = {str(label).lower(): index for index, label in self.config.id2label.items()}
        self._yes = next((index for label, index in labels.items() if label.startswith("entail")), None)
        if self._yes is None:
            raise StartupError(f"zero-shot needs a model with an 'entailment' label, not {', '.join(labels)}")
        opposite = len(labels) - 1 if self._yes == 0 else 0
        self._no = next((index for label, index in labels.items() if label.startswith("contra")), opposite)

    def __call__(
        self,
        inputs: list[Text],
        *,
        candidate_labels: list[str] | str,
        hypothesis_template: Annotated[str, Meta(max_length=10_000)] = "This example is {}.",
        multi_label: bool = False,
        truncate: bool = True,
    ) -> list[Any]:
        given = candidate_labels.split(",") if isinstance(candidate_labels, str) else candidate_labels
        labels = [
            label.strip() if isinstance(candidate_labels, str) else label for label in given if label.strip()
        ]
        if not 1 <= len(labels) <= MAX_LABELS:
            raise ValueError(f"candidate_labels needs 1 to {MAX_LABELS} labels, not {len(labels)}")
        if hypothesis_template.count("{}") != 1:
            raise ValueError("hypothesis_template needs one {} where the label goes")
        claims = [hypothesis_template.replace("{}", label) for label in labels]
        results = self.pair_logits([[(text, claim) for claim in claims] for text in inputs], truncate)
        return [
            row if isinstance(row, Exception) else self._scored(row, labels, multi_label) for row in results
        ]

    def _scored(self, logits: Any, labels: list[str], multi_label: bool) -> list[dict[str, Any]]:
        yes, no = logits[:, self._yes], logits[:, self._no]
        scores = ((yes - no).sigmoid() if multi_label or len(labels) == 1 else yes.softmax(0)).tolist()
        ranked = sorted(zip(labels, scores, strict=True), key=lambda pair: -pair[1])
        return [{"label": label, "score": score} for label, score in ranked]


@model(task="text-ranking", example={"query": "What do bees make?", "texts": ["Honey.", "Cars."]})
class TextRanking(_Classifier):
    """Orders texts by how well they answer a query."""

    def load(self) -> None:
        super().load()
        if self.config.num_labels > 2:
            raise StartupError(f"ranking needs a model with one score, not {self.config.num_labels} labels")

    def __call__(
        self,
        inputs: list[Candidates],
        *,
        top_k: Count | None = None,
        raw_scores: bool = False,
        return_text: bool = False,
        truncate: bool = True,
    ) -> list[Any]:
        results = self.pair_logits(
            [[(row["query"], text) for text in row["texts"]] for row in inputs], truncate
        )
        for at, logits in enumerate(results):
            if isinstance(logits, Exception):
                continue
            raw = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            scores, texts = (raw if raw_scores else raw.sigmoid()).tolist(), inputs[at]["texts"]
            results[at] = [
                {"index": index, "score": scores[index]} | ({"text": texts[index]} if return_text else {})
                for index in raw.argsort(descending=True, stable=True)[:top_k].tolist()
            ]
        return results
