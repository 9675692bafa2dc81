"""The floor: the least that a Python server with a model process can do for a request.

It has no routes, limits, errors or metrics. It is a yardstick, not a design to copy. From each head
it picks out the headers that a real server would act on, and it sends the request's id back.
"""

import asyncio
import gc
import multiprocessing
import os
import re
from multiprocessing.connection import Connection

import httptools
import msgspec
import shared_model as shared
import uvloop

REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\n%bcontent-length: %d\r\n\r\n%b"
ACTED_ON = re.compile(
    rb"\n(accept|authorization|content-(?:encoding|type)|expect|origin|transfer-encoding"
    rb"|x-(?:api-key|priority|request-id|timeout-ms)): *([^\r]*)"
)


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
        self.queued: list[tuple[Caller, bytes]] = []
        self.running: list[tuple[Caller, bytes]] = []
        asyncio.get_running_loop().add_reader(pipe.fileno(), self.finish)
        os.set_blocking(pipe.fileno(), True)  # uvloop unsets it, and a big message would be cut short.

    def submit(self, caller: "Caller", body: bytes) -> None:
        self.queued.append((caller, body))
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
        for (caller, _), answer in zip(done, answers, strict=True):
            caller.reply(answer)


class Caller(asyncio.Protocol):
    """One request at a time. The parser checks each head, but is not asked for its headers."""

    def __init__(self, batcher: Batcher) -> None:
        self.batcher = batcher
        self.parser = httptools.HttpRequestParser(self)
        self.received = self.body = self.reply_headers = b""
        self.keep_alive = True

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport

    def data_received(self, data: bytes) -> None:
        self.received += data
        self.parser.feed_data(data)

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        head = self.received[: len(self.received) - len(self.body)]
        request_id = dict(ACTED_ON.findall(head.lower())).get(b"x-request-id")
        self.reply_headers = b"x-request-id: %b\r\n" % request_id if request_id else b""
        self.keep_alive = self.parser.should_keep_alive()
        self.batcher.submit(self, self.body)
        self.received = self.body = b""

    def reply(self, answer: bytes) -> None:
        if self.transport.is_closing():
            return
        if self.keep_alive:
            self.transport.write(REPLY % (self.reply_headers, len(answer), answer))
        else:
            self.transport.write(REPLY % (self.reply_headers + b"connection: close\r\n", len(answer), answer))
            self.transport.close()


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
