"""The kinds of saved model that are served with no code, and how each is known."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from ..errors import StartupError


class Format(Struct, frozen=True):
    name: str
    suffixes: tuple[str, ...]
    # "module:Class" in `pretrained/`, made with the path and `init`. If some of its options come from the
    # file, it has `read(path, init)`, which returns what it is made with instead, and those options.
    served_by: str
    # For a suffix that other files have too. The front calls it, so it runs nothing that the file holds.
    has_content: Callable[[Path], bool] | None = None


FORMATS = (
    Format("ONNX", (".onnx",), "onnx_file:OnnxModel"),
    Format("joblib", (".joblib", ".pkl"), "joblib_file:Estimator"),
)
SUFFIXES = tuple(dict.fromkeys(suffix for known in FORMATS for suffix in known.suffixes))


def format_of(path: Path) -> Format | None:
    """The first that fits this file's extension and content."""
    try:
        for known in FORMATS:
            if path.suffix.lower() in known.suffixes and (not known.has_content or known.has_content(path)):
                return known
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    return None


def required_format(path: Path) -> Format:
    if found := format_of(path):
        return found
    if expected := [known.name for known in FORMATS if path.suffix.lower() in known.suffixes]:
        cause = f"it holds no {' or '.join(expected)} model"
    else:
        cause = f"only {', '.join(SUFFIXES)} files are served as they are"
    raise StartupError(
        f"cannot serve {path.name!r}: {cause}. "
        "Load it in a Python file, in the __init__ of a class with @carpool.model"
    )
