"""The one error that the clients raise for a request that fails."""


class ClientError(Exception):
    """A request was refused, failed or got no answer.

    `status` is the HTTP status, or None if there was no reply.
    `retry_after` is the server's advice, in seconds.
    """

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
