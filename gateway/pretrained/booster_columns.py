"""The columns of a gradient-boosted model, from its own metadata."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from carpool.handlers.errors import BadInput
from carpool.handlers.tables.schema import CATEGORY, type_name

from ..errors import StartupError
from .column_kinds import NUMBER, TEXT, Kind, Kinds, of_categories


def library_of(step: Any) -> str | None:
    """The booster library that this is a model of."""
    if hasattr(step, "booster_"):
        step = step.booster_
    packages = (base.__module__.partition(".")[0] for base in type(step).__mro__)
    return next((name for name in packages if name in ("xgboost", "lightgbm", "catboost")), None)


def feature_names(step: Any) -> list[str] | None:
    """None if it was trained on an array, for which the libraries make names up."""
    library = library_of(step)
    if library == "lightgbm":
        names = step.booster_.feature_name()
        return None if names == [f"Column_{place}" for place in range(len(names))] else list(names)
    if library == "catboost":
        names = step.feature_names_
        return None if names == [str(place) for place in range(len(names))] else list(names)
    found = getattr(step, "feature_names_in_", None)
    return None if found is None else [str(name) for name in found]


def booster_kinds(step: Any, names: list[str], declared: Mapping[str, Any]) -> Kinds | None:
    """None for any other estimator."""
    found: Mapping[str, Kind | None]
    if hasattr(step, "is_categorical_"):
        found = _histogram(step, names)
    elif library := library_of(step):
        found = {"xgboost": _xgboost, "lightgbm": _lightgbm, "catboost": _catboost}[library](
            step, names, declared
        )
    else:
        return None
    return {name: kind for name in names if (kind := found.get(name, NUMBER))}


def _histogram(step: Any, names: list[str]) -> dict[str, Kind | None]:
    if step.is_categorical_ is None:
        return {}
    chosen = [name for name, is_category in zip(names, step.is_categorical_, strict=True) if is_category]
    lists = step._preprocessor.named_transformers_["encoder"].categories_
    return {name: of_categories(known) for name, known in zip(chosen, lists, strict=True)}


def _xgboost(step: Any, names: list[str], declared: Mapping[str, Any]) -> dict[str, Kind | None]:
    booster = step.get_booster()
    places = [place for place, kind in enumerate(booster.feature_types or ()) if kind == "c"]
    if not places:
        return {}
    # The lists are stored beside the trees, so one round of them is enough.
    sliced = booster[:1].save_raw("json")
    stored = _stored_categories(sliced) or _stored_categories(booster.save_raw("json"))
    found: dict[str, Kind | None] = {}
    for place in places:
        name = names[place]
        if declared.get(name) and type_name(declared[name]).startswith(f"{CATEGORY}["):
            continue
        known = _xgboost_list(stored[place]) if stored else None
        if known is None:
            raise StartupError(
                f"the categories of column {name!r} cannot be read from the model: XGBoost keeps them only "
                "since 3.1, and whole only in ASCII. List them in the order of training, as in "
                f'init = {{ columns = {{ {json.dumps(name)} = ["a", "b"] }} }}'
            )
        found[name] = Kind(known.tolist(), known.tolist(), _with_categories(known), True)
    return found


def _stored_categories(saved: bytes) -> list[Any]:
    trees = json.loads(saved)["learner"]["gradient_booster"]
    return list(trees.get("gbtree", trees)["model"].get("cats", {}).get("enc", ()))


def _xgboost_list(stored: dict[str, Any]) -> Any:
    if "offsets" not in stored:
        return np.array(stored["values"], _XGBOOST_INTEGERS.get(stored["type"]))
    text = bytes(value & 0xFF for value in stored["values"])
    if not text.isascii() or not stored["offsets"]:  # It counts characters, but cuts bytes.
        return None
    return np.array([text[start:stop].decode() for start, stop in pairwise(stored["offsets"])], object)


# It refuses categories of another width than in training.
_XGBOOST_INTEGERS = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"), 9))


def _with_categories(known: Any) -> Any:
    if known.dtype in (object, np.int64):
        return None
    return lambda column: column.cat.rename_categories(known)


def _lightgbm(step: Any, names: list[str], declared: Mapping[str, Any]) -> dict[str, Kind | None]:
    lists = step.booster_.pandas_categorical
    if not lists:
        return {}
    stated = re.search(r"^\[categorical_feature: ([\d,]*)\]", step.booster_.model_to_string(1), re.MULTILINE)
    chosen = [names[place] for place in sorted(map(int, re.findall(r"\d+", stated[1] if stated else "")))]
    if len(chosen) != len(lists):  # An ordered category has a list, and is not among those.
        chosen = [name for name in names if declared.get(name) == CATEGORY]
    if len(chosen) != len(lists):
        raise StartupError(
            f"the model was trained on {len(lists)} category columns, and does not say which. "
            'Name them all, as in init = { columns = { city = "category" } }'
        )
    return {name: of_categories(known, as_category=True) for name, known in zip(chosen, lists, strict=True)}


def _catboost(step: Any, names: list[str], declared: Mapping[str, Any]) -> dict[str, Kind | None]:
    found: dict[str, Kind | None] = {names[place]: TEXT for place in step.get_text_feature_indices()}
    found |= {names[place]: None for place in step.get_embedding_feature_indices()}
    # It hashes a category's text, so 2 and "2" are the same one.
    labels = Kind(object, TEXT.values, _catboost_labels)
    return found | {names[place]: labels for place in step.get_cat_feature_indices()}


def _catboost_labels(column: Any) -> Any:
    for value in column.tolist():
        if not isinstance(value, str | int):
            shown = "a missing value" if value is None or value != value else f"a {type(value).__name__}"
            raise BadInput(f"column {column.name!r}: CatBoost takes text or a whole number, not {shown}")
    return column
