"""What a fitted estimator takes, as an annotation.

Types matter: read without one, the zip code 02134 in a CSV is a number that no encoder has seen.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np

from carpool.handlers.schema import Tensor

from ..errors import StartupError

# Whatever these modules hold takes nothing but numbers.
_NUMERIC_MODULES = tuple(
    f"sklearn.{name}"
    for name in (
        *("decomposition", "discriminant_analysis", "ensemble._forest", "ensemble._gb", "ensemble._iforest"),
        *("linear_model", "naive_bayes", "neighbors", "neural_network", "preprocessing._data", "svm", "tree"),
    )
)


def is_sklearn(estimator: Any, *names: str) -> bool:
    """Whether its class is scikit-learn's own and, if names are given, one of them. Subclasses are not."""
    kind = type(estimator)
    return kind.__module__.startswith("sklearn.") and (not names or kind.__name__ in names)


def input_annotation(estimator: Any, columns: Mapping[str, Any] | Sequence[str] | None) -> Any:
    first = _first_step(estimator)
    names = getattr(estimator, "feature_names_in_", getattr(first, "feature_names_in_", None))
    if names is not None or columns:
        import pandas as pd

        from carpool.handlers.tables.schema import Columns

        given = dict(columns) if isinstance(columns, Mapping) else dict.fromkeys(columns or ())
        names = list(given) if names is None else [str(name) for name in names]
        if unknown := [name for name in given if name not in names]:
            raise StartupError(f"the estimator has no column {unknown[0]!r}; it has: {', '.join(names)}")
        found = _column_types(estimator, names)
        return Annotated[pd.DataFrame, Columns({name: given.get(name) or found.get(name) for name in names})]
    if _reads_text(first):
        if getattr(first, "input", "content") != "content":
            raise StartupError("this vectorizer opens the files that its input names, so it cannot be served")
        return list[str]
    if is_sklearn(first, "DictVectorizer"):
        return list[dict[str, Any]]
    width = getattr(estimator, "n_features_in_", None)
    if width is None:
        return list
    return Annotated[np.ndarray, Tensor("float64" if _reads_numbers(first) else None, (int(width),))]


def _first_step(step: Any) -> Any:
    """The estimator that decides what the input must be."""
    if hasattr(step, "best_estimator_"):
        return _first_step(step.best_estimator_)
    if calibrated := getattr(step, "calibrated_classifiers_", None):
        return _first_step(calibrated[0].estimator)
    if is_sklearn(step, "FeatureUnion"):
        return _first_step(step.transformer_list[0][1])
    if not isinstance(getattr(step, "steps", None), list):
        return step
    for _, inner in step.steps:
        # An imputer that keeps every column hands the question on to the next step.
        fills = is_sklearn(inner, "SimpleImputer") and inner.strategy in ("most_frequent", "constant")
        if inner not in (None, "passthrough") and not fills:
            return _first_step(inner)
    return step


def _column_types(step: Any, names: list[str]) -> dict[str, Any]:
    step = _first_step(step)
    if hasattr(step, "transformers_"):
        found: dict[str, Any] = {}
        for _, inner, selection in step.transformers_:
            for name, kind in _column_types(inner, _selected(selection, names)).items():
                found[name] = kind if found.get(name, kind) is kind else None
        return found
    categories = getattr(step, "categories_", ())
    if len(categories) == len(names):
        texts = [any(isinstance(value, str) for value in known) for known in categories]
        return {name: str for name, is_text in zip(names, texts, strict=True) if is_text}
    if _reads_text(step):
        return dict.fromkeys(names, str)
    return dict.fromkeys(names, float) if _reads_numbers(step) else {}


def _selected(selection: Any, names: list[str]) -> list[str]:
    if isinstance(selection, slice):
        by_position = not isinstance(selection.start, str) and not isinstance(selection.stop, str)
        return names[selection] if by_position else []
    keys = np.atleast_1d(selection)
    chosen = np.array(names, object)[keys] if keys.dtype.kind in "biu" else keys
    return [str(name) for name in chosen]


def _reads_text(step: Any) -> bool:
    return hasattr(step, "build_analyzer")


def _reads_numbers(step: Any) -> bool:
    averages = is_sklearn(step, "SimpleImputer") and step.strategy in ("mean", "median")
    return averages or type(step).__module__.startswith(_NUMERIC_MODULES)
