"""One request's way from a protocol, through a model's queue, and back."""

from __future__ import annotations

import asyncio
import logging
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Struct, structs

from carpool.batching.ticket import Cause, Failure, Parts, Ticket, Timing
from carpool.handlers.batch import rejoin
from carpool.handlers.contract import Decoded
from carpool.handlers.errors import TooLarge
from carpool.handlers.forms import ReplyForm

from ..errors import Failed
from ..logs import Throttle
from ..model.context import Context, SequenceStep
from ..model.response_metadata import checked_warnings, merge_headers
from ..wire.http import Headers
from ..worker.failures import failure_from, status_of
from ..worker.messages import CallOptions, Payload, WithMetadata
from .served import ServedModel

CALLER_LEFT = 499

_throttle = Throttle()


class RequestOptions(Struct, frozen=True, gc=False):
    """What a caller says about a request, apart from its input."""

    id: str | None = None
    timeout: float | None = None  # Seconds. It can only shorten the model's own.
    priority: int = 0
    sequence: SequenceStep | None = None
    headers: Headers = {}
    query: str = ""
    path: str = ""  # Empty if the request did not come by HTTP.
    client: str | None = None  # Its address, if that is logged.


class Inference(Struct, gc=False):
    """A parsed request, whatever its protocol."""

    model: ServedModel
    decoded: Decoded
    form: ReplyForm
    options: RequestOptions
    parameters: str = ""  # From `model.parameters.encode`.
    streams: bool = False  # Send each chunk as it is made. Otherwise a generator's chunks are gathered.
    state: Any = None  # What the protocol needs in order to render the result.
    warnings: Sequence[str] = ()  # The model's, once it has answered, if `form.metadata` asked.


class Job(Ticket, eq=False):
    """Subclasses say where the answer goes, in `deliver` and `deliver_error`."""

    inference: Inference = None  # type: ignore[assignment]
    receiver: Any = None  # The subclass's own. None once the request has ended.

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        """Send the result on. If this raises, it has sent nothing, and the caller gets the error."""
        raise NotImplementedError

    def deliver_error(self, status: int, failure: Failure) -> None:
        raise NotImplementedError

    def succeed(self, result: Any, timing: Timing) -> None:
        model, headers = self.inference.model, None
        if type(result) is not bytes:
            if type(result) is Parts:
                task = asyncio.create_task(self._rejoin(result.results, timing))
                model.finishing.add(task)
                task.add_done_callback(model.finishing.discard)
                return
            if type(result) is WithMetadata:
                self.inference.warnings = result.warnings
                result, headers = result.result, result.headers
        try:
            self.deliver(result, timing, headers)
        except Exception as error:
            self.fail(error.failure if isinstance(error, Failed) else failure_from(error))
            return
        meter = model.meter
        meter.latency.fresh.append(timing.ended - self.arrival)
        meter.queue_time.fresh.append(timing.started - self.arrival)
        if model.watchers:
            self._tell_watchers(200, timing)
        self.receiver = None

    def fail(self, failure: Failure) -> None:
        status = status_of(failure)
        if failure.cause is Cause.MODEL:
            _give_id(self.inference)
        self.deliver_error(status, for_caller(failure, self.inference.model.name, self.inference.options.id))
        self._end_with(status)

    def cancel(self) -> None:
        """The caller has left."""
        if self.receiver is not None:
            self.inference.model.batcher.cancel(self)
            self._end_with(CALLER_LEFT)

    def break_off(self, failure: Failure) -> None:
        """Fail a stream that the model is still producing."""
        self.inference.model.batcher.cancel(self)
        self.fail(failure)

    def cut(self, start: int, stop: int) -> Any:
        whole = self.payload
        piece = self.inference.model.decoder.cut(whole.data, start, stop)
        return Payload(piece, stop - start, False, structs.replace(whole.form, part=True), whole.options)

    async def _rejoin(self, results: list[Any], timing: Timing) -> None:
        headers: dict[str, str] = {}
        warnings: list[str] = []
        for index, result in enumerate(results):
            if type(result) is WithMetadata:
                results[index] = result.result
                merge_headers(headers, result.headers)
                warnings += result.warnings
        try:
            whole = await asyncio.to_thread(
                rejoin, results, self.inference.decoded.single, self.inference.form
            )
        except Exception as error:
            whole = error
        if self.receiver is None:
            return
        if isinstance(whole, Exception):
            self.fail(failure_from(whole))
        else:
            self.succeed(WithMetadata(whole, headers, checked_warnings(warnings)), timing)

    def _end_with(self, status: int) -> None:
        self.inference.model.meter.errors[status] += 1
        self._tell_watchers(status, None)
        self.receiver = None

    def _tell_watchers(self, status: int, timing: Timing | None) -> None:
        for watcher in self.inference.model.watchers:
            watcher(self, status, timing)


