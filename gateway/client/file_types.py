"""The content type that a file's name implies. Images and audio need none: they are known by content."""

from carpool.handlers import media_types


def type_of_file(name: str) -> str:
    """Empty if the name does not tell."""
    if name.lower().endswith(".txt"):
        return media_types.TEXT
    return media_types.of_file(name) if "." in name else ""
