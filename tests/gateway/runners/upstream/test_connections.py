"""The upstream client, against a server that follows a script."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from carpool.errors import StartupError
from carpool.runners.upstream.address import parse_address
from carpool.runners.upstream.link import Lost, Overlong, UpstreamRequest
from carpool.runners.upstream.replica import UpstreamServer

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"
HANG_UP = None


@asynccontextmanager
async def scripted(*steps):
    """Each request gets the next step: bytes to write, a hang-up, or a tuple of both."""
    steps, seen = list(steps), []

    async def serve(reader, writer):
        while not writer.is_closing() and (data := await reader.read(1 << 16)):
            seen.append((writer, data))
            step = steps.pop(0)
            for part in step if type(step) is tuple else [step]:
                writer.close() if part is HANG_UP else writer.write(part)
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    address = parse_address(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/base%20path/")
    yield UpstreamServer(address, None, lambda: None, None), seen
    server.close()


def outcomes(steps, requests):
    async def run():
        results = []
        async with scripted(*steps) as (replica, seen):
            for request in requests:
                try:
                    results.append((await replica.fetch(request, 100)).body)
                except (Lost, Overlong) as error:
                    results.append(type(error))
            assert replica.busy == 0
        return results, len(seen), len({writer for writer, _ in seen})

    return asyncio.run(run())


GET, ONCE = UpstreamRequest("GET", "/"), UpstreamRequest("POST", "/", repeatable=False)
CHUNKED = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nab\r\n"
TIMED_OUT = b"HTTP/1.1 408 Timeout\r\ncontent-length: 0\r\n\r\n"


@pytest.mark.parametrize(
    ("steps", "requests", "results", "sent", "connections"),
    [
        pytest.param([OK, OK], [GET, GET], [b"ok", b"ok"], 2, 1, id="kept alive"),
        pytest.param([OK, HANG_UP, OK], [GET, GET], [b"ok", b"ok"], 3, 2, id="stale, so retried"),
        pytest.param([OK, TIMED_OUT, OK], [GET, GET], [b"ok", b"ok"], 3, 2, id="stale with a 408"),
        pytest.param([OK, HANG_UP, HANG_UP], [GET, GET], [b"ok", Lost], 3, 2, id="retried only once"),
        pytest.param([OK, HANG_UP], [GET, ONCE], [b"ok", Lost], 2, 2, id="side effects: never twice"),
        pytest.param([OK, (OK[:-1], HANG_UP)], [GET, GET], [b"ok", Lost], 2, 1, id="cut short"),
        pytest.param([(CHUNKED, HANG_UP)], [GET], [Lost], 1, 1, id="no last chunk"),
        pytest.param([CHUNKED + b"0\r\n\r\n"], [GET], [b"ab"], 1, 1, id="chunked"),
        pytest.param([(b"HTTP/1.0 200 OK\r\n\r\nall", HANG_UP)], [GET], [b"all"], 1, 1, id="until closed"),
        pytest.param(
            [OK + OK.replace(b"ok", b"no"), OK], [GET, GET], [b"ok", b"ok"], 2, 2, id="one too many"
        ),
        pytest.param([b"SSH-2.0\r\n"], [GET], [Lost], 1, 1, id="not HTTP"),
        pytest.param([OK.replace(b": 2", b": 999") + b"x" * 200], [GET], [Overlong], 1, 1, id="too long"),
    ],
)
def test_replies_and_broken_connections(steps, requests, results, sent, connections):
    assert outcomes(steps, requests) == (results, sent, connections)


def test_the_upstreams_own_path_comes_first():
    async def run():
        async with scripted(OK) as (replica, seen):
            await replica.fetch(UpstreamRequest("GET", "/x?y=%20"), 100)
        return seen[0][1]

    assert asyncio.run(run()).startswith(b"GET /base%20path/x?y=%20 HTTP/1.1\r\nhost: 127.0.0.1:")


def test_a_health_path_that_was_guessed_during_start_up_is_given_up():
    starting, missing = (TIMED_OUT.replace(b"408", status) for status in (b"503", b"404"))

    async def run():
        async with scripted(starting, starting, missing, missing, OK, OK) as (replica, seen):
            watching = asyncio.create_task(replica.watch())
            while not replica.up:
                await asyncio.sleep(0.01)
            watching.cancel()
        return seen[-1][1]

    assert b"/readyz " in asyncio.run(run())


def test_addresses():
    assert parse_address("unix:///run/m.sock").socket == "/run/m.sock"
    assert parse_address("unix:/run/m.sock:/v1/models/m:predict").path == "/v1/models/m:predict"
    assert (parse_address("https://[::1]").host, parse_address("https://[::1]").port) == ("::1", 443)
    for text in (
        "localhost:8080",
        "ftp://host",
        "http://",
        "http://host:port",
        "unix:",
        "http://a:secret@host",
    ):
        with pytest.raises(StartupError) as refusal:
            parse_address(text)
        assert "secret" not in str(refusal.value)
