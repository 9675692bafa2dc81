"""HTTP for the clients. Whatever goes wrong on the way comes out as a `ClientError`."""

from __future__ import annotations

import asyncio
import json
import ssl
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress

import aiohttp

from ..errors import ClientError

CONNECT_SECONDS = 10.0
_REPLY_SECONDS = 1.0  # Beyond a deadline, so that the server's own account of it can arrive.


class Transport:
    def __init__(self, url: str, headers: Mapping[str, str], tls: ssl.SSLContext | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ValueError(f"the URL must begin with http:// or https://; got {url!r}")
        self._headers = dict(headers)
        self._tls = tls
        self._sessions: dict[asyncio.AbstractEventLoop, aiohttp.ClientSession] = {}

    @asynccontextmanager
    async def request(
        self,
        method: str,
        path: str,
        timeout: float | None,
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A reply with status 200. `timeout` limits each wait for more of it."""
        wait = None if timeout is None else timeout + _REPLY_SECONDS
        limits = aiohttp.ClientTimeout(
            sock_connect=min(wait or CONNECT_SECONDS, CONNECT_SECONDS), sock_read=wait
        )
        try:
            async with self._session().request(
                method, self.url + path, data=body, headers=headers, timeout=limits, allow_redirects=False
            ) as reply:
                if reply.status != 200:
                    raise _refusal(reply, await reply.read())
                yield reply
        except TimeoutError as error:
            raise ClientError("the server did not answer in time") from error
        except aiohttp.ClientError as error:
            raise ClientError(f"no complete answer from the server: {error}") from error

    async def close(self) -> None:
        if session := self._sessions.pop(asyncio.get_running_loop(), None):
            await session.close()

    def _session(self) -> aiohttp.ClientSession:
        """A session belongs to one loop, but a script may call `asyncio.run` many times."""
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            self._sessions = {other: kept for other, kept in self._sessions.items() if not other.is_closed()}
            self._sessions[loop] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=self._tls or True),
                headers=self._headers,
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[loop]


async def read_events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event. An error event is raised."""
    unread = bytearray()
    async for piece in reply.content.iter_any():
        searched = max(len(unread) - 1, 0)
        unread += piece
        while (end := unread.find(b"\n\n", searched)) >= 0:
            lines = bytes(unread[:end]).split(b"\n")
            del unread[: end + 2]
            searched = 0
            data = b"\n".join(line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:"))
            if b"event: error" in lines:
                raise ClientError(_message(data), reply.status)
            if data:
                yield data


def _refusal(reply: aiohttp.ClientResponse, body: bytes) -> ClientError:
    advice = reply.headers.get("retry-after", "")
    message = _message(body) or f"{reply.status} {reply.reason}"
    return ClientError(message, reply.status, float(advice) if advice.isdecimal() else None)


def _message(body: bytes) -> str:
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(body)["error"])
    return body[:500].decode(errors="replace").strip()
