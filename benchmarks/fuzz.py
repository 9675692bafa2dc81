"""Coverage-guided fuzzing of a whole server, from a connection's bytes to its replies. Needs atheris.

    python -m benchmarks.fuzz -max_total_time=180

An input's first byte picks a route and content type for the rest as a body, or sends it as raw HTTP.
The models accept whatever reaches them, so a 500, a hang or an exception in the server is a fault.
No socket is opened: the express lane is fed directly.
"""

import asyncio
import io
import logging
import re
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import atheris
import numpy as np
import pandas as pd
from PIL import Image

with atheris.instrument_imports(include=["carpool"], enable_loader_override=False):
    import carpool
    import carpool.handlers.media.kind
    import carpool.handlers.tables.kind
    from carpool.config.settings import load_settings
    from carpool.server.asgi.app import build_app
    from carpool.server.http.connection import Connection
    from carpool.server.http.lane import Lane
    from carpool.server.service import model_service


def models():
    @carpool.model(task="text-classification")
    def text(items: list[str], *, top_k: int = 1, tags: list[str] | None = None):
        return [[{"label": "x", "score": 1.0}] for _ in items]

    @carpool.model
    def anything(items):
        return [0] * len(items)

    @carpool.model
    def array(rows: np.ndarray):
        return np.zeros((len(rows), 2))

    @carpool.model
    def named(a: Annotated[np.ndarray, carpool.Tensor("float32", (2,))], b: list[bytes]):
        return np.zeros(len(a))

    @carpool.model
    def table(rows: pd.DataFrame):
        return rows

    @carpool.model
    def typed(rows: Annotated[pd.DataFrame, carpool.Columns({"a": float, "b": str})]):
        return rows

    @carpool.model(task="image-classification")
    def image(images: list[Image.Image]):
        return [[{"label": "x", "score": 1.0}] for _ in images]

    return {model.__name__: model for model in (text, anything, array, named, table, typed, image)}


def seeds():
    png, npy = io.BytesIO(), io.BytesIO()
    Image.new("RGB", (2, 2)).save(png, "PNG")
    np.save(npy, np.eye(2))
    part = b'--x\r\nContent-Disposition: form-data; name="%b"; filename="f"\r\n\r\n%b\r\n'
    tensor = (
        b'{"inputs":[{"name":"a","shape":[1,2],"datatype":"FP32","data":[1,2]}],"parameters":{"priority":1}}'
    )
    json = "application/json"
    for name in models():
        yield f"/{name}?", json, b'[{"a":1.5,"b":"x"}]'
        yield f"/{name}", json, b'{"columns":["a","b"],"index":[0],"data":[[1,"x"]]}'
        yield f"/{name}", "text/csv", b'a;b\r\n1,5;"x"\r\n'
        yield f"/{name}", "application/x-npy", npy.getvalue()
        yield f"/{name}", "application/msgpack", b"\x91\x82\xa1a\x01\xa1b\xa1x"
        yield f"/{name}", "multipart/form-data; boundary=x", part % (b"a", png.getvalue()) + b"--x--\r\n"
        yield f"/v1/models/{name}:predict", json, b'{"instances":[{"a":[1,2],"b":{"b64":"eA=="}}]}'
        yield f"/v1/models/{name}:classify", json, b'{"examples":[{"a":1,"b":"x"}]}'
        yield f"/v2/models/{name}/infer", json, tensor
        yield f"/v2/models/{name}/generate", json, b'{"text_input":"x","parameters":{"top_k":2}}'
        yield f"/models/{name}", json, b'{"inputs":"x","parameters":{"top_k":2}}'
    yield "/image", "image/png", png.getvalue()
    yield "/v1/embeddings", json, b'{"model":"array","input":["x"],"dimensions":1}'


def request(path, content_type, body):
    head = f"POST {path} HTTP/1.1\r\ncontent-type: {content_type}\r\ncontent-length: {len(body)}\r\n\r\n"
    return head.encode() + body


class Transport(asyncio.Transport):
    def __init__(self):
        super().__init__()
        self.sent, self.closed = bytearray(), False

    def write(self, data):
        self.sent += data

    def close(self):
        self.closed = True

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return False

    def pause_reading(self):
        pass

    resume_reading = pause_reading


async def exchange(lane, data):
    transport, connection = Transport(), Connection(lane)
    connection.connection_made(transport)
    half = len(data) // 2 if len(data) % 2 else 0
    for piece in filter(None, (data[:half], data[half:])):
        if not transport.closed:
            connection.data_received(piece)
    async with asyncio.timeout(20):
        # The ASGI app may rightly wait for the rest of a body, which never comes.
        while connection.pending is not None and not connection._parser.in_message:
            await asyncio.sleep(0)
    connection.connection_lost(None)
    assert not re.search(rb"HTTP/1.1 500 Internal Server Error\r\ndate", transport.sent), data
    assert lane.held_bytes == 0


def main():
    logging.basicConfig(level=logging.ERROR)
    limits = {"max_tensor_elements": 100_000, "max_image_pixels": 1_000_000}
    loop = asyncio.new_event_loop()
    service = model_service(load_settings(list(models().values()), limits))
    loop.run_until_complete(service.start())
    lane, routes = Lane(service, build_app(service)), list(seeds())

    def try_one(data):
        choice, rest = data[0] if data else 255, data[1:]
        loop.run_until_complete(
            exchange(lane, request(*routes[choice][:2], rest) if choice < len(routes) else rest)
        )

    raw = b"POST /text?top_k=2&tags=a HTTP/1.1\r\nx-timeout-ms: 900\r\nx-priority: 1\r\naccept: text/csv\r\n"
    raw += b'expect: 100-continue\r\ntransfer-encoding: chunked\r\n\r\n3\r\n"a"\r\n0\r\n\r\n'
    raw += b"GET /v2/models/text HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
    with tempfile.TemporaryDirectory() as corpus:
        for choice, (_, _, body) in enumerate(routes):
            Path(corpus, str(choice)).write_bytes(bytes([choice]) + body)
            Path(corpus, f"raw{choice}").write_bytes(
                b"\xff" + request(*routes[choice]) * (choice % 8 == 0) + raw
            )
        atheris.Setup(
            [
                sys.argv[0],
                "-max_total_time=180",
                f"-artifact_prefix={tempfile.gettempdir()}/",
                *sys.argv[1:],
                corpus,
            ],
            try_one,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
