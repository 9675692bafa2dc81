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


class ClientError(Exception):
    """A request was refused, failed or got no answer.

    `status` is the HTTP status, or None if there was no reply.
    `retry_after` is the server's advice, in seconds.
    """

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class StageError(ClientError):
    """A `carpool.call` failed. Unless the pipeline catches this, its own caller gets the failure."""

    def __init__(self, model: str, failure: Failure) -> None:
        super().__init__(f"stage {model[:100]!r}: {failure.message}", failure.detail, failure.retry_after)
        self.cause = failure.cause
