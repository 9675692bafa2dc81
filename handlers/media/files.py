"""How files arrive, whatever they hold: raw, in a form, as base64, or inside a tensor."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import jsonio, media_types, memory, multipart, npy
from ..base64_text import decode_base64
from ..contract import BodyHints, Decoded, Decoder, InputLimits, InputSpec, Reader
from ..errors import BadInput, TooLarge, UnsupportedMedia

BINARY = (bytes, bytearray, memoryview)

_DATA_URL = re.compile(rb"\s*data:[^,]{0,256};base64,", re.IGNORECASE)
_ADDRESS = re.compile(rb"\s*[a-zA-Z][a-zA-Z0-9+.-]{1,15}://")
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*["\[{]')
_WRAPPERS = ("inputs", "instances", "data", "file", "files")
_ITEM_OVERHEAD = 256  # What an item holds beside its content, so that swarms of tiny ones count too.


class Budget:
    """What one request may grow to. It is charged before the memory is taken."""

    def __init__(self, limits: InputLimits) -> None:
        self._limit = limits.max_inflated_bytes
        self.spent = 0
        self.pixels = 0

    def spend(self, nbytes: int) -> None:
        self.spent += nbytes
        if self.spent > self._limit:
            raise TooLarge(f"once decoded, the request is over max_inflated_bytes ({self._limit})")
        memory.reserve(2 * nbytes)  # Decoders give it in pieces, which are then joined.


def from_base64(text: str | bytes) -> bytes:
    """A file as base64, bare or in a data URL."""
    memory.reserve(len(text))
    raw = text.encode("ascii", "replace") if isinstance(text, str) else text
    if prefix := _DATA_URL.match(raw):
        raw = raw[prefix.end() :]
    try:
        return decode_base64(raw)
    except ValueError:
        if _ADDRESS.match(raw):
            raise BadInput("URLs are not fetched: send the file itself, raw or as base64") from None
        raise BadInput("the text is not base64: send the file's content, not its name") from None


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text[:300].encode("ascii", "replace")) is not None


def first_leaf(value: Any) -> tuple[Any, int]:
    """The first thing inside nested lists, and how many lists enclose it."""
    depth = 0
    while isinstance(value, list | tuple) and value:
        value, depth = value[0], depth + 1
    return value, depth


def numbers(value: Any, what: str) -> NDArray[Any]:
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError):
        raise BadInput(f"the lists of {what} differ in length") from None
    if array.dtype.kind not in "iuf" or not array.size:
        raise BadInput(f"expected {what} as numbers, at least one")
    return array


class FileDecoder(Decoder):
    """Finds the items of a request. Its data is a list with one entry a row."""

    noun: str  # One item, in messages.
    wanted: str  # What is accepted, in messages.
    keys: tuple[str, ...] = ()  # Under which an object may hold the items.

    def __init__(self, spec: InputSpec, limits: InputLimits) -> None:
        self.name, self.limits = spec.name, limits
        self._wrappers = tuple(dict.fromkeys((spec.name, *self.keys, *_WRAPPERS)))

    @abstractmethod
    def recognises(self, content: bytes) -> bool:
        """Whether these bytes start as a file of this kind does."""

    @abstractmethod
    def open_file(self, content: bytes, budget: Budget) -> Any:
        """One row's data, from a file that `recognises` accepted."""

    @abstractmethod
    def open_object(self, value: Any, budget: Budget) -> Any:
        """One row's data, from numbers or from this kind's own Python object."""

    @abstractmethod
    def is_one(self, shape: Sequence[int]) -> bool:
        """Whether a numeric tensor of this shape can only be one item, sent without a row axis."""

    @abstractmethod
    def package(self, rows: list[Any], single: bool, budget: Budget) -> Decoded: ...

    # The rank of one item's numbers at most, where nothing else says whether a value is one or many.
    item_rank = 1

    def reader(self, hints: BodyHints) -> Reader:
        is_form = media_types.parse_content_type(hints.content_type)[0].startswith("multipart/")

        def read(body: bytes) -> Decoded:
            if is_form and not self.is_bare(body):
                return self._read_form(body, hints.content_type)
            if body.startswith(npy.MAGIC) and not self.recognises(body):
                return self.from_value(npy.read(body, self.limits), hints)
            if not self.recognises(body) and _JSON_START.match(body):
                return self.from_value(jsonio.loads(body, self.limits), hints)
            return self.decode([body], single=True)

        return read

    def is_bare(self, body: bytes) -> bool:
        """Whether a body that claims to be a form is the file itself."""
        return self.recognises(body)

    def from_value(self, value: Any, hints: BodyHints) -> Decoded:
        value = self._unwrap(value)
        if isinstance(value, np.ndarray):
            many = value.ndim > (0 if value.dtype.kind in "OSU" else self.item_rank)
        elif isinstance(value, list | tuple):
            leaf, depth = first_leaf(value)
            many = not isinstance(leaf, int | float) or depth > self.item_rank
        else:
            many = False
        return self.decode(list(value), single=False) if many else self.decode([value], single=True)

    def from_rows(self, rows: list[Any]) -> Decoded:
        return self.decode(rows, single=False)

    def from_columns(self, value: Any) -> Decoded:
        value = self._unwrap(value)
        if isinstance(value, list) and isinstance(first_leaf(value)[0], int | float):
            shape, inner = [], value
            while isinstance(inner, list):
                shape.append(len(inner))
                inner = inner[0]
            value = [value] if self.is_one(shape) else value
        return self.decode(value if isinstance(value, list) else [value], single=False)

    def from_tensors(self, tensors: Mapping[str, NDArray[Any]]) -> Decoded:
        # Some clients send each item as a tensor of its own, numbered in order.
        if len(tensors) != 1 and list(tensors) != [f"input{index}" for index in range(len(tensors))]:
            raise BadInput(f"the model has one input, {self.name!r}, but {len(tensors)} tensors came")
        return self.decode([row for tensor in tensors.values() for row in self.rows_of(tensor)], single=False)

    def rows_of(self, tensor: NDArray[Any]) -> list[Any]:
        one = tensor.ndim == 0 or (tensor.dtype.kind not in "OSU" and self.is_one(tensor.shape))
        if not one and len(tensor) * _ITEM_OVERHEAD > self.limits.max_inflated_bytes:
            Budget(self.limits).spend(len(tensor) * _ITEM_OVERHEAD)
        return [tensor] if one else list(tensor)

    def cut(self, data: Any, start: int, stop: int) -> Any:
        return data[start:stop]

    def decode(self, items: Sequence[Any], single: bool, names: Sequence[str | None] = ()) -> Decoded:
        if not items:
            raise BadInput(f"the request holds no {self.noun}")
        budget = Budget(self.limits)
        budget.spend(len(items) * _ITEM_OVERHEAD)
        rows: list[Any] = []
        try:
            for item in items:
                rows.append(self._open(item, budget))
        except BadInput as error:
            name = names[len(rows)] if names else None
            if len(items) == 1 and not name:
                raise
            where = f"file {name[:100]!r}" if name else f"{self.noun} {len(rows) + 1} of {len(items)}"
            raise type(error)(f"{where}: {error}") from None
        return self.package(rows, single, budget)

    def from_text(self, text: str) -> bytes:
        return from_base64(text)

    def _read_form(self, body: bytes, content_type: str) -> Decoded:
        # A browser sends a file input that was left empty as a part with no name and no content.
        parts = [part for part in multipart.parts(body, content_type) if part.data or part.filename]
        chosen = [part for part in parts if part.filename is not None]
        chosen = chosen or [part for part in parts if part.name in self._wrappers] or parts
        files, names = [part.data for part in chosen], [part.filename for part in chosen]
        return self.decode(files, len(files) == 1, names)

    def _unwrap(self, value: Any) -> Any:
        while isinstance(value, dict) and "b64" not in value and not self.is_object(value):
            found = [key for key in self._wrappers if key in value]
            if len(value) == 1 and found:
                value = value[found[0]]
            elif len(value) == 1 and isinstance(inner := next(iter(value.values())), dict):
                value = inner  # TensorFlow's clients name the input as their graph did.
            else:
                got = ", ".join(repr(str(key)[:40]) for key in list(value)[:5]) or "none"
                raise BadInput(
                    f"expected an object whose only key is {self.name!r} or 'b64'; its keys: {got}"
                )
        return value

    def is_object(self, value: dict[str, Any]) -> bool:
        """Whether this JSON object is itself one item, for `open_object`."""
        return False

    def _open(self, item: Any, budget: Budget) -> Any:
        item = self._unwrap(item)
        if isinstance(item, np.ndarray) and item.dtype.kind in "OSU":
            item = item.tolist()
        while (
            isinstance(item, list)
            and len(item) == 1
            and isinstance(first_leaf(item)[0], (str, dict, *BINARY))
        ):
            item = self._unwrap(item[0])  # A row of a tensor with shape [rows, 1].
        if isinstance(item, dict) and "b64" in item:
            if len(item) != 1 or not isinstance(item["b64"], str):
                raise BadInput('expected {"b64": "..."} with a string and no other key')
            item = from_base64(item["b64"])
        elif isinstance(item, str):
            item = self.from_text(item)
        elif isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim == 1:
            item = item.tobytes()  # A file, a byte to an element.
        if not isinstance(item, BINARY):
            return self.open_object(item, budget)
        return self.open_file(self._content(bytes(item)), budget)

    def _content(self, sent: bytes) -> bytes:
        """The file that these bytes are, or that they spell in base64."""
        if self.recognises(sent):
            return sent
        if not sent:
            raise BadInput(f"it is empty; expected {self.wanted}")
        try:
            content = from_base64(sent)
        except BadInput as error:
            if _ADDRESS.match(sent) or isinstance(error, TooLarge):
                raise
        else:
            if self.recognises(content):
                return content
        raise UnsupportedMedia(f"expected {self.wanted}, raw or as base64, but it starts with {sent[:12]!r}")

    def refusal(self, value: Any) -> BadInput:
        found = "null" if value is None else f"a value of type {type(value).__name__}"
        return BadInput(f"expected {self.wanted}, but got {found}")
