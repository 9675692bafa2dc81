"""The JSON protocols that can be merged: where a request keeps its rows, and a reply its results."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from msgspec import Raw, Struct

from ..runners.upstream.link import Fields, UpstreamResponse
from ..wire import mlflow, openai, rows, tfserving
from ..wire.rows import Mismatch, Tree, is_list, is_object, open_list, open_object, outline, value_of
from .sharing import Extras, result_rows, share_out


class Unmergeable(ValueError):
    """Only the upstream can say what this request means."""


class Reading(Struct, gc=False):
    tree: Tree
    rows: int
    key: Hashable  # Of everything in the body that is not rows, and of the rows' outline.
    length: int = 0  # Of the longest text.
    model: str | None = None  # If the body names it.
    id: Raw | None = None


class Dialect(ABC):
    """`read` and `results` may raise any of `rows.UNREADABLE`."""

    @abstractmethod
    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading: ...

    @abstractmethod
    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        """The reply to `count` rows, as a tree. Raises `Mismatch`."""

    def weigh(self, tree: Tree, count: int) -> int:
        """A request's claim on a batch's totals."""
        return count

    def write_request(self, tree: Tree) -> tuple[bytes, Fields]:
        return rows.write(tree), []

    def write_reply(self, tree: Tree, request_id: Raw | None) -> tuple[bytes, Fields]:
        return rows.write(tree), []

    def shares(self, tree: Tree, asked: Sequence[Tree], counts: Sequence[int]) -> list[Tree]:
        has_totals = type(tree) is dict and "usage" in tree
        return share_out(tree, counts, list(map(self.weigh, asked, counts)) if has_totals else counts)


def _rows_of(raw: Raw, by_column: bool = False) -> Reading:
    """A list of rows, or an object of equally long lists."""
    if is_object(raw):
        columns = {name: _rows_of(field) for name, field in open_object(raw).items()}
        if len(counts := {column.rows for column in columns.values()}) != 1:
            raise Unmergeable
        tree = {name: column.tree for name, column in columns.items()}
        return Reading(tree, counts.pop(), tuple([(name, column.key) for name, column in columns.items()]))
    entries, values = open_list(raw), value_of(raw)
    if not entries:
        raise Unmergeable
    key = frozenset([outline(value, by_column) for value in values])
    return Reading(entries, len(entries), key, max(map(len, values)) if key == {str} else 0)


def _within(fields: dict[str, Raw], name: str, inner: Reading) -> Reading:
    """The request whose field `name` holds the rows. Its other fields are parameters."""
    others = tuple(sorted([(other, bytes(raw)) for other, raw in fields.items() if other != name]))
    inner.tree, inner.key = {**fields, name: inner.tree}, (name, others, inner.key)
    return inner


def _sole(fields: Mapping[str, Raw], choices: Collection[str], parameters: Sequence[str]) -> str:
    (name,) = [name for name in fields if name not in parameters]
    if name not in choices:
        raise Unmergeable
    return name


def _reply(
    response: UpstreamResponse, names: Collection[str], count: int, extras: Extras, alone: bool
) -> Tree:
    fields = open_object(rows.read(response.body))
    if not any(name in fields for name in names):
        raise Mismatch(f"the reply has no field {' or '.join(map(repr, names))}")
    return {
        name: result_rows(raw, count) if name in names else extras.sort(raw, (name,), count, alone)
        for name, raw in fields.items()
    }


class Predict(Dialect):
    """TensorFlow Serving and KServe v1."""

    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        fields = open_object(rows.read(body))
        name = _sole(fields, tfserving.RESULT_KEYS, tfserving.OPTION_KEYS)
        if name == "instances" and not is_list(fields[name]):
            raise Unmergeable
        return _within(fields, name, _rows_of(fields[name]))

    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        return _reply(response, tfserving.RESULT_KEYS.values(), count, extras, alone)


class Invocations(Dialect):
    """MLflow's scoring server."""

    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        fields = open_object(rows.read(body))
        name = _sole(fields, mlflow.INPUT_KEYS, [mlflow.PARAMETERS_KEY])
        if name != "dataframe_split":
            return _within(fields, name, _rows_of(fields[name]))
        frame = open_object(fields[name])
        _sole(frame, ("data",), ("columns", "index"))
        index = _rows_of(frame.pop("index")) if "index" in frame else None
        table = _within(frame, "data", _rows_of(frame["data"], by_column=True))
        if index is not None:
            if index.rows != table.rows:
                raise Unmergeable
            table.tree["index"], table.key = index.tree, (table.key, index.key)
        return _within(fields, name, table)

    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        return _reply(response, [mlflow.RESULT_KEY], count, extras, alone)


