"""What is wrong with an input or a result."""


class BadInput(ValueError):
    """Raise this, or return it in a row's place, to give the caller a 400 with its text."""


class UnsupportedMedia(BadInput):
    """The body's type is not one that this model can take."""


class NotAcceptable(BadInput):
    """The result cannot be written in the format that the caller asked for."""


class TooLarge(BadInput):
    """The input is over a stated limit, which the text names."""


class NoRows(BadInput):
    """A sound table that is empty. A route that can answer with no rows does so."""


class BadResult(Exception):
    """The model's result cannot be matched to its rows, or cannot be encoded."""


class MissingExtra(ImportError):
    """An optional library is needed."""

    def __init__(self, purpose: str, extra: str) -> None:
        super().__init__(
            f"{purpose} needs Carpool's '{extra}' extra: in its source folder, run pip install '.[{extra}]'"
        )
        self.purpose, self.extra = purpose, extra

    def __reduce__(self) -> tuple[type["MissingExtra"], tuple[str, str]]:
        return MissingExtra, (self.purpose, self.extra)
