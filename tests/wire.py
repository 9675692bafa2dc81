"""HTTP as bytes, for what a well-behaved client library would never send."""

import json
import socket
from typing import NamedTuple

from tests.serving import PATIENCE


class Response(NamedTuple):
    status: int
    headers: dict
    body: bytes

    def json(self):
        return json.loads(self.body)


def head(path, *lines, method="POST", version="1.1"):
    return "\r\n".join([f"{method} {path} HTTP/{version}", "Host: test", *lines, "", ""]).encode()


def post(path, value, *lines, version="1.1"):
    body = json.dumps(value).encode()
    return head(path, f"Content-Length: {len(body)}", *lines, version=version) + body


def read_response(file, bodiless=False):
    status = int(file.readline().split()[1])
    headers = {}
    while line := file.readline().strip():
        name, _, value = line.decode("latin-1").partition(":")
        headers[name.lower()] = value.strip()
    body = b""
    if headers.get("transfer-encoding") == "chunked":
        while size := int(file.readline(), 16):
            body += file.read(size + 2)[:-2]
        file.readline()
    elif status != 100 and not bodiless:
        body = file.read(int(headers.get("content-length", -1)))
    return Response(status, headers, body)


class Wire:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file = self.socket.makefile("rb")

    def send(self, data):
        self.socket.sendall(data)
        return self

    def read(self, bodiless=False):
        return read_response(self._file, bodiless)

    def rest(self):
        """All that comes until the server closes."""
        try:
            return self._file.read()
        except ConnectionResetError:
            return b""

    def close(self):
        self._file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
