"""A scikit-learn pipeline on a table with text, category and number columns.

It trains on made-up payments as it starts. A real one would load its pipeline with joblib.load.
"""

from typing import Annotated

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import carpool

Payments = Annotated[
    pd.DataFrame, carpool.Columns({"amount": float, "hour": int, "country": str, "note": str})
]


def made_up_payments(count: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    random = np.random.default_rng(seed)
    notes = [
        "weekly groceries",
        "train ticket",
        "rent for the flat",
        "urgent gift cards",
        "urgent crypto transfer",
    ]
    payments = pd.DataFrame(
        {
            "amount": random.lognormal(4, 1.2, count).round(2),
            "hour": random.integers(0, 24, count),
            "country": random.choice(["US", "DE", "NA", "JP"], count),
            "note": random.choice(notes, count),
        }
    )
    risk = np.log(payments.amount) + 2 * (payments.hour < 6) + 3 * payments.note.str.contains("urgent")
    return payments, np.asarray(risk + random.normal(size=count) > 8)


@carpool.model(example={"amount": 950.0, "hour": 3, "country": "US", "note": "urgent gift cards"})
class Fraud:
    """The chance that a payment is fraud."""

    def __init__(self) -> None:
        features = make_column_transformer(
            (OneHotEncoder(handle_unknown="ignore"), ["country"]),
            (TfidfVectorizer(), "note"),
            remainder="passthrough",
            sparse_threshold=0,
        )
        self.pipeline = make_pipeline(features, RandomForestClassifier(min_samples_leaf=5, random_state=0))
        self.pipeline.fit(*made_up_payments(2000, seed=0))

    def __call__(self, payments: Payments) -> np.ndarray:
        return self.pipeline.predict_proba(payments.fillna({"note": ""}))[:, 1]
