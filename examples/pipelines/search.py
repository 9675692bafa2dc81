"""Embed a query, find its nearest texts, and rerank them. search.toml names the two models."""

import asyncio

import numpy as np

import carpool

TEXTS = [
    "Trains to the airport leave every ten minutes.",
    "The museum is closed on Mondays.",
    "You can reset your password on the account page.",
    "Refunds reach your card within five days.",
    "Dogs are welcome on the terrace.",
    "Breakfast is served from seven to ten.",
]
CANDIDATES = 4


@carpool.pipeline(example="When can I eat?")
class Search:
    def __init__(self) -> None:
        self.vectors: np.ndarray | None = None
        self.indexing = asyncio.Lock()

    async def __call__(self, query: str, *, k: int = 2) -> list[str]:
        async with self.indexing:  # The example is the first request, so no caller waits for this.
            if self.vectors is None:
                self.vectors = await carpool.call("embed", TEXTS, batch=True, output="array")
        vector = await carpool.call("embed", query, output="array")
        texts = [TEXTS[at] for at in np.argsort(-(self.vectors @ vector))[:CANDIDATES]]
        ranks = await carpool.call("rerank", {"query": query, "texts": texts})
        return [texts[rank["index"]] for rank in ranks[:k]]
