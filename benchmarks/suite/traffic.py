"""Requests as they reach a server: straight from clients, through an ingress, or through a mesh.

same     one request, again and again
varied   each has its own body, and the headers of requests, httpx or curl
ingress  that, as ingress-nginx passes it on from a client that traces its calls
mesh     that, with what a load balancer and Envoy add
fresh    as varied, but each ends its connection
"""

from __future__ import annotations

import ipaddress
import itertools
from collections.abc import Callable, Mapping, Sequence
from random import Random

from carpool.tools.bench.http import HttpRequest

PREPARED = 20_000
HOST = "models.example.com"

Headers = dict[str, str]


def _requests(content_type: str, length: str) -> Headers:
    return {
        "Host": HOST,
        "User-Agent": "python-requests/2.34.2",
        "Accept-Encoding": "gzip, deflate",
        "Accept": "*/*",
        "Connection": "keep-alive",
        "Content-Length": length,
        "Content-Type": content_type,
    }


def _httpx(content_type: str, length: str) -> Headers:
    return {
        "Host": HOST,
        "Accept": "*/*",
        "Accept-Encoding": "gzip, deflate",
        "Connection": "keep-alive",
        "User-Agent": "python-httpx/0.29.0",
        "Content-Length": length,
        "Content-Type": content_type,
    }


def _curl(content_type: str, length: str) -> Headers:
    return {
        "Host": HOST,
        "User-Agent": "curl/7.88.1",
        "Accept": "*/*",
        "Content-Type": content_type,
        "Content-Length": length,
    }


CLIENTS = (_requests, _httpx, _curl)


def _direct(sent: Headers, chance: Random) -> Headers:
    return sent


def _closing(sent: Headers, chance: Random) -> Headers:
    """wrk opens a new connection only when the server ends the old one."""
    return {**sent, "Connection": "close"}


def _through_ingress(sent: Headers, chance: Random) -> Headers:
    address = str(ipaddress.IPv4Address(chance.getrandbits(32)))
    return {
        "Host": HOST,
        "X-Request-ID": _hex(32, chance),
        "X-Real-IP": address,
        "X-Forwarded-For": address,
        "X-Forwarded-Host": HOST,
        "X-Forwarded-Port": "443",
        "X-Forwarded-Proto": "https",
        "X-Forwarded-Scheme": "https",
        "X-Scheme": "https",
        "Content-Length": sent["Content-Length"],
        **{name: value for name, value in sent.items() if name != "Connection"},
        "traceparent": f"00-{_hex(32, chance)}-{_hex(16, chance)}-01",
    }


def _through_mesh(sent: Headers, chance: Random) -> Headers:
    """Envoy writes every name in lower case."""
    passed = {name.lower(): value for name, value in _through_ingress(sent, chance).items()}
    return {
        **passed,
        "x-amzn-trace-id": f"Root=1-{_hex(8, chance)}-{_hex(24, chance)}",
        "x-envoy-external-address": passed["x-real-ip"],
        "x-envoy-expected-rq-timeout-ms": "15000",
        "x-envoy-attempt-count": "1",
    }


KINDS: dict[str, Callable[[Headers, Random], Headers]] = {
    "same": _direct,
    "varied": _direct,
    "ingress": _through_ingress,
    "mesh": _through_mesh,
    "fresh": _closing,
}


def prepare(kind: str, path: str, requests: Sequence[HttpRequest], extra: Mapping[str, str]) -> list[bytes]:
    """The bytes to send, the same on every run. Their bodies cycle through `requests`."""
    chance = Random(0)
    prepared = []
    for request in itertools.islice(itertools.cycle(requests), 1 if kind == "same" else PREPARED):
        client = chance.choice(CLIENTS)
        sent = {**client(request.headers["content-type"], str(len(request.body))), **extra}
        lines = "".join(f"{name}: {value}\r\n" for name, value in KINDS[kind](sent, chance).items())
        prepared.append(f"POST {path} HTTP/1.1\r\n{lines}\r\n".encode() + request.body)
    return prepared


def _hex(digits: int, chance: Random) -> str:
    return chance.randbytes(digits // 2).hex()
