"""The models that these tests serve."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, TypedDict

import numpy as np
import pandas as pd
from holding import hold
from PIL import Image

import carpool

HOLD = -1


@carpool.model
def total(
    x: Annotated[np.ndarray, carpool.Tensor("float32", (4,))], *, scale: float = 1.0
) -> Annotated[np.ndarray, carpool.Tensor("float32", ())]:
    if (x == HOLD).any():
        hold()
    return x.sum(axis=1) * scale


@carpool.model(labels=["cat", "dog", "fox"], version=3, max_batch_size=8)
def echo(x: np.ndarray) -> np.ndarray:
    return x


class Both(TypedDict):
    sum: Annotated[np.ndarray, carpool.Tensor("int32", (2,))]
    difference: Annotated[np.ndarray, carpool.Tensor("int32", (2,))]


Pair = Annotated[np.ndarray, carpool.Tensor("int32", (2,))]


@carpool.model
def arithmetic(a: Pair, b: Pair) -> Both:
    return {"sum": a + b, "difference": a - b}


@carpool.model
def shout(texts: list[str], *, times: int = 1) -> list[str]:
    return [KeyError("secret") if text == "crash" else text.upper() * times for text in texts]


@dataclass
class Order:
    item: str
    count: int


@carpool.model
def orders(rows: list[Order]) -> list[str]:
    return [f"{row.count} {row.item}" for row in rows]


@carpool.model
def weekday(times: list[datetime]) -> list[int]:
    return [time.weekday() for time in times]


@carpool.model
def table(rows: pd.DataFrame) -> pd.DataFrame:
    types = ",".join(dtype.kind for dtype in rows.dtypes)
    return rows.assign(types=types)


@carpool.model
def priced(rows: Annotated[pd.DataFrame, carpool.Columns({"zip": str, "amount": float})]) -> list[str]:
    return [f"{code}:{amount}" for code, amount in zip(rows["zip"], rows["amount"], strict=True)]


@carpool.model
def size(images: list[Image.Image]) -> np.ndarray:
    return np.array([image.size for image in images])


@carpool.model
def backwards(blobs: list[bytes]) -> list[bytes]:
    return [blob[::-1] for blob in blobs]


@carpool.model
def words(texts: list[str], *, suffix: str = ""):
    split = [text.split() for text in texts]
    for step in range(max(map(len, split))):
        row = [one[step] if step < len(one) else carpool.DONE for one in split]
        if "hold" in row:
            hold()
        yield [
            ValueError("a bad word") if word == "bad" else word if word is carpool.DONE else word + suffix
            for word in row
        ]


@carpool.model(max_batch_size=1)
class Journal:
    """Answers each text with all that it has seen in that text's sequence."""

    def __init__(self):
        self.seen = {}

    def __call__(self, texts: list[str], *, contexts: list[carpool.Context]) -> list[str]:
        (text,), (context,) = texts, contexts
        if text == "hold":
            hold()
        step = context.sequence
        name = step.id if step else None
        if text == "hold" or (step and step.start):
            self.seen[name] = []
        self.seen.setdefault(name, []).append(text)
        return [" ".join(self.seen[name]) + ("." if step and step.end else "")]


@carpool.model(headers=["x-user"])
def user(texts: list[str], *, contexts: list[carpool.Context]) -> list[str]:
    for context in contexts:
        context.response_headers["x-seen"] = context.id
    return [context.headers.get("x-user", "nobody") for context in contexts]
