"""The floor: the least that a Python server with a model process can do for a request.

It has no routes, checks, limits, errors or metrics. It is a yardstick, not a design to copy.
"""

import asyncio
import gc
import multiprocessing
import os
from multiprocessing.connection import Connection

import httptools
import msgspec
import shared_model as shared
import uvloop

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


def work(pipe: Connection) -> None:
    model = shared.load()
    parse = shared.parser(msgspec.json.decode)
    gc.freeze()
    while True:
        rows = [parse(body) for body in msgspec.msgpack.decode(pipe.recv_bytes())]
        answers = [msgspec.json.encode(row) for row in model(shared.stack(rows)).tolist()]
        pipe.send_bytes(msgspec.msgpack.encode(answers))


class Batcher:
    """Runs whatever is queued whenever the model process is free."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.queued: list[tuple[asyncio.Transport, bytes]] = []
        self.running: list[tuple[asyncio.Transport, bytes]] = []
        asyncio.get_running_loop().add_reader(pipe.fileno(), self.finish)
        os.set_blocking(pipe.fileno(), True)  # uvloop unsets it, and a big message would be cut short.

    def submit(self, transport: asyncio.Transport, body: bytes) -> None:
        self.queued.append((transport, body))
        if len(self.queued) == 1:
            asyncio.get_running_loop().call_soon(self.dispatch)

    def dispatch(self) -> None:
        if self.queued and not self.running:
            self.running, self.queued = self.queued[: shared.MAX_BATCH], self.queued[shared.MAX_BATCH :]
            self.pipe.send_bytes(msgspec.msgpack.encode([body for _, body in self.running]))

    def finish(self) -> None:
        answers = msgspec.msgpack.decode(self.pipe.recv_bytes())
        done, self.running = self.running, []
        self.dispatch()
        for (transport, _), answer in zip(done, answers, strict=True):
            if not transport.is_closing():
                transport.write(HEAD % (len(answer), answer))


class Caller(asyncio.Protocol):
    def __init__(self, batcher: Batcher) -> None:
        self.batcher = batcher
        self.parser = httptools.HttpRequestParser(self)
        self.body = b""

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        self.batcher.submit(self.transport, self.body)
        self.body = b""


async def serve(pipe: Connection) -> None:
    batcher = Batcher(pipe)
    gc.freeze()
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: Caller(batcher), shared.HOST, shared.PORT, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=work, args=(theirs,), daemon=True).start()
    uvloop.run(serve(ours))