class Embeddings(Dialect):
    """OpenAI's."""

    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        fields = open_object(rows.read(body))
        raw = fields[_sole(fields, [openai.INPUT_KEY], openai.OPTION_KEYS)]
        given = value_of(raw)
        single = type(given) is str or (type(given) is list and type(given[0]) is int)
        values, entries = ([given], [raw]) if single else (given, open_list(raw))
        (kind,) = set(map(type, values))
        if kind not in (str, list) or not all(values):
            raise Unmergeable
        model = value_of(fields["model"]) if "model" in fields else None
        inner = Reading(
            entries, len(entries), kind, max(map(len, values)), model if type(model) is str else ""
        )
        return _within(fields, openai.INPUT_KEY, inner)

    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        tree = _reply(response, [openai.RESULT_KEY], count, extras, alone)
        entries = [open_object(entry) for entry in tree[openai.RESULT_KEY]]
        by_index = {value_of(entry["index"]): entry for entry in entries}
        if by_index.keys() != set(range(count)):
            raise Mismatch(f"the reply's indexes are not those of its {count} inputs")
        tree[openai.RESULT_KEY] = [by_index[index] for index in range(count)]
        return tree

    def weigh(self, tree: Tree, count: int) -> int:
        return sum(len(value_of(entry)) for entry in tree[openai.INPUT_KEY])

    def write_reply(self, tree: Tree, request_id: Raw | None) -> tuple[bytes, Fields]:
        data = [{**entry, "index": index} for index, entry in enumerate(tree[openai.RESULT_KEY])]
        return rows.write({**tree, openai.RESULT_KEY: data}), []


class ListRoute(Dialect):
    """Any route that takes a list and gives one. A field that is not named is the only list there is."""

    def __init__(self, request_field: str = "", reply_field: str = "") -> None:
        self._request_field, self._reply_field = request_field, reply_field

    def read(self, body: bytes, headers: Mapping[str, str]) -> Reading:
        raw = rows.read(body)
        if is_list(raw) and not self._request_field:
            return _rows_of(raw)
        fields = open_object(raw)
        (name,) = [self._request_field] if self._request_field else _lists(fields)
        if not is_list(fields[name]) or ("stream" in fields and value_of(fields["stream"])):
            raise Unmergeable
        return _within(fields, name, _rows_of(fields[name]))

    def results(self, response: UpstreamResponse, count: int, extras: Extras, alone: bool) -> Tree:
        names = [self._reply_field]
        if not self._reply_field:
            raw = rows.read(response.body)
            if is_list(raw):
                return result_rows(raw, count)
            names = _lists(fields := open_object(raw))
            if len(names) != 1:
                tree = {name: extras.sort(field, (name,), count, alone) for name, field in fields.items()}
                if not _has_rows(tree):
                    raise Mismatch(f"the reply has no list of {count} results")
                return tree
        return _reply(response, names, count, extras, alone)


def _lists(fields: Mapping[str, Raw]) -> list[str]:
    return [name for name, raw in fields.items() if is_list(raw)]


def _has_rows(tree: Any) -> bool:
    return type(tree) is list or (type(tree) is dict and any(map(_has_rows, tree.values())))
