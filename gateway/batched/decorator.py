"""`@carpool.batched`: the scheduler inside the user's own program."""

from __future__ import annotations

import asyncio
import functools
import inspect
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from ..config.options import ModelOptions, check_options, unknown
from ..errors import StartupError
from .queue import LocalQueue

Item = TypeVar("Item")
Result = TypeVar("Result")
Owner = TypeVar("Owner")
Returned = TypeVar("Returned")  # By a plain call: the result, or for an async function a coroutine.
Rest = ParamSpec("Rest")

Results = Iterable[Result | Exception]


class BatchedOptions(TypedDict, total=False):
    max_batch_size: int
    target_latency_ms: float
    max_wait_ms: float
    timeout_ms: float
    call_timeout_ms: float
    max_queue: int
    workers: int
    isolate: bool


class Batched(Generic[Item, Rest, Result, Returned]):
    """Takes one item and gives its result. A plain call needs `await` if the function is async."""

    def __init__(self, queue: LocalQueue, owner: tuple[Any, ...] = ()) -> None:
        self._queue, self._owner = queue, owner

    def __call__(self, item: Item, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Returned:
        returned: Any = (self.acall if self._queue.is_async else self.call)(item, *args, **kwargs)
        return returned  # type: ignore[no-any-return]

    def call(self, item: Item, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        """From a thread: blocks until the result is there."""
        if asyncio._get_running_loop() is not None:
            advice = (
                f"this blocks the event loop, so nothing is batched: await {self._queue.name}.acall(item)"
            )
            warnings.warn(advice, RuntimeWarning, stacklevel=2)
        future = self._queue.submit(self._owner, item, args, kwargs, None)
        try:
            result: Result = future.result()
        finally:
            future.cancel()
        return result

    async def acall(self, item: Item, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        """From a coroutine, on any event loop. Cancelling it costs the rest of the batch nothing."""
        future = self._queue.submit(self._owner, item, args, kwargs, asyncio.get_running_loop())
        result: Result = await asyncio.wrap_future(future)
        return result


class BatchedMethod(Batched[Item, Rest, Result, Returned]):
    def __get__(self, instance: object, owner: type | None = None) -> Self:
        return self if instance is None else type(self)(self._queue, (instance,))


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[Concatenate[list[Item], Rest], Awaitable[Results[Result]]], /
    ) -> Batched[Item, Rest, Result, Coroutine[Any, Any, Result]]: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[Concatenate[list[Item], Rest], Results[Result]], /
    ) -> Batched[Item, Rest, Result, Result]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Owner, list[Item], Rest], Awaitable[Results[Result]]], /
    ) -> BatchedMethod[Item, Rest, Result, Coroutine[Any, Any, Result]]: ...
    @overload
    def __call__(
        self, function: Callable[Concatenate[Owner, list[Item], Rest], Results[Result]], /
    ) -> BatchedMethod[Item, Rest, Result, Result]: ...


@overload
def batched(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[list[Item], Rest], Awaitable[Results[Result]]],
    /,
    **options: Unpack[BatchedOptions],
) -> Batched[Item, Rest, Result, Coroutine[Any, Any, Result]]: ...
@overload
def batched(  # type: ignore[overload-overlap]
    function: Callable[Concatenate[list[Item], Rest], Results[Result]], /, **options: Unpack[BatchedOptions]
) -> Batched[Item, Rest, Result, Result]: ...
@overload
def batched(
    function: Callable[Concatenate[Owner, list[Item], Rest], Awaitable[Results[Result]]],
    /,
    **options: Unpack[BatchedOptions],
) -> BatchedMethod[Item, Rest, Result, Coroutine[Any, Any, Result]]: ...
@overload
def batched(
    function: Callable[Concatenate[Owner, list[Item], Rest], Results[Result]],
    /,
    **options: Unpack[BatchedOptions],
) -> BatchedMethod[Item, Rest, Result, Result]: ...
@overload
def batched(**options: Unpack[BatchedOptions]) -> Decorator: ...
def batched(function: Any = None, /, **options: Unpack[BatchedOptions]) -> Any:
    """Turn a function from a list of items to a list of results into one that takes a single item.

    Calls that come together, from any threads and coroutines, run as one. An item that makes the function
    raise costs only its own caller, who gets that exception.
    """
    checked = _checked(options)

    def decorate(function: Any) -> Any:
        if not callable(function) or isinstance(function, staticmethod):
            raise TypeError(
                f"batched takes a function, below @staticmethod, and options by name; got {function!r}"
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("a batched function returns a list of results; it cannot be a generator")
        wrapper: Any = BatchedMethod(LocalQueue(function, checked))
        functools.update_wrapper(wrapper, function, updated=())
        return wrapper

    return decorate if function is None else decorate(function)


def _checked(options: BatchedOptions) -> ModelOptions:
    try:
        for name in options.keys() - BatchedOptions.__optional_keys__:
            raise unknown("option", name, BatchedOptions.__optional_keys__, "batched")
        return ModelOptions(**check_options(options, ModelOptions, "batched"))
    except StartupError as error:
        raise TypeError(str(error)) from None