SomeJob = TypeVar("SomeJob", bound=Job)


def submit(
    kind: type[SomeJob], inference: Inference, arrival: float, nbytes: int, receiver: Any, queued: bool = True
) -> SomeJob:
    """Make a request's job and, if `queued`, queue it. A refusal is delivered before this returns."""
    model, decoded, options = inference.model, inference.decoded, inference.options
    rows, timeout = decoded.rows, options.timeout
    job = kind(
        Payload(decoded.data, rows, decoded.single, inference.form),
        rows,
        decoded.key,
        arrival,
        arrival + (model.timeout if timeout is None or timeout > model.timeout else timeout),
        decoded.nbytes or nbytes,
        decoded.length,
        options.priority,
        inference=inference,
        receiver=receiver,
    )
    if inference.parameters or model.wants_context or inference.streams or options.sequence is not None:
        _add_particulars(job)
    if queued:
        model.batcher.submit(job)
    return job


def _add_particulars(job: Job) -> None:
    inference = job.inference
    model, sequence = inference.model, inference.options.sequence
    if inference.parameters:
        job.key = (inference.parameters, job.key)
    if inference.parameters or model.wants_context or inference.streams:
        context = _context(inference) if model.wants_context else None
        job.payload.options = CallOptions(inference.parameters, context, inference.streams)
    if inference.streams and model.signature.streams:
        job.indivisible = True
        if job.rows > (limit := model.options.max_batch_size):
            raise TooLarge(f"a streamed request may have {limit} rows (max_batch_size), not {job.rows}")
    if sequence is not None:
        job.sequence, job.ends_sequence = sequence.id, sequence.end


class Answer(Struct):
    result: Any
    timing: Timing
    headers: Mapping[str, str]


class AwaitedJob(Job, eq=False):
    """Its receiver is a future."""

    def deliver(self, result: Any, timing: Timing, headers: dict[str, str] | None) -> None:
        if not self.receiver.done():
            self.receiver.set_result(Answer(result, timing, headers or {}))

    def deliver_error(self, status: int, failure: Failure) -> None:
        if not self.receiver.done():
            self.receiver.set_exception(Failed(failure))


async def infer(inference: Inference, arrival: float, nbytes: int = 0) -> Answer:
    """The answer, for callers that have a task of their own. Raises `Failed`."""
    future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
    job = submit(AwaitedJob, inference, arrival, nbytes, future)
    try:
        return await future
    except asyncio.CancelledError:
        job.cancel()
        raise


def for_caller(failure: Failure, model: str, request_id: str | None) -> Failure:
    """Log a fault with its cause. Its caller gets only the id under which to find it."""
    if failure.cause is not Cause.MODEL:
        return failure
    request_id = request_id or uuid.uuid4().hex
    cause = failure.detail or failure.message
    message = "%s: request %r failed: %s"
    _throttle.log(logging.ERROR, message, model, request_id, cause, model=model, request_id=request_id)
    return structs.replace(failure, message=f"{failure.message} (request id {request_id})")


def _give_id(inference: Inference) -> None:
    """So that the model, the log and the caller know the request by one name."""
    if inference.options.id is None:
        inference.options = structs.replace(inference.options, id=uuid.uuid4().hex)


def _context(inference: Inference) -> Context:
    _give_id(inference)
    options = inference.options
    names = (name.lower() for name in inference.model.options.headers)
    headers = {name: value for name in names if (value := options.headers.get(name)) is not None}
    return Context(id=str(options.id), headers=headers, sequence=options.sequence)
