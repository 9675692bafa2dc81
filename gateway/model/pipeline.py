"""What a pipeline's annotations mean: it is written for one request, where a model is for a batch."""

from __future__ import annotations

from types import GenericAlias
from typing import Any

from carpool.handlers.annotations import is_array, optional_array, packages_named, unwrap
from carpool.handlers.arrow_frames import takes_arrow

from ..errors import StartupError


def takes_items(inputs: dict[str, Any]) -> bool:
    """Whether it runs once for each item. Otherwise it is given a request's whole array or table."""
    whole = [name for name, annotation in inputs.items() if _holds_rows(annotation)]
    if whole and len(whole) < len(inputs):
        item = next(name for name in inputs if name not in whole)
        raise StartupError(
            f"{whole[0]} holds all of a request's rows and {item} one item, but a pipeline takes only one of "
            f"the two kinds: if {item} is a request parameter, put '*,' before it"
        )
    return not whole


def list_of(annotation: Any) -> Any:
    return GenericAlias(list, (annotation,))


def _holds_rows(annotation: Any) -> bool:
    bare, _ = unwrap(optional_array(annotation) or annotation)
    return is_array(bare) or takes_arrow(bare) or any(m.startswith("pandas") for m in packages_named(bare))
