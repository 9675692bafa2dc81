"""Serves a scikit-learn estimator, or anything with its methods, from a joblib file."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from carpool.handlers.errors import MissingExtra
from carpool.handlers.schema import Tensor

from ..errors import StartupError
from ..logs import log
from ..model.declaration import model
from .estimator_inputs import input_annotation, is_sklearn
from .signatures import signature

_METHODS = ("predict", "predict_proba", "decision_function", "score_samples", "transform")
_VOTING_FORESTS = ("RandomForestClassifier", "ExtraTreesClassifier")


@model(max_batch_size=1024)
class Estimator:
    """A scikit-learn estimator. Each output is named after the method that gives it."""

    @staticmethod
    def read(path: Path, init: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        estimator = load(path, bool(init.get("allow_version_mismatch")))
        return estimator, {"labels": class_names(estimator)}

    def __init__(
        self,
        estimator: Any,
        *,
        outputs: Sequence[str] = (),
        columns: Mapping[str, Any] | Sequence[str] | None = None,
        allow_version_mismatch: bool = False,
    ) -> None:
        if isinstance(estimator, str | Path):
            estimator = load(Path(estimator), allow_version_mismatch)
        self._methods = _methods(estimator, [outputs] if isinstance(outputs, str) else outputs)
        # A pipeline's transformers run once, however many outputs there are.
        split = is_sklearn(estimator, "Pipeline") and len(estimator) > 1 and len(self._methods) > 1
        self._front: Any = estimator[:-1] if split else None
        self._last: Any = estimator[-1] if split else estimator
        self._votes = is_sklearn(self._last, *_VOTING_FORESTS) and self._last.n_outputs_ == 1
        results: dict[str, Any] = dict.fromkeys(self._methods, np.ndarray)
        if "predict_proba" in results and (names := class_names(estimator)):
            results["predict_proba"] = Annotated[np.ndarray, Tensor(None, (len(names),))]
        self.__signature__ = signature([("input", input_annotation(estimator, columns))], results)

    def __call__(self, rows: Any) -> dict[str, Any]:
        if self._front is not None:
            rows = self._front.transform(rows)
        results: dict[str, Any] = {}
        if self._votes and "predict_proba" in self._methods:  # Spares a second walk through every tree.
            results["predict_proba"] = self._last.predict_proba(rows)
            results["predict"] = self._last.classes_[results["predict_proba"].argmax(axis=1)]
        return {
            name: results[name] if name in results else _by_row(getattr(self._last, name)(rows), name)
            for name in self._methods
        }


def load(path: Path, allow_version_mismatch: bool) -> Any:
    try:
        import joblib
    except ImportError:
        raise MissingExtra("A joblib model", "sklearn") from None
    if str(path.parent) not in sys.path:  # For the transformers that its author wrote.
        sys.path.insert(0, str(path.parent))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            estimator = joblib.load(path)
        except Exception as error:  # Unpickling can raise anything.
            mismatch = _mismatch(path, caught)
            raise (StartupError(mismatch[0]) if mismatch else _load_error(path, error)) from error
    if mismatch := _mismatch(path, caught):
        message, same_series = mismatch
        if not (same_series or allow_version_mismatch):
            raise StartupError(
                f"{message}. To serve it anyway, set init = {{ allow_version_mismatch = true }}"
            )
        log.warning("%s", message)
    for text in {str(warning.message) for warning in caught if not _saved_with(warning)}:
        log.warning("%s: %s", path.name, text)
    return estimator


def class_names(estimator: Any) -> tuple[str, ...]:
    classes = getattr(estimator, "classes_", None)
    return tuple(map(str, classes)) if isinstance(classes, np.ndarray) and classes.ndim == 1 else ()


def _saved_with(warning: warnings.WarningMessage) -> str | None:
    return getattr(warning.message, "original_sklearn_version", None)


def _mismatch(path: Path, caught: list[warnings.WarningMessage]) -> tuple[str, bool] | None:
    """What to say about it, and whether the versions differ only in their last number."""
    saved = next(filter(None, map(_saved_with, caught)), None)
    if saved is None:
        return None
    installed = sys.modules["sklearn"].__version__
    message = (
        f"{path.name} was saved with scikit-learn {saved}, but {installed} is installed, which may give "
        f"other answers: run pip install scikit-learn=={saved}, or train and save the model again"
    )
    return message, saved.split(".")[:2] == installed.split(".")[:2]


def _load_error(path: Path, error: Exception) -> Exception:
    missing = (error.name or "") if isinstance(error, ModuleNotFoundError) else ""
    if missing == "sklearn":
        return MissingExtra(path.name, "sklearn")
    if missing.startswith(("sklearn.", "numpy.")) or (
        isinstance(error, AttributeError) and "'sklearn." in str(error)
    ):
        advice = "it was saved with another version of scikit-learn or NumPy; install that, or save it again"
    elif missing:
        advice = f"install that package, or put your {missing.partition('.')[0]}.py in {path.parent}"
    elif isinstance(error, AttributeError) and "__main__" in str(error):
        advice = (
            "it was defined in the training script itself. Move it to a module in "
            f"{path.parent}, import it from there, and save the model again"
        )
    else:
        advice = "the file is damaged, or was not written by joblib.dump"
    return StartupError(f"cannot load {path.name} ({type(error).__name__}: {error}): {advice}")


def _methods(estimator: Any, wanted: Sequence[str]) -> list[str]:
    offered = [name for name in _METHODS if hasattr(estimator, name)]
    if not offered:
        raise StartupError(f"the file holds a {type(estimator).__name__}, which has no predict or transform")
    if missing := [name for name in wanted if name not in offered]:
        raise StartupError(f"the estimator has no output {missing[0]!r}; it has: {', '.join(offered)}")
    if is_sklearn(estimator):
        from sklearn.exceptions import NotFittedError
        from sklearn.utils.validation import check_is_fitted

        try:
            check_is_fitted(estimator)
        except NotFittedError:
            raise StartupError(f"the {type(estimator).__name__} in the file has not been fitted") from None
    return list(wanted) or [name for name in offered if name.startswith("predict")] or offered[-1:]


def _by_row(result: Any, method: str) -> Any:
    if hasattr(result, "toarray"):
        return result.toarray()
    if method == "predict_proba" and isinstance(result, list) and result and np.ndim(result[0]) == 2:
        # With several targets, it is a list by target.
        return [list(row) for row in zip(*(target.tolist() for target in result), strict=True)]
    return result.to_numpy() if hasattr(result, "to_numpy") else result
