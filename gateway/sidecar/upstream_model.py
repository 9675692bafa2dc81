"""A model of `carpool serve` that runs on another server. To every protocol it takes a list of JSON items."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs
from numpy.typing import NDArray

from carpool.batching.ticket import Cause, Failure
from carpool.handlers import jsonio
from carpool.handlers.batch import BatchHandler, Joined
from carpool.handlers.contract import BodyHints, Decoded, Decoder, InputLimits, Reader
from carpool.handlers.errors import BadResult
from carpool.handlers.inputs import describe_inputs

from ..config.settings import Settings
from ..config.targets import Target, check_name
from ..errors import StartupError
from ..logs import Quoted, Throttle
from ..models.execution import Payload
from ..models.failures import MAX_ERROR_CHARS, failure_from
from ..models.launching import Launched, warm_up
from ..models.meter import Meter
from ..models.served import ServedModel, input_limits
from ..models.signature import Signature
from ..server.jobs import header_lines
from .address import Address, parse_address
from .dialects import Dialect, Embeddings, Invocations, Predict
from .lessons import Trust
from .link import Request, Response
from .routes import KNOWN
from .rows import UNREADABLE, Mismatch, outline
from .slots import DEFAULT_WORKERS, Courier, Slots
from .translating import ToEmbeddings, ToInvocations, ToListRoute, ToOpenInference, ToPredict, Translator
from .upstream import Upstream

FIRST_WAIT_SECONDS = 2.0  # After this the server starts without the model, which joins when it can.

_ITEMS = {"inputs": list}
_OF_WORKER_PROCESSES = ("max_workers", "cpus", "gpus", "devices", "headers")
_CALLERS_FAULTS = (400, 413, 415, 422)
_HEADER = re.compile(r"[\w-]+: [ -~]*", re.ASCII)
_BULKY_ROWS = 1024

_throttle = Throttle(5)


class UpstreamInit(Struct, forbid_unknown_fields=True):
    headers: dict[str, str] = {}
    health_path: str | None = None
    model: str | None = None  # What an embeddings server calls it.
    request_field: str | None = None
    response_field: str | None = None


async def launch_upstream(
    target: Target, settings: Settings, meter_for: Callable[[str, str], Meter]
) -> Launched:
    name, limits = check_name(target.name or "upstream"), input_limits(settings.server)
    try:
        addresses, route, dialect = _split_urls(target)
        declared: dict[str, Any] = {"workers": DEFAULT_WORKERS}
        if isinstance(dialect, Embeddings):
            declared["task"] = "feature-extraction"
        options = settings.model_options(target, name, declared)
        for option in target.options.keys() & _OF_WORKER_PROCESSES:
            raise StartupError(f"{option} means nothing for a model on another server")
        init = _read_init(options.init, dialect)
        lines = header_lines(init.headers.items())
        translator = _translator(dialect, route, name, init, lines, limits)
        upstream = Upstream(addresses, options.timeout_ms / 1000, init.health_path, translator.greet)
    except StartupError as error:
        raise StartupError(f"cannot load {name!r}: {error}") from None
    signature = Signature(inputs=describe_inputs(_ITEMS), any_parameter=translator.takes_parameters)
    model = ServedModel(name, options, signature, limits, meter_for(name, str(options.version)))
    model.decoder = _ByOutline(model.decoder)
    courier = _Interpreter(model, translator, route, lines)
    model.workers = _OwnSlots(model, upstream, courier, settings.server.max_body_bytes)
    upstream.start()
    try:
        if await upstream.wait_ready(FIRST_WAIT_SECONDS):
            await warm_up(model)
    except BaseException:
        await model.stop()
        raise
    return Launched(target, [model], set())


def _split_urls(target: Target) -> tuple[list[Address], str, Dialect | None]:
    """Each replica's base, and the route that they share."""
    addresses, routes = [], set()
    for address in map(parse_address, target.upstreams or [target.source]):
        found = ((match.start(), kind) for pattern, kind in KNOWN if (match := pattern.search(address.path)))
        start, dialect = next(found, (0, None))
        routes.add(((address.path[start:] or "/") + (f"?{address.query}" if address.query else ""), dialect))
        addresses.append(structs.replace(address, path=address.path[:start]))
    if len(routes) > 1:
        raise StartupError("its replicas' URLs must all end in the same route")
    return addresses, *routes.pop()


def _read_init(given: Mapping[str, Any], dialect: Dialect | None) -> UpstreamInit:
    try:
        init = msgspec.convert(given, UpstreamInit)
    except msgspec.ValidationError as error:
        raise StartupError(f"init takes {', '.join(UpstreamInit.__struct_fields__)}: {error}") from None
    for name, value in init.headers.items():
        if not _HEADER.fullmatch(f"{name}: {value}"):
            raise StartupError(
                f"init.headers: {name!r} must have a plain name and a value of printable ASCII"
            )
    if init.model is not None and not isinstance(dialect, Embeddings):
        raise StartupError("init.model is only for a /v1/embeddings URL")
    if (init.request_field or init.response_field) and dialect is not None:
        raise StartupError("the URL's protocol sets the fields, so init cannot name them")
    return init


