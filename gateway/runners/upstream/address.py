"""Where an upstream listens."""

from __future__ import annotations

from urllib.parse import quote, urlsplit

from msgspec import Struct

from ...errors import StartupError

_FORMS = "http://HOST:PORT, https://HOST, unix:/SOCKET or unix:/SOCKET:/PATH"
URL_SAFE = "/:@!$&'()*+,;=~"


class Address(Struct, frozen=True, kw_only=True):
    origin: str  # For people to read.
    authority: str  # The Host header.
    host: str = ""
    port: int = 0
    tls: bool = False
    socket: str | None = None
    path: str = ""  # Escaped, with no slash at its end.
    query: str = ""


def parse_address(text: str) -> Address:
    socket, _, route = (
        text[5:].removeprefix("//").partition(":") if text.startswith("unix:") else ("", "", "")
    )
    try:
        url = urlsplit(f"http://localhost/{route.lstrip('/')}" if socket else text)
        if "@" in url.netloc:
            raise StartupError("an upstream's URL cannot hold a password: callers send their own credentials")
        path, query = quote(url.path.rstrip("/"), URL_SAFE + "%"), quote(url.query, URL_SAFE + "%?")
        if socket:
            return Address(
                origin=f"unix:{socket}", authority="localhost", socket=socket, path=path, query=query
            )
        if url.scheme in ("http", "https") and url.hostname:
            authority, tls = url.netloc.encode("idna").decode(), url.scheme == "https"
            return Address(
                origin=f"{url.scheme}://{authority}",
                authority=authority,
                host=url.hostname,
                port=url.port or (443 if tls else 80),
                tls=tls,
                path=path,
                query=query,
            )
    except ValueError as error:
        raise StartupError(f"{text!r} is not an upstream's URL: {error}") from None
    raise StartupError(f"{text!r} is not an upstream's URL; write {_FORMS}")
