"""From the queued items of a model on another server to one request, and from its reply to theirs."""

from __future__ import annotations

import json
import logging
from typing import Any

from carpool.batching.ticket import Cause, Failure
from carpool.handlers.batch import BatchHandler, Joined
from carpool.handlers.contract import InputLimits
from carpool.handlers.errors import BadResult
from carpool.handlers.inputs import describe_inputs

from ...logs import Quoted, Throttle
from ...wire.http import header_lines
from ...wire.rows import UNREADABLE, Mismatch
from ...worker.failures import MAX_ERROR_CHARS, failure_from
from ...worker.messages import Batch, Payload
from .link import UpstreamRequest, UpstreamResponse
from .slots import BatchCodec
from .translating import ToOpenInference, Translator
from .upstream_state import RowMatch

ITEMS = {"inputs": list}
_CALLERS_FAULTS = (400, 413, 415, 422)
_BULKY_ROWS = 1024
_throttle = Throttle(5)


class ItemCodec(BatchCodec):
    def __init__(
        self, name: str, limits: InputLimits, translator: Translator, route: str, lines: bytes
    ) -> None:
        self._name, self._limits, self._translator, self._route = name, limits, translator, route
        self._lines = lines + b"content-type: application/json\r\n"
        self._handler = BatchHandler(describe_inputs(ITEMS), ITEMS)
        self._row_match = RowMatch()

    def row_match(self, payload: Payload) -> RowMatch:
        return self._row_match

    def is_bulky(self, payloads: list[Payload]) -> bool:
        first = payloads[0].data[0]
        is_tensor = type(first) is list and bool(first) and (len(first) > 256 or type(first[0]) is list)
        return is_tensor or sum([payload.rows for payload in payloads]) > _BULKY_ROWS

    def request(self, payloads: list[Payload]) -> UpstreamRequest:
        options = payloads[0].options
        parameters = json.loads(options.parameters) if options and options.parameters else {}
        body, fields = self._translator.write([item for one in payloads for item in one.data], parameters)
        return UpstreamRequest("POST", self._route, self._lines + header_lines(fields), body)

    def answers(self, payloads: list[Payload], response: UpstreamResponse) -> list[Any]:
        batch = Batch.of(payloads)
        joined = Joined((), sum(batch.rows), range(len(payloads)), {}, batch)
        try:
            result = self._translator.read(self._translator.load(response, self._limits))
            results = self._handler.split(joined, result)
            if isinstance(self._translator, ToOpenInference) and len(result) == 1:
                # Only a caller that speaks in tensors wants a sole output under its name.
                bare = self._handler.split(joined, *result.values())
                results = [
                    named if payload.form.layout == "tensors" else plain
                    for payload, named, plain in zip(payloads, results, bare, strict=True)
                ]
        except (BadResult, *UNREADABLE) as error:
            raise Mismatch(f"the reply cannot be read as results: {error!r:.200}") from None
        return [failure_from(one) if isinstance(one, BaseException) else one for one in results]

    def unsliced(self, payload: Payload, response: UpstreamResponse, mismatch: Mismatch) -> Any:
        return Failure(Cause.UPSTREAM, "the upstream's reply does not have one result for each row")

    def failure(self, response: UpstreamResponse) -> Failure:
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
