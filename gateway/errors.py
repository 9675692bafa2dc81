"""Errors of the gateway itself."""

from carpool.batching.ticket import Failure


class StartupError(Exception):
    """A setting or a model keeps the server from starting. The text is all that its user needs."""


class HttpError(Exception):
    """A request is turned away with this status."""

    def __init__(self, status: int, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class Failed(Exception):
    """Carries a request's failure through code that returns its result."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure
