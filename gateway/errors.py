"""Errors of the gateway itself."""


class StartupError(Exception):
    """A setting or a model keeps the server from starting. The text is all that its user needs."""


class HttpError(Exception):
    """A request is turned away with this status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
