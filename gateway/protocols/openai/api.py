"""OpenAI's routes, which all models share."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...serving.description import ModelDescription
from ...wire.openai import PATH
from ..base import Api, Route
from ..openapi import (
    json_content,
    one_or_many,
    operation,
)
from .protocol import Embeddings, name_sole_model

_EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")


class OpenAiApi(Api):
    @property
    def routes(self) -> list[Route]:
        name_model = partial(name_sole_model, self.registry)
        return [Route(PATH, Embeddings, self.registry, name_model=name_model)]

    def paths(self, models: Sequence[ModelDescription], by_version: bool) -> dict[str, dict[str, Any]]:
        embedders = [model for model in models if model.options.task in _EMBEDDING_TASKS]
        if by_version or not embedders:
            return {}
        names = [model.name for model in embedders]
        fields = {"model": {"type": "string", "enum": names}, "input": one_or_many({"type": "string"})}
        body = json_content({"type": "object", "properties": fields}, {"model": names[0], "input": "text"})
        embeddings = operation(embedders[0], "OpenAI's embeddings", {"application/json": body}, False)
        return {PATH: {**embeddings, "tags": names, "description": ""}}
