"""`carpool.call` where there is no server: the decorated model runs in this process, on that one request."""

from __future__ import annotations

from functools import cache
from typing import Any

from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Fault
from carpool.handlers.contract import BodyHints, Decoder, InputLimits
from carpool.handlers.errors import BadInput
from carpool.handlers.inputs import decoder_for

from ..config.declared import declared_by_name
from ..model.context import Context
from .calling import decode_stage, form_of
from .concurrent import AsyncExecutor
from .failures import failure_from, status_of
from .loading import options_of
from .messages import Batch, CallOptions, Payload, StageCall, StreamUpdate, ToFront, WithMetadata


class _Endings:
    """Stands for the front. A generator's request may end before its call does."""

    def __init__(self) -> None:
        self.results: list[Any] = []

    def send(self, message: ToFront) -> None:
        assert type(message) is StreamUpdate
        self.results += [result for _, result in message.ended]

    def abandoned(self, call_id: int) -> bool:
        return False


async def run_directly(stage: StageCall, parameters: str) -> Any:
    versions = declared_by_name.get(stage.model, {})
    definition = versions.get(stage.version or max(versions, key=lambda text: (len(text), text), default=""))
    if definition is None:
        wanted = repr(stage.model) + (f" of version {stage.version}" if stage.version else "")
        return Failure(Cause.BAD_INPUT, f"there is no server, and no model {wanted} has been imported", 404)
    result = await _run(definition, stage, parameters)
    if type(result) is Failure:
        cause = f": {result.detail}" if isinstance(result.detail, str) else ""  # It is the tester's to see.
        return Failure(result.cause, result.message + cause, status_of(result))
    return result.result if type(result) is WithMetadata else result


async def _run(definition: Any, stage: StageCall, parameters: str) -> Any:
    executor, decoder = _loaded(definition)
    options = options_of(definition)
    hints = BodyHints(many=options.get("batch_input", False), orient=options.get("orient"))
    try:
        decoded = decode_stage(stage, decoder, executor.signature.inputs, hints)
    except BadInput as error:
        return failure_from(error)
    payload = Payload(
        decoded.data, decoded.rows, decoded.single, form_of(stage), CallOptions(parameters, Context())
    )
    endings = _Endings()
    results = (await executor.run_async(Batch.of([payload]), endings)).results
    return results.failure if isinstance(results, Fault) else [*endings.results, *results][0]


@cache
def _loaded(definition: Any) -> tuple[AsyncExecutor, Decoder]:
    executor = AsyncExecutor(definition, options_of(definition).get("init", {}), 1, is_served=False)
    return executor, decoder_for(executor.signature.inputs, InputLimits())
