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
from ..model.ready_made import ReadyMadeModel
from .bare_boosters import as_estimator
from .column_kinds import as_trained
from .company import lone_answers, one_by_one, same_in_company
from .estimator_inputs import Described, read_input
from .estimator_steps import has_own_code, is_sklearn
from .signatures import signature

_METHODS = ("predict", "predict_proba", "decision_function", "score_samples", "transform")
_BROKEN = (ImportError, NameError, OSError)  # No row is to blame for these.
_VOTING_FORESTS = ("RandomForestClassifier", "ExtraTreesClassifier")


@model(max_batch_size=65_536)
class Estimator(ReadyMadeModel):
    """A scikit-learn estimator. Each output is named after the method that gives it."""

    @staticmethod
    def load(path: Path, init: Mapping[str, Any]) -> Any:
        return load(path, bool(init.get("allow_version_mismatch")))

    @classmethod
    def read(cls, path: Path, init: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        saved = _described(cls.load(path, init))
        return saved, {"labels": class_names(saved.estimator)}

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
        saved = _described(estimator)
        estimator = saved.estimator
        self._methods = _methods(estimator, [outputs] if isinstance(outputs, str) else outputs)
        # A pipeline's transformers run once, however many outputs there are.
        split = is_sklearn(estimator, "Pipeline") and len(estimator) > 1 and len(self._methods) > 1
        self._front: Any = estimator[:-1] if split else None
        self._last: Any = estimator[-1] if split else estimator
        self._votes = is_sklearn(self._last, *_VOTING_FORESTS) and self._last.n_outputs_ == 1
        results: dict[str, Any] = dict.fromkeys(self._methods, np.ndarray)
        if "predict_proba" in results and (names := class_names(estimator)):
            results["predict_proba"] = Annotated[np.ndarray, Tensor(None, (len(names),))]
        with warnings.catch_warnings(action="ignore"):  # About rows that nobody sent.
            self._input = read_input(saved, columns, self.example, self._predict)
            self._one_by_one = not self._shares_calls(has_own_code(estimator))
        self.__signature__ = signature([("input", self._input.annotation)], results)

    def __call__(self, rows: Any) -> dict[str, Any]:
        return one_by_one(self._answer, rows) if self._one_by_one else self._answer(rows)

    def _shares_calls(self, own_code: bool) -> bool:
        rows, alone = self._input.rows, {}
        try:
            alone = {} if rows is None else lone_answers(self._answer, rows)
        except Exception as error:
            if self._input.is_known and (not own_code or isinstance(error, _BROKEN)):
                raise StartupError(
                    f"the model cannot answer a row made from its own metadata: "
                    f"{type(error).__name__}: {error}"
                ) from error
        if len(alone) > 1:
            if same_in_company(self._answer, rows, alone):
                return True
            cause = "A row's result depends on the rows beside it"
        elif not own_code:
            return True
        else:
            cause = "The model answers no made-up rows, so batches could not be tried (an example may help)"
        log.warning("%s: rows run one by one, which is slower.", cause)
        return False

    def _answer(self, rows: Any) -> dict[str, Any]:
        return self._predict(as_trained(rows, self._input.casts) if self._input.casts else rows)

    def _predict(self, rows: Any) -> dict[str, Any]:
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


def _described(loaded: Any) -> Described:
    saved = loaded if isinstance(loaded, Described) else Described(loaded)
    return saved._replace(estimator=as_estimator(saved.estimator))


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
    if missing in ("sklearn", "xgboost", "lightgbm", "catboost"):
        return MissingExtra(path.name, missing)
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
    if (
        method == "predict"
        and getattr(result, "ndim", 1) == 2
        and hasattr(result, "columns")
        and result.shape[1] > 1
    ):
        return result.to_dict("records")
    return result.to_numpy() if hasattr(result, "to_numpy") else result