def _translator(
    dialect: Dialect | None, route: str, name: str, init: UpstreamInit, lines: bytes, limits: InputLimits
) -> Translator:
    if dialect is None:
        return ToListRoute(init.request_field, init.response_field)
    if isinstance(dialect, Embeddings):
        return ToEmbeddings(init.model or name)
    if isinstance(dialect, Predict | Invocations):
        return ToPredict() if isinstance(dialect, Predict) else ToInvocations()
    return ToOpenInference(Request("GET", route.partition("?")[0].removesuffix("/infer"), lines), limits)


class _OwnSlots(Slots):
    async def stop(self) -> None:
        await super().stop()
        await self._upstream.stop()


class _Interpreter(Courier):
    def __init__(self, model: ServedModel, translator: Translator, route: str, lines: bytes) -> None:
        self._name, self._limits, self._translator, self._route = model.name, model.limits, translator, route
        self._lines = lines + b"content-type: application/json\r\n"
        self._handler = BatchHandler(model.signature.inputs, _ITEMS)
        self._trust = Trust()

    def trust(self, payload: Payload) -> Trust:
        return self._trust

    def is_bulky(self, payloads: list[Payload]) -> bool:
        first = payloads[0][0][0]
        is_tensor = type(first) is list and bool(first) and (len(first) > 256 or type(first[0]) is list)
        return is_tensor or sum([payload[1] for payload in payloads]) > _BULKY_ROWS

    def request(self, payloads: list[Payload]) -> Request:
        extra = payloads[0][4]
        parameters = json.loads(extra.parameters) if extra and extra.parameters else {}
        body, fields = self._translator.write([item for one in payloads for item in one[0]], parameters)
        return Request("POST", self._route, self._lines + header_lines(fields), body)

    def answers(self, payloads: list[Payload], response: Response) -> list[Any]:
        joined = Joined((), sum([payload[1] for payload in payloads]), range(len(payloads)), {}, payloads)
        try:
            result = self._translator.read(jsonio.loads(response.body, self._limits))
            results = self._handler.split(joined, result)
            if isinstance(self._translator, ToOpenInference) and len(result) == 1:
                # Only a caller that speaks in tensors wants a sole output under its name.
                bare = self._handler.split(joined, *result.values())
                results = [
                    named if payload[3].layout == "tensors" else plain
                    for payload, named, plain in zip(payloads, results, bare, strict=True)
                ]
        except (BadResult, *UNREADABLE) as error:
            raise Mismatch(f"the reply cannot be read as results: {error!r:.200}") from None
        return [failure_from(one) if isinstance(one, BaseException) else one for one in results]

    def unsliced(self, payload: Payload, response: Response, mismatch: Mismatch) -> Any:
        return Failure(Cause.UPSTREAM, "the upstream's reply does not have one result for each row")

    def failure(self, response: Response) -> Failure:
        text = response.body[:MAX_ERROR_CHARS].decode(errors="replace")
        if response.status in _CALLERS_FAULTS:
            status = 413 if response.status == 413 else 400
            return Failure(Cause.BAD_INPUT, f"the upstream answered {response.status}: {text}", status)
        _throttle.log(
            logging.ERROR, "%s: the upstream answered %d: %s", self._name, response.status, Quoted(text)
        )
        return Failure(Cause.UPSTREAM, f"the upstream answered {response.status}")

    def refusal(self, status: int, retry_after: float) -> Failure:
        return Failure(Cause.REFUSED, f"the upstream keeps answering {status}", retry_after=retry_after)


class _ByOutline(Decoder):
    """Keeps apart items that the upstream might pad or cast to match each other."""

    def __init__(self, items: Decoder) -> None:
        self._items = items
        self.inline_bytes = items.inline_bytes

    def reader(self, hints: BodyHints) -> Reader:
        read = self._items.reader(hints)
        return lambda body: _keyed(read(body))

    def from_value(self, value: Any, hints: BodyHints) -> Decoded:
        return _keyed(self._items.from_value(value, hints))

    def from_rows(self, rows: list[Any]) -> Decoded:
        return _keyed(self._items.from_rows(rows))

    def from_columns(self, value: Any) -> Decoded:
        return _keyed(self._items.from_columns(value))

    def from_tensors(self, tensors: Mapping[str, NDArray[Any]]) -> Decoded:
        return _keyed(self._items.from_tensors(tensors))

    def cut(self, data: Any, start: int, stop: int) -> Any:
        return self._items.cut(data, start, stop)

    def sample(self) -> tuple[str, Any] | None:
        return None


def _keyed(decoded: Decoded) -> Decoded:
    decoded.key = frozenset(map(outline, decoded.data))
    return decoded
