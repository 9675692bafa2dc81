"""Look up a customer's features, then score them with a forest."""

import asyncio
from typing import Annotated

import numpy as np
from sklearn.ensemble import RandomForestClassifier

import carpool

CUSTOMERS = np.random.default_rng(0).normal(size=(1000, 4))


async def look_up(customer: int) -> np.ndarray:
    await asyncio.sleep(0.002)  # Stands for a feature store.
    if not 0 <= customer < len(CUSTOMERS):
        raise carpool.BadInput(f"there is no customer {customer}")
    return CUSTOMERS[customer]


@carpool.model
class Forest:
    def __init__(self) -> None:
        left = CUSTOMERS[:, 0] + CUSTOMERS[:, 1] > 1
        self.forest = RandomForestClassifier(random_state=0).fit(CUSTOMERS, left)

    def __call__(self, rows: Annotated[np.ndarray, carpool.Tensor("float64", (4,))]) -> np.ndarray:
        return self.forest.predict_proba(rows)[:, 1]


@carpool.pipeline(example=7)
async def churn(customer: int) -> float:
    """The chance that a customer leaves."""
    return float(await carpool.call("forest", await look_up(customer)))
