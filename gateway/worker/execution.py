"""One batch's way through the worker: join, model, split."""

from __future__ import annotations

import asyncio
import inspect
import logging
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import closing
from functools import partial
from typing import Any

from msgspec import Struct, structs

from carpool.batching.worker import Fault, Trouble
from carpool.handlers.batch import BatchHandler, Joined
from carpool.handlers.errors import BadResult
from carpool.handlers.forms import ReplyForm

from ..errors import StartupError
from ..model.context import Context
from ..model.parameters import typed_parameters
from ..model.response_metadata import (
    KnowsDevice,
    WarnedForm,
    add_warnings,
    checked_headers,
    listening,
    messages,
)
from ..model.signature import read_signature
from ..model.streaming import Link, Progress
from ..model.token_stream import Ahead, SendsAhead, TokensForm
from .failures import failure_from, fault_from, is_out_of_memory, model_failure
from .generation import Generation, Member


class Extra(Struct, gc=False):
    parameters: str  # Equal throughout a batch, since they are part of its key.
    context: Context | None
    streams: bool = False


# Data, rows, whether it is a single item, the form wanted, and what few requests have.
Payload = tuple[Any, int, bool, ReplyForm, Extra | None]


class Answers(Struct):
    results: list[Any]  # For each payload: its result, a `WithHeaders` or a `Failure`.
    rows: int


class Chunk(Struct):
    result: Any  # Perhaps a `WithHeaders`.
    rows: int  # In the call that made it.


class WithHeaders(Struct):
    result: Any
    headers: dict[str, str]


class Executor:
    """A loaded model. `run` raises nothing: whatever goes wrong is in what it returns."""

    def __init__(self, definition: Any, init: Mapping[str, Any]) -> None:
        self._loop = asyncio.Runner()
        self._model = self._instantiate(definition, init)
        self.signature, annotations = read_signature(self._model)
        self._parameter_types = annotations.parameters
        self._handler = BatchHandler(self.signature.inputs, annotations.inputs)
        self._compute_type = self._model.compute_type if isinstance(self._model, KnowsDevice) else None
        # Of the call in hand.
        self._contexts: dict[int, Context] = {}  # By payload.
        self._logged: list[logging.LogRecord] | None = None

    def run(self, payloads: list[Payload], link: Link) -> Answers | Fault:
        if len(payloads) > 1 or type(payloads[0][3]) is not WarnedForm:
            return self._run(payloads, link)
        # With one request in the call, what is logged can be about no other.
        self._logged = []
        try:
            with listening(self._logged):
                return self._run(payloads, link)
        finally:
            self._logged = None

    def _run(self, payloads: list[Payload], link: Link) -> Answers | Fault:
        extra = payloads[0][4]
        keywords: dict[str, Any] = {}
        if extra is not None and extra.parameters:
            try:
                keywords = typed_parameters(extra.parameters, self._parameter_types)
            except Exception as error:
                return Answers([failure_from(error)] * len(payloads), 0)
        try:
            joined = self._handler.join(payloads)
            if not joined.rows:
                return Answers([failure_from(joined.rejected[i]) for i in range(len(payloads))], 0)
            if self.signature.context is not None:
                keywords[self.signature.context] = self._new_contexts(payloads, joined)
            if isinstance(self._model, SendsAhead):
                self._model.ahead = _ahead(payloads, joined, link)
            result = self._model(*joined.args, **keywords)
            if inspect.isawaitable(result):
                result = self._loop.run(self._awaited(result))
            if self.signature.streams:
                return self._generate(payloads, joined, result, link)
        except BaseException as error:  # Even sys.exit() in a model fails only its call.
            return fault_from(error)
        try:
            return Answers(self._split(payloads, joined, result), joined.rows)
        except Exception as error:
            return (
                fault_from(error) if is_out_of_memory(error) else Fault(Trouble.ERROR, model_failure(error))
            )

    def _generate(self, payloads: list[Payload], joined: Joined, generator: Any, link: Link) -> Answers:
        members, start = [], 0
        for index in joined.kept:
            _, rows, _, _, extra = payloads[index]
            members.append(Member(index, range(start, start + rows), extra is not None and extra.streams))
            start += rows
        if joined.rejected:
            link.report(Progress([], [(i, failure_from(error)) for i, error in joined.rejected.items()], 0))
        generation = Generation(members, joined.rows, partial(self._split, payloads, joined))
        with closing(self._steps(generator) if inspect.isasyncgen(generator) else generator) as steps:
            endings = generation.run(steps, link)
        return Answers([endings.get(index) for index in range(len(payloads))], joined.rows)

    def _steps(self, generator: AsyncGenerator[Any, Any]) -> Generator[Any, None, None]:
        end = object()
        try:
            while (step := self._loop.run(self._awaited(anext(generator, end)))) is not end:
                yield step
        finally:
            self._loop.run(self._awaited(generator.aclose()))

    def _split(self, payloads: list[Payload], joined: Joined, result: Any) -> list[Any]:
        results = self._handler.split(joined, result)
        if self.signature.context is not None or self._logged or self._compute_type:
            results = [self._with_remarks(one, at, payloads[at][3]) for at, one in enumerate(results)]
        return [failure_from(one) if isinstance(one, BaseException) else one for one in results]

    def _new_contexts(self, payloads: list[Payload], joined: Joined) -> list[Context]:
        """One for each row. They are copies, since on a thread pieces and re-runs would share an object."""
        self._contexts, by_row = {}, []
        for index in joined.kept:
            _, rows, _, _, extra = payloads[index]
            assert extra is not None and extra.context is not None
            context = self._contexts[index] = structs.replace(extra.context, response_headers={}, warnings=[])
            by_row += [context] * rows
        return by_row

    def _with_remarks(self, result: Any, index: int, form: ReplyForm) -> Any:
        if isinstance(result, BaseException):
            return result
        context = self._contexts.get(index)
        try:
            headers = (
                checked_headers(context.response_headers) if context and context.response_headers else {}
            )
        except BadResult as error:
            return error
        if type(form) is WarnedForm:
            if self._compute_type:
                headers["x-compute-type"] = self._compute_type
            add_warnings(headers, [*messages(self._logged or ()), *(context.warnings if context else ())])
        return WithHeaders(result, headers) if headers else result

    async def _awaited(self, result: Any) -> Any:
        if self._logged is None:
            return await result
        with listening(self._logged):  # The loop has context variables of its own.
            return await result

    def _instantiate(self, definition: Any, init: Mapping[str, Any]) -> Any:
        if not inspect.isclass(definition):
            if init:
                raise StartupError(f"init gives {', '.join(init)}, but only a class takes init")
            return definition
        if not any("__call__" in vars(base) for base in definition.__mro__):
            raise StartupError(f"class {definition.__name__} needs a __call__ method that takes the batch")
        if not inspect.iscoroutinefunction(definition.__call__):
            return definition(**init)

        async def construct() -> Any:  # Sessions and locks made in __init__ need the running loop.
            return definition(**init)

        return self._loop.run(construct())


def _ahead(payloads: list[Payload], joined: Joined, link: Link) -> Ahead | None:
    listeners, row = {}, 0
    for index in joined.kept:
        if type(payloads[index][3]) is TokensForm:
            listeners[row] = index
        row += payloads[index][1]
    return Ahead(link, listeners, joined.rows) if listeners else None
