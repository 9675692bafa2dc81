"""Serves the files of XGBoost, LightGBM and CatBoost as the estimators that they were saved from."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from carpool.handlers.errors import MissingExtra

from ..errors import StartupError
from .joblib_file import Estimator


class XGBoostModel(Estimator):
    """An XGBoost model. Each output is named after the method that gives it."""

    @staticmethod
    def load(path: Path, init: Mapping[str, Any]) -> Any:
        # Given a path, it goes by the extension; given bytes, by their content.
        return _read(
            path, "xgboost", lambda library: library.Booster(model_file=bytearray(path.read_bytes()))
        )


class LightGBMModel(Estimator):
    """A LightGBM model. Each output is named after the method that gives it."""

    @staticmethod
    def load(path: Path, init: Mapping[str, Any]) -> Any:
        # Its parser finds each tree by a count of bytes, and aborts the process if that is wrong.
        text = path.read_text("utf-8", "replace")
        if "\npandas_categorical:" not in text and "\nend of parameters" not in text:
            raise StartupError(f"cannot load {path.name}: the file is cut short")
        return _read(path, "lightgbm", lambda library: library.Booster(model_str=text))


class CatBoostModel(Estimator):
    """A CatBoost model. Each output is named after the method that gives it."""

    @staticmethod
    def load(path: Path, init: Mapping[str, Any]) -> Any:
        def read(library: Any) -> Any:
            plain = library.CatBoost().load_model(str(path))
            return library.CatBoostClassifier().load_model(str(path)) if len(plain.classes_) else plain

        return _read(path, "catboost", read)


def _read(path: Path, package: str, read: Callable[[Any], Any]) -> Any:
    try:
        library = importlib.import_module(package)
    except ImportError:
        raise MissingExtra(path.name, package) from None
    try:
        return read(library)
    except Exception as error:  # Each has errors of its own.
        cause = str(error).partition("Stack trace")[0].strip()[:300]
        raise StartupError(f"{package} cannot load {path.name}: {cause}") from None
