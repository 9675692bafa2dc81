"""The content type that a file's name implies. Images and audio need none: they are known by content."""

from carpool.handlers import media_types

_BY_SUFFIX = {
    "json": media_types.JSON,
    "jsonl": media_types.JSON_LINES,
    "ndjson": media_types.JSON_LINES,
    "msgpack": media_types.MSGPACK,
    "txt": media_types.TEXT,
    "csv": media_types.CSV,
    "tsv": media_types.TSV,
    "npy": media_types.NPY,
    "npz": media_types.NPZ,
    "arrow": media_types.ARROW_FILE,
    "feather": media_types.ARROW_FILE,
    "parquet": media_types.PARQUET,
}


def type_of_file(name: str) -> str:
    """Empty if the name does not tell."""
    return _BY_SUFFIX.get(name.rpartition(".")[2].lower(), "") if "." in name else ""
