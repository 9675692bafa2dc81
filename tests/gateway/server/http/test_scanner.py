"""Whatever the scanner takes, the full parser takes too, and reads in the same way."""

import asyncio
import random

import pytest
from msgspec import structs

from carpool.server.http.incoming import CLOSE, RequestParser
from carpool.server.http.plan import PlanHeaders
from carpool.server.http.scanner import CHUNKED, read_chunks
from carpool.sidecar.headers import SharedHeaders
from tests.gateway.in_process import lane_for

BODY = b'"a body"'
PATHS = ["/shout", "/%73hout", "/v1/models/shout:predict", "/v2/models/shout/infer", "/invocations", "/none"]
QUERIES = ["", "", "?", "?times=2", "?a=%20&b=?", "?a#b"]
VALUES = {
    "content-type": ["application/json", "text/plain; charset=UTF-8", ""],
    "content-encoding": ["identity", "GZIP"],
    "accept": ["*/*", "application/json"],
    "accept-encoding": ["gzip", "gzip, br"],
    "authorization": ["Bearer One", "bearer Two", "Bearer one", "Basic x"],
    "x-api-key": ["One", "Two", "wrong"],
    "origin": ["https://shop.test", "https://other.test"],
    "x-request-id": ["r-1", "a b", "r" * 256, "r" * 257, "", "\xe9"],
    "x-timeout-ms": ["250", "1e3", "0", "soon", ""],
    "x-priority": ["1", "07", "-1", ""],
    "x-orient": ["split", "sideways"],
    "x-output-orient": ["columns"],
    "bentoml-is-batch-request": ["true", "False"],
    "inference-header-content-length": ["8", "x"],
    "x-amzn-sagemaker-custom-attributes": ["model=shout", "model=other"],
    "lora": ["a"],
    "connection": ["close", "Keep-Alive", "close, te", "upgrade"],
    "proxy-connection": ["close"],
    "expect": ["100-continue"],
    "upgrade": ["h2c"],
    "content-length": ["8", "08", "+8", "", "8, 8"],
    "transfer-encoding": ["chunked", "Chunked", "gzip, chunked", ""],
}
JUNK = [
    b"\r\n",
    b"\n",
    b"\r",
    b"\0",
    b" ",
    b"\t",
    b":",
    b"\x7f",
    b"\xff",
    b"\x0b",
    b"%",
    b"#",
    b"9",
    b"\r\n ",
    b"",
]


def random_line(chance):
    name = chance.choice(list(VALUES))
    value = chance.choice(VALUES[name])
    if chance.random() < 0.6:  # A header that does not matter, though it may look like one that does.
        name = chance.choice([name + "s", name[:-1], "x-" + name, "x-forwarded-for", f"x{chance.random()}"])
        value = chance.choice([value, str(chance.random()), "x-api-key: One", "caf\xe9\t!"])
    name = "".join(chance.choice([letter, letter.upper()]) for letter in name)
    return f"{name}:{chance.choice([' ', ' ', '', '  ', chr(9)])}{value}{chance.choice([''] * 15 + [' '])}"


def random_head(chance):
    lines = [random_line(chance) for _ in range(chance.randint(0, 6))]
    lines += [chance.choice(["Content-Length: 8"] * 3 + ["Transfer-Encoding: chunked"]), "X-API-Key: One"]
    chance.shuffle(lines)
    start = f"POST {chance.choice(PATHS)}{chance.choice(QUERIES)} HTTP/1.{chance.choice('1110')}"
    data = bytearray("\r\n".join([start, *lines, "", ""]).encode("latin-1"))
    while chance.random() < 0.3:
        at = chance.randrange(len(data))
        junk = chance.choice([*JUNK, bytes([chance.randrange(256)])])
        data[at : at + chance.randint(0, 2)] = junk
    return bytes(data)


class Parsed:
    def __init__(self, data):
        self.requests, self.body = [], b""
        parser = RequestParser(self, "client")
        parser.feed(data)
        assert not parser.in_message

    def on_head(self, request):
        self.requests.append(request)

    def on_chunk(self, request, chunk):
        self.body += chunk


def check_agreement(service, scanned, shared):
    body = b"8\r\n%b\r\n0\r\n\r\n" % BODY if scanned.length == CHUNKED else BODY[:1] * scanned.length
    parsed = Parsed(scanned.head + body)
    (incoming,) = parsed.requests
    assert parsed.body == (BODY if scanned.length == CHUNKED else body)
    assert (incoming.keep_alive, incoming.version == "1.1") == (scanned.ending != CLOSE, scanned.is_http_11)
    assert not incoming.expects
    ours, theirs = scanned.request, service.plan(incoming.head)
    headers = ours.options.headers
    assert (
        structs.replace(ours, options=structs.replace(ours.options, headers=incoming.head.headers)) == theirs
    )
    assert dict(headers.items()) == incoming.head.headers
    for name in ("x-forwarded-for", "accept", "x-accept"):
        assert headers.get(name) == incoming.head.headers.get(name)
    assert shared.lines(headers) == shared.lines(incoming.head.headers)


@pytest.mark.parametrize(
    "options", [{}, {"api_keys": ["One", "Two"], "rate_limit": 5, "cors_origins": ["https://shop.test"]}]
)
def test_the_scanner_agrees_with_the_full_parser(options, monkeypatch):
    monkeypatch.setattr("carpool.server.service.MOST_PLANS", 1 << 30)  # So equal plans are the same object.

    async def count_taken():
        chance, taken, shared = random.Random(13), 0, SharedHeaders(frozenset({"x-forwarded-for"}))
        async with lane_for("carpool.demo:shout", **options) as lane:
            for _ in range(6000):
                scanned = lane.scan(random_head(chance) + BODY, "client")
                if scanned is not None and scanned.length < 1000:
                    taken += 1
                    check_agreement(lane.service, scanned, shared)
        return taken

    assert asyncio.run(count_taken()) > 1000


def test_chunks_are_read_as_the_full_parser_reads_them():
    chance, taken = random.Random(13), 0
    for _ in range(5000):
        parts = [chance.choice([b"a", b"0\r\n\r\n", b"\r\n" * 9]) for _ in range(chance.randint(0, 3))]
        data = bytearray(b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in [*parts, b""]))
        at = chance.randrange(len(data))
        if chance.random() < 0.5:
            data[at : at + chance.randint(0, 2)] = chance.choice(JUNK)
        try:
            body = read_chunks(bytes(data))
        except ValueError:
            continue
        if body is not None:
            taken += 1
            assert Parsed(b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n" + data).body == body
    assert taken > 2000


def test_a_plan_cannot_read_a_header_that_the_scanner_does_not_look_for():
    headers = PlanHeaders({"accept": None, "lora": "a"})
    assert (headers.get("accept"), dict(headers)) == (None, {"lora": "a"})
    with pytest.raises(RuntimeError, match="x-tenant"):
        headers.get("x-tenant")
