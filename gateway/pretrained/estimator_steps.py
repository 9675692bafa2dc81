"""Reads the types of an estimator's columns from its fitted steps, and by trying those that are unknown."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .booster_columns import booster_kinds, feature_names, library_of
from .column_kinds import DAY, DIGITS, NUMBER, TEXT, WHOLE, Kind, Kinds, as_trained, made_up, of_categories

_MAX_TRIED_COLUMNS = 200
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


def first_step(step: Any) -> Any:
    """The estimator that decides what the input must be."""
    if hasattr(step, "best_estimator_"):
        return first_step(step.best_estimator_)
    if calibrated := getattr(step, "calibrated_classifiers_", None):
        return first_step(calibrated[0].estimator)
    if is_sklearn(step, "FeatureUnion"):
        return first_step(step.transformer_list[0][1])
    if not isinstance(getattr(step, "steps", None), list):
        return step
    for _, inner in step.steps:
        # An imputer that keeps every column hands the question on to the next step.
        fills = is_sklearn(inner, "SimpleImputer") and inner.strategy in ("most_frequent", "constant")
        if inner not in (None, "passthrough") and not fills:
            return first_step(inner)
    return step


def column_kinds(step: Any, names: list[str], declared: Mapping[str, Any]) -> Kinds:
    step = getattr(step, "best_estimator_", step)
    first = first_step(step)
    later = _steps_after(step, first)
    if hasattr(first, "transformers_"):
        return _of_branches(first, later, names, declared)
    if (found := booster_kinds(first, names, declared)) is not None:
        return found
    categories = getattr(first, "categories_", ())
    if len(categories) == len(names):
        kinds = zip(names, map(of_categories, categories), strict=True)
        return {name: kind for name, kind in kinds if kind}
    if reads_text(first):
        return dict.fromkeys(names, TEXT._replace(values=sample_texts(first)))
    if reads_numbers(first):
        return dict.fromkeys(names, NUMBER)
    return _through(first, later, names, declared) if later is not None else {}


def _steps_after(pipeline: Any, first: Any) -> Any:
    steps = [inner for _, inner in getattr(pipeline, "steps", ())]
    place = next((place for place, inner in enumerate(steps[:-1]) if inner is first), None)
    return None if place is None else pipeline[place + 1 :]


def _of_branches(step: Any, later: Any, names: list[str], declared: Mapping[str, Any]) -> Kinds:
    claims: dict[str, list[Kind]] = {}
    for branch, inner, selection in step.transformers_:
        chosen = _selected(selection, names)
        if inner == "drop":
            continue
        if inner == "passthrough" or (is_sklearn(inner, "FunctionTransformer") and inner.func is None):
            passed = {} if later is None else column_kinds(later, names_of(later) or [], declared)
            found = {name: passed.get(name) or passed.get(f"{branch}__{name}") for name in chosen}
        else:
            found = dict(column_kinds(inner, chosen, declared))
        for name, kind in found.items():
            claims.setdefault(name, []).extend([kind] if kind else [])
    unread = {name: Kind(object, NUMBER.values) for name in names if name not in claims}
    return unread | {
        name: max(kinds, key=lambda kind: kind.listed)
        for name, kinds in claims.items()
        if len({repr(kind.type) for kind in kinds}) == 1
    }


def _through(unknown: Any, later: Any, names: list[str], declared: Mapping[str, Any]) -> Kinds:
    """The categories and texts of later steps, for columns that are seen to reach them unchanged."""
    named = names_of(later)
    if named is None and getattr(first_step(later), "n_features_in_", len(names)) != len(names):
        return {}
    found = column_kinds(later, named or names, declared)
    hoped = {
        name: kind._replace(type=int) if kind.type is float and type(kind.values[0]) is int else kind
        for name, kind in found.items()
        if name in names and (kind.listed or kind.type is not float)
    }

    def passes(name: str, kinds: Kinds, expected: Any) -> bool:
        try:
            result = unknown.transform(as_trained(made_up(kinds, len(expected)), kinds))
            column = (
                result[name] if named else np.asarray(result).reshape(len(expected), -1)[:, names.index(name)]
            )
            return list(column) == list(expected)
        except Exception:
            return False

    kinds = answered(unknown.transform, hoped, names) or {}
    kept = {name: kind for name, kind in hoped.items() if passes(name, kinds, kind.values[:8])}
    for name, kind in kept.items():
        if kind.type is str and all(value.isdecimal() for value in kind.values[:8]):
            numbers = Kind(object, [int(value) for value in kind.values[:8]])
            if passes(name, kinds | {name: numbers}, kind.values[:8]):  # The step makes text of numbers.
                kept[name] = kind._replace(type=object)
    return kept


def answered(call: Callable[[Any], Any], known: Kinds, names: list[str]) -> Kinds | None:
    """Kinds for all columns, with which `call` takes a row."""
    unknown = [name for name in names if name not in known]
    fillers = (NUMBER, WHOLE, DIGITS, TEXT, DAY)
    tries = [dict.fromkeys(unknown, filler) for filler in fillers]
    tries += [tries[0] | {name: filler} for name in unknown[:50] for filler in (TEXT, DAY)]
    merged = ({name: known.get(name) or filled[name] for name in names} for filled in tries)
    return next((kinds for kinds in merged if _takes(call, kinds)), None)


def tried_kinds(call: Callable[[Any], Any], working: Kinds, unknown: list[str]) -> Kinds:
    """The columns that take only numbers, or only text."""
    found = {}
    for name in unknown[:_MAX_TRIED_COLUMNS]:
        numbers = [kind for kind in (NUMBER, WHOLE) if _takes(call, working | {name: kind})]
        texts = [kind for kind in (TEXT, DAY) if _takes(call, working | {name: kind})]
        if not numbers and not texts and _takes(call, working | {name: DIGITS}):
            texts = [DIGITS]
        if bool(numbers) != bool(texts):
            found[name] = (numbers or texts)[0]
    return found


def _takes(call: Callable[[Any], Any], kinds: Kinds) -> bool:
    try:
        call(as_trained(made_up(kinds), kinds))
    except Exception:  # A step can raise anything.
        return False
    return True


def names_of(estimator: Any) -> list[str] | None:
    first = first_step(estimator)
    return feature_names(first) if library_of(first) else feature_names(estimator) or feature_names(first)


def sample_texts(vectorizer: Any) -> list[str]:
    return [*map(str, list(getattr(vectorizer, "vocabulary_", ()))[:3]), *TEXT.values]


def has_own_code(step: Any) -> bool:
    """Whether some step is its author's, and so may refuse a row for reasons that no metadata tells."""
    step = getattr(step, "best_estimator_", step)
    if is_sklearn(step, "FunctionTransformer"):
        return step.func is not None
    if not is_sklearn(step):
        return not (step is None or isinstance(step, str) or library_of(step))
    parts = [
        part[1] for name in ("steps", "transformers_", "transformer_list") for part in getattr(step, name, ())
    ]
    inner = [getattr(step, name, None) for name in ("estimator", "regressor")]
    return any(map(has_own_code, [*parts, *inner]))


def _selected(selection: Any, names: list[str]) -> list[str]:
    if isinstance(selection, slice):
        by_position = not isinstance(selection.start, str) and not isinstance(selection.stop, str)
        return names[selection] if by_position else []
    keys = np.atleast_1d(selection)
    chosen = np.array(names, object)[keys] if keys.dtype.kind in "biu" else keys
    return [str(name) for name in chosen]


def reads_text(step: Any) -> bool:
    return hasattr(step, "build_analyzer")


def reads_numbers(step: Any) -> bool:
    averages = is_sklearn(step, "SimpleImputer") and step.strategy in ("mean", "median")
    return averages or type(step).__module__.startswith(_NUMERIC_MODULES)
