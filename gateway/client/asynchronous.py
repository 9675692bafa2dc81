"""`carpool.AsyncClient`."""

from __future__ import annotations

import asyncio
import base64
import json
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Literal, Self, TypedDict, Unpack
from urllib.parse import quote, urlencode

import aiohttp

from carpool.handlers import jsonio, media_types
from carpool.handlers.compression import compress
from carpool.handlers.tables_from_rows import to_table

from ..errors import ClientError
from ..wire.native import BATCH_HEADER
from . import bodies
from .transport import Transport, read_events

Compression = Literal["gzip", "deflate"]

_POLL_SECONDS = 0.05


class Options(TypedDict, total=False):
    """What may be said about one inference request."""

    parameters: Mapping[str, Any]
    version: str | int
    batch: bool  # A list is many items for a model that takes JSON, rather than one.
    output: bodies.Output
    timeout: float  # Seconds.
    priority: int
    headers: Mapping[str, str]


class AsyncClient:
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
        if compression not in (None, "gzip", "deflate"):
            raise ValueError(f"compression is 'gzip' or 'deflate', not {compression!r}")
        key = {} if api_key is None else {"authorization": f"Bearer {api_key}"}
        self._transport = Transport(url, {**key, **(headers or {})}, tls)
        self._timeout = timeout
        self._compression = compression

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def infer(self, model: str, inputs: Any, **options: Unpack[Options]) -> Any:
        """The result for JSON values, arrays, a table or files. Arrays give arrays; tables give tables."""
        body = bodies.encode(inputs)
        output = options.get("output", body.output)
        if output not in bodies.ACCEPT:
            raise ValueError(f"output is one of {', '.join(bodies.ACCEPT)}, not {output!r}")
        accept = media_types.JSON if body.list_of_one else bodies.ACCEPT[output]
        async with self._post(model, inputs, body, accept, options) as reply:
            result = _decode(await reply.read(), reply.content_type)
        result = [result] if body.list_of_one else result
        return to_table(result, inputs) if output == "frame" else result

    async def infer_many(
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
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        numbered, results = enumerate(inputs), {}

        async def work() -> None:
            for position, one in numbered:
                try:
                    results[position] = await self.infer(model, one, **options)
                except ClientError as error:
                    if not return_errors:
                        error.add_note(f"This was the input at position {position}.")
                        raise
                    results[position] = error

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(concurrency):
                    group.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return [results[position] for position in range(len(results))]

    async def stream(self, model: str, inputs: Any, **options: Unpack[Options]) -> AsyncGenerator[Any, None]:
        """Each chunk as a JSON value, as the model yields it. A model that is no generator has one chunk."""
        if options.get("output", "json") != "json":
            raise ValueError("a stream's chunks are JSON values, so it takes no other output")
        accept = f"text/event-stream, {media_types.JSON}"
        async with self._post(model, inputs, bodies.encode(inputs), accept, options) as reply:
            if reply.content_type != "text/event-stream":
                yield _decode(await reply.read(), reply.content_type)
                return
            async for event in read_events(reply):
                yield _decode(event, media_types.JSON)

    async def metadata(self, model: str | None = None, version: str | int | None = None) -> dict[str, Any]:
        """A model's versions, inputs and outputs; with no model, the server's version and extensions."""
        found: dict[str, Any] = await self._call(
            "GET", "/v2" if model is None else _model_path(model, version)
        )
        return found

    async def extensions(self) -> list[str]:
        return list((await self.metadata())["extensions"])

    async def models(self) -> list[dict[str, str]]:
        """The name, version, state and reason of every model, loaded or not."""
        return list(await self._call("POST", "/v2/repository/index"))

    async def load(
        self,
        model: str,
        parameters: Mapping[str, Any] | None = None,
        *,
        files: Mapping[str, bytes] | None = None,
    ) -> None:
        """Load or reload a model, however long that takes. `files` are named as in "1/model.onnx"."""
        uploads = {f"file:{path}": base64.b64encode(data).decode() for path, data in (files or {}).items()}
        body = jsonio.dumps({"parameters": {**(parameters or {}), **uploads}}, nan_tokens=True)
        path = f"/v2/repository/models/{quote(model, safe='')}/load"
        async with self._transport.request("POST", path, None, body, {"content-type": media_types.JSON}):
            pass

    async def unload(self, model: str) -> None:
        await self._call("POST", f"/v2/repository/models/{quote(model, safe='')}/unload")

    async def is_ready(self, model: str | None = None, version: str | int | None = None) -> bool:
        """Whether the server, or one model, can answer. False too if the server cannot be reached."""
        try:
            await self._call(
                "GET", "/_carpool/readyz" if model is None else f"{_model_path(model, version)}/ready"
            )
        except ClientError as error:
            if error.status in (401, 403) or isinstance(error.__cause__, aiohttp.ClientSSLError):
                raise
            return False
        return True

    async def wait_until_ready(
        self, model: str | None = None, version: str | int | None = None, *, timeout: float = 60.0
    ) -> None:
        what = "the server" if model is None else f"model {model!r}"
        await _wait(lambda: self.is_ready(model, version), timeout, f"{what} was not ready")

    async def wait_until_stopped(self, *, timeout: float = 60.0) -> None:
        """Until the server takes no more connections."""

        async def has_stopped() -> bool:
            try:
                await self._call("GET", "/_carpool/healthz")
            except ClientError as error:
                cause = error.__cause__
                return isinstance(cause, aiohttp.ClientConnectorError) and not isinstance(
                    cause, aiohttp.ClientSSLError
                )
            return False

        await _wait(has_stopped, timeout, "the server had not stopped")

    async def _call(self, method: str, path: str) -> Any:
        async with self._transport.request(method, path, self._timeout) as reply:
            return _decode(await reply.read(), reply.content_type)

    @asynccontextmanager
    async def _post(
        self, model: str, inputs: Any, body: bodies.Body, accept: str, options: Options
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"unknown option {min(unknown)!r}; a model's own go in parameters={{...}}")
        path, timeout = _inference_path(model, options), options.get("timeout", self._timeout)
        shared = {"accept": accept, **_headers(options, timeout)}

        async def send(body: bodies.Body) -> aiohttp.ClientResponse:
            content, headers = body.content, {"content-type": body.content_type, **body.headers, **shared}
            if self._compression is not None:
                content = await asyncio.to_thread(compress, content, self._compression)
                headers["content-encoding"] = self._compression
            request = self._transport.request("POST", path, timeout, content, headers)
            return await stack.enter_async_context(request)

        async with AsyncExitStack() as stack:
            try:
                reply = await send(body)
            except ClientError as error:
                if error.status != 415 or not body.is_numpy:
                    raise
                reply = await send(bodies.as_json(inputs))  # The model reads no NumPy files, and has not run.
            yield reply


def _inference_path(model: str, options: Options) -> str:
    path = f"/{quote(model, safe='')}"
    if (version := options.get("version")) is not None:
        path = f"/_carpool/models{path}/versions/{quote(str(version), safe='')}"
    query = {
        name: value if isinstance(value, str) else jsonio.dumps(value, nan_tokens=True).decode()
        for name, value in (options.get("parameters") or {}).items()
        if value is not None
    }
    return f"{path}?{urlencode(query)}" if query else path


def _headers(options: Options, timeout: float | None) -> dict[str, str]:
    headers = {"x-output-orient": "records"}
    if timeout is not None:
        headers["x-timeout-ms"] = repr(float(timeout) * 1000)
    if options.get("priority") is not None:
        headers["x-priority"] = str(options["priority"])
    if options.get("batch") is not None:
        headers[BATCH_HEADER] = json.dumps(bool(options["batch"]))
    return headers | {name.lower(): value for name, value in (options.get("headers") or {}).items()}


def _model_path(model: str, version: str | int | None) -> str:
    path = f"/v2/models/{quote(model, safe='')}"
    return path if version is None else f"{path}/versions/{quote(str(version), safe='')}"


def _decode(content: bytes, content_type: str) -> Any:
    try:
        return bodies.decode(content, content_type)
    except ValueError as error:
        raise ClientError(f"the reply is not valid {content_type}: {error}", 200) from error


async def _wait(condition: Callable[[], Awaitable[bool]], timeout: float, failure: str) -> None:
    try:
        async with asyncio.timeout(timeout):
            while not await condition():
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise ClientError(f"{failure} after {timeout:g} s") from None
