"""Which exception means what."""

from __future__ import annotations

import traceback
from pathlib import Path

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Fault, Trouble
from carpool.handlers.errors import BadResult, MissingExtra, NotAcceptable, TooLarge, UnsupportedMedia

from ..errors import StageError

MAX_ERROR_CHARS = 4000

_CALLERS_FAULT = (ValueError, TypeError, AssertionError)
_OUT_OF_MEMORY = ("out of memory", "failed to allocate memory", "can't allocate memory", "_alloc_failed")
_STATUS_OF_CAUSE = {Cause.MODEL: 500, Cause.UPSTREAM: 502, Cause.REFUSED: 503, Cause.EXPIRED: 504}
_STATUS_OF_ERROR = {UnsupportedMedia: 415, NotAcceptable: 406, TooLarge: 413, MissingExtra: 415}
# Our own code that stands between the worker's loop and the user's.
_RUNNING_FOLDERS = {str(Path(__file__).parents[1] / folder) for folder in ("worker", "model")}


def failure_from(error: BaseException) -> Failure:
    """For an exception that belongs to one request. Bad input keeps its status as the detail."""
    if isinstance(error, (*_CALLERS_FAULT, MissingExtra)):
        return Failure(Cause.BAD_INPUT, _text(error), _STATUS_OF_ERROR.get(type(error), 400))
    return model_failure(error)


def model_failure(error: BaseException) -> Failure:
    """A 500. Its cause is for the log alone."""
    if isinstance(error, BadResult):
        return Failure(Cause.MODEL, "the model gave an unusable result", f"BadResult: {_text(error)}")
    return Failure(Cause.MODEL, "the model failed", format_error(error))


def fault_from(error: BaseException) -> Fault:
    """For an exception from a whole call."""
    if isinstance(error, StageError):
        status = 500 if error.status == 404 else error.status  # The caller's own route was right.
        return Fault(Trouble.ERROR, Failure(error.cause, str(error), status, error.retry_after))
    if is_out_of_memory(error):
        return Fault(
            Trouble.TOO_LARGE, Failure(Cause.MODEL, "the model ran out of memory", format_error(error))
        )
    return Fault(
        Trouble.ERROR, model_failure(error) if isinstance(error, ImportError) else failure_from(error)
    )


def is_out_of_memory(error: BaseException) -> bool:
    # Known by name and text, so that no framework has to be imported to ask.
    if isinstance(error, MemoryError) or type(error).__name__ in (
        "OutOfMemoryError",
        "ResourceExhaustedError",
    ):
        return True
    text = _text(error).lower()
    if text.startswith("resource_exhausted:") and isinstance(error, ValueError | RuntimeError):  # JAX's.
        return True
    return not isinstance(error, (*_CALLERS_FAULT, LookupError)) and any(s in text for s in _OUT_OF_MEMORY)


def status_of(failure: Failure) -> int:
    return failure.detail if type(failure.detail) is int else _STATUS_OF_CAUSE.get(failure.cause, 400)


def format_error(error: BaseException) -> str:
    """The traceback, from the first frame that is the user's."""
    frames = error.__traceback__
    while (
        frames and frames.tb_next and str(Path(frames.tb_frame.f_code.co_filename).parent) in _RUNNING_FOLDERS
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()


def _text(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = ""
    return text[:MAX_ERROR_CHARS].encode(errors="backslashreplace").decode() or type(error).__name__
