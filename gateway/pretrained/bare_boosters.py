"""Gives a bare `Booster` the methods of an estimator."""

from __future__ import annotations

import importlib
import json
from typing import Any

import numpy as np


def as_estimator(saved: Any) -> Any:
    """A bare `Booster`, with the methods of its library's estimators. Anything else as it is."""
    package = type(saved).__module__.partition(".")[0]
    if type(saved).__name__ != "Booster" or package not in ("xgboost", "lightgbm"):
        return saved
    if package == "lightgbm":
        classifies = str(saved.params.get("objective")).startswith(("binary", "multiclass"))
        return _LightGBMClassifier(saved) if classifies else _LightGBMRegressor(saved)
    library = importlib.import_module("xgboost")
    objective = json.loads(saved.save_config())["learner"]["objective"]["name"]
    classifies = objective.startswith(("binary:", "multi:"))
    estimator = (library.XGBClassifier if classifies else library.XGBRegressor)()
    saved.set_attr(scikit_learn=None)  # Or a ranker's file would be refused.
    estimator.load_model(saved.save_raw())
    return estimator


class _LightGBMRegressor:
    def __init__(self, booster: Any) -> None:
        self.booster_ = booster
        self.n_features_in_ = booster.num_feature()

    def predict(self, rows: Any) -> Any:
        return self.booster_.predict(rows)


class _LightGBMClassifier(_LightGBMRegressor):
    def __init__(self, booster: Any) -> None:
        super().__init__(booster)
        self.classes_ = np.arange(max(2, booster.num_model_per_iteration()))

    def predict(self, rows: Any) -> Any:
        return self.predict_proba(rows).argmax(axis=1)

    def predict_proba(self, rows: Any) -> Any:
        scores = self.booster_.predict(rows)
        return scores if scores.ndim == 2 else np.column_stack([1 - scores, scores])
