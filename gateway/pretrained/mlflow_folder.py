"""Serves the folder that MLflow saves a model in."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from carpool.handlers.errors import MissingExtra

from ..errors import StartupError
from .estimator_inputs import Described
from .joblib_file import Estimator

# These are opened as the estimator itself, since the generic wrapper gives no probabilities.
_FLAVORS = ("sklearn", "xgboost", "lightgbm", "catboost")
_TYPES: dict[str, Any] = {
    "string": str,
    "double": "float64",
    "float": "float32",
    "long": "int64",
    "integer": "int32",
    "boolean": bool,
    "binary": bytes,
    "datetime": datetime,
}


class MLflowModel(Estimator):
    """An MLflow model. Each output is named after the method that gives it."""

    @staticmethod
    def load(path: Path, init: Mapping[str, Any]) -> Any:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # Read when the library loads.
        try:
            models = importlib.import_module("mlflow.models")
        except ImportError:
            raise MissingExtra("An MLflow model", "mlflow") from None
        try:
            about = models.Model.load(str(path))
            flavor = next((name for name in _FLAVORS if name in about.flavors), "pyfunc")
            loaded = importlib.import_module(f"mlflow.{flavor}").load_model(str(path))
        except Exception as error:  # It runs the model's own code.
            raise StartupError(
                f"MLflow cannot load {path.name} ({type(error).__name__}: {error}). "
                f"The packages that it needs are in {path / 'requirements.txt'}"
            ) from error
        schema = about.get_input_schema()
        if schema is None or schema.is_tensor_spec() or not schema.has_input_names():
            shape = schema.inputs[0].shape[1:] if schema and schema.is_tensor_spec() else None
            tensor = (schema.inputs[0].type.name, shape) if shape is not None and flavor == "pyfunc" else None
            return Described(loaded, {}, tensor)
        return Described(loaded, {column.name: _type_of(column, flavor) for column in schema.inputs})


def _type_of(column: Any, flavor: str) -> Any:
    found = _TYPES.get(getattr(column.type, "name", ""), object)
    if column.required or flavor == "pyfunc":
        return found
    return float if found in ("int64", "int32", bool) else found
