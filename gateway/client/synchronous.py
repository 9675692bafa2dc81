"""`carpool.Client`: an `AsyncClient` on a thread of its own, so that it works from any thread or loop."""

from __future__ import annotations

import asyncio
import os
import ssl
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Generator, Iterable, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Self, TypeVar, Unpack

from ..errors import ClientError
from .asynchronous import AsyncClient, Compression, Options

Result = TypeVar("Result")

_END = object()


class Client:
    """Calls a Carpool server. A request that fails raises `carpool.ClientError`."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        compression: Compression | None = None,
        headers: Mapping[str, str] | None = None,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._client = AsyncClient(
            url, api_key=api_key, timeout=timeout, compression=compression, headers=headers, tls=tls
        )
        self._thread: _LoopThread | None = None
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections. A later call opens new ones."""
        with self._lock:
            thread, self._thread = self._thread, None
        if thread is not None:
            self._finalizer()

    def infer(self, model: str, inputs: Any, **options: Unpack[Options]) -> Any:
        """The result for JSON values, arrays, a table or files. Arrays give arrays; tables give tables."""
        return self._run(self._client.infer(model, inputs, **options))

    def infer_many(
        self,
        model: str,
        inputs: Iterable[Any],
        *,
        concurrency: int = 64,
        return_errors: bool = False,
        **options: Unpack[Options],
    ) -> list[Any]:
        """One request for each input, many at once, and their results in order.

        The first failure stops the rest, unless `return_errors` puts each error in its result's place.
        """
        listed = list(inputs)  # Here, since a generator may itself use this client.
        return self._run(
            self._client.infer_many(
                model, listed, concurrency=concurrency, return_errors=return_errors, **options
            )
        )

    def stream(self, model: str, inputs: Any, **options: Unpack[Options]) -> Generator[Any, None, None]:
        """Each chunk as a JSON value, as the model yields it. Closing the generator ends the request."""
        chunks, thread = self._client.stream(model, inputs, **options), self._started()

        async def following() -> Any:  # A generator belongs to the loop on which it is first advanced.
            return await anext(chunks, _END)

        try:
            while (chunk := thread.run(following())) is not _END:
                yield chunk
        finally:
            thread.close_soon(chunks)

    def metadata(self, model: str | None = None, version: str | int | None = None) -> dict[str, Any]:
        """A model's versions, inputs and outputs; with no model, the server's version and extensions."""
        return self._run(self._client.metadata(model, version))

    def extensions(self) -> list[str]:
        return self._run(self._client.extensions())

    def models(self) -> list[dict[str, str]]:
        """The name, version, state and reason of every model, loaded or not."""
        return self._run(self._client.models())

    def load(
        self,
        model: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Load or reload a model, however long that takes. `files` are named as in "1/model.onnx"."""
        self._run(self._client.load(model, parameters, files=files))

    def unload(self, model: str) -> None:
        self._run(self._client.unload(model))

    def is_ready(self, model: str | None = None, version: str | int | None = None) -> bool:
        """Whether the server, or one model, can answer. False too if the server cannot be reached."""
        return self._run(self._client.is_ready(model, version))

    def wait_until_ready(
        self, model: str | None = None, version: str | int | None = None, *, timeout: float = 60.0
    ) -> None:
        self._run(self._client.wait_until_ready(model, version, timeout=timeout))

    def wait_until_stopped(self, *, timeout: float = 60.0) -> None:
        """Until the server takes no more connections."""
        self._run(self._client.wait_until_stopped(timeout=timeout))

    def _run(self, call: Awaitable[Result]) -> Result:
        return self._started().run(call)

    def _started(self) -> _LoopThread:
        with self._lock:
            if self._thread is None or self._thread.pid != os.getpid():  # A fork leaves threads behind.
                self._thread = _LoopThread(self._client)
                self._finalizer = weakref.finalize(self, self._thread.stop)
            return self._thread


class _LoopThread:
    def __init__(self, client: AsyncClient) -> None:
        self.pid = os.getpid()
        self._loop = asyncio.SelectorEventLoop()
        self._stopping = asyncio.Event()
        self._lock = threading.RLock()
        self._open = True
        self._thread = threading.Thread(target=self._live, args=(client,), name="carpool-client", daemon=True)
        self._thread.start()

    def run(self, call: Awaitable[Result]) -> Result:
        async def awaited() -> Result:
            return await call

        with self._lock:
            if not self._open:
                raise ClientError("the client was closed")
            future = asyncio.run_coroutine_threadsafe(awaited(), self._loop)
        try:
            return future.result()
        except CancelledError:
            raise ClientError("the client was closed") from None
        finally:
            future.cancel()  # After Ctrl-C, the server should hear that its caller has left.

    def close_soon(self, chunks: AsyncGenerator[Any, None]) -> None:
        """Does not wait, since the garbage collector may call this on any thread."""

        async def close() -> None:
            with suppress(RuntimeError):  # It is in a step that was cancelled, which closes it too.
                await chunks.aclose()

        with self._lock:
            if self._open:
                asyncio.run_coroutine_threadsafe(close(), self._loop)

    def stop(self) -> None:
        if self.pid == os.getpid():
            with self._lock:
                self._open = False
                self._loop.call_soon_threadsafe(self._stopping.set)
            if threading.current_thread() is not self._thread:
                self._thread.join()

    def _live(self, client: AsyncClient) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())
            for task in asyncio.all_tasks(self._loop):
                task.cancel()
            runner.run(client.close())
