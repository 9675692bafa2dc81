"""From the sidecar's queued requests to one upstream request, and from its reply to theirs."""

from __future__ import annotations

from typing import Any

from msgspec import Raw, Struct, structs

from carpool.batching.ticket import Cause, Failure
from carpool.handlers.compression import inflate
from carpool.handlers.contract import InputLimits

from ..errors import Failed
from ..runners.upstream.link import Fields, UpstreamRequest, UpstreamResponse
from ..runners.upstream.replica import Sent
from ..runners.upstream.slots import BatchCodec
from ..runners.upstream.upstream_state import RowMatch
from ..serving.request import Inference
from ..wire import rows
from ..wire.http import JSON, Headers, error_reply, header_lines
from ..wire.rows import Mismatch, Tree
from ..worker.messages import Payload
from .dialects import Dialect
from .headers import NOT_RETURNED, OF_THE_WHOLE_REPLY, end_to_end, forwarded
from .sharing import Extras

_BULKY_BYTES = 4 << 20
_NOT_SHARED = NOT_RETURNED | OF_THE_WHOLE_REPLY


class RouteState:
    """What one route's replies have shown."""

    def __init__(self) -> None:
        self.row_match, self.extras = RowMatch(), Extras()


class Envelope(Struct, frozen=True, gc=False):
    """What a request's head says about its way upstream."""

    dialect: Dialect
    target: str
    headers: Headers
    shared_lines: bytes

    @property
    def own_lines(self) -> bytes:
        """For a call that is this request alone."""
        return header_lines(forwarded(self.headers))


class Part(Struct, gc=False):
    """A request's rows, or some of them. It is the data of a payload."""

    envelope: Envelope
    route_state: RouteState
    tree: Tree
    body: bytes | None  # As it came; None for a piece.
    id: Raw | None = None
    sent: Sent | None = None  # If it had a head start. It then shares no call.
    was_cut: bool = False

    @property
    def model_input(self) -> tuple[str, bytes, Tree]:
        return self.envelope.target, self.envelope.shared_lines, _as_bytes(self.tree)


class Share(Struct, gc=False):
    tree: Tree
    fields: Fields
    rows: int  # In the call.


class Merger(BatchCodec):
    """A request that runs alone goes as it came, and gets the upstream's `UpstreamResponse` as it is."""

    def __init__(self, limits: InputLimits) -> None:
        self._limits = limits

    def row_match(self, payload: Payload) -> RowMatch:
        part: Part = payload.data
        return part.route_state.row_match

    def already_sent(self, payload: Payload) -> Sent | None:
        part: Part = payload.data
        return part.sent if part.sent and part.sent.link else None

    def is_bulky(self, payloads: list[Payload]) -> bool:
        return len(payloads) > 1 and sum([len(p.data.body or b"") for p in payloads]) > _BULKY_BYTES

    def request(self, payloads: list[Payload]) -> UpstreamRequest:
        first: Part = payloads[0].data
        envelope = first.envelope
        if len(payloads) == 1 and first.body is not None:
            return UpstreamRequest("POST", envelope.target, envelope.own_lines, first.body)
        body, fields = envelope.dialect.write_request(rows.join([payload.data.tree for payload in payloads]))
        return UpstreamRequest("POST", envelope.target, envelope.shared_lines + header_lines(fields), body)

    def answers(self, payloads: list[Payload], response: UpstreamResponse) -> list[Any]:
        first: Part = payloads[0].data
        dialect, counts = first.envelope.dialect, [payload.rows for payload in payloads]
        alone, total, plain = len(payloads) == 1 and first.body is not None, sum(counts), response
        try:
            if coding := response.header("content-encoding"):
                plain = UpstreamResponse(200, response.fields, inflate(response.body, coding, self._limits))
            tree = dialect.results(plain, total, first.route_state.extras, alone)
        except rows.UNREADABLE as error:
            raise Mismatch(f"the reply cannot be read as results: {error!r:.200}") from None
        if alone:
            return [response]
        fields = end_to_end(response.fields, _NOT_SHARED)
        shares = dialect.shares(tree, [payload.data.tree for payload in payloads], counts)
        return [Share(share, fields, total) for share in shares]

    def unsliced(self, payload: Payload, response: UpstreamResponse, mismatch: Mismatch) -> Any:
        if payload.data.body is None:
            message = "the request had to be split, but the upstream does not give one result for each row"
            return Failure(Cause.UPSTREAM, message, mismatch)
        return response

    def failure(self, response: UpstreamResponse) -> Failure:
        cause = Cause.BAD_INPUT if response.status < 500 else Cause.UPSTREAM
        return Failure(cause, f"the upstream answered {response.status}", response)

    def refusal(self, status: int, retry_after: float) -> Failure:
        message = f"the upstream keeps answering {status}"
        fields = [("content-type", JSON), ("retry-after", str(int(retry_after) + 1))]
        reply = UpstreamResponse(status, fields, error_reply(status, message).body)
        return Failure(Cause.REFUSED, message, reply, retry_after)


def _as_bytes(tree: Tree) -> Tree:
    """An encoder would copy `Raw` values in with nothing between them."""
    if type(tree) is dict:
        return {name: _as_bytes(branch) for name, branch in tree.items()}
    if type(tree) in (list, tuple):
        return list(map(_as_bytes, tree))
    return bytes(tree) if type(tree) is Raw else tree


def cut_part(part: Part, start: int, stop: int) -> Part:
    part.was_cut = True
    if part.sent is not None:
        part.sent.drop()
    return structs.replace(part, tree=rows.cut(part.tree, start, stop), body=None)


def rejoin_shares(shares: list[Share], inference: Inference) -> Share:
    try:
        return Share(rows.join([share.tree for share in shares]), shares[-1].fields, shares[-1].rows)
    except rows.UNREADABLE:
        message = "the request had to be split, and the upstream's replies to its parts differ in form"
        raise Failed(Failure(Cause.UPSTREAM, message, Mismatch(message))) from None
