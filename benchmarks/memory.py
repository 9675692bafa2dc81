"""Time, peak memory and the longest /healthz wait for large requests, under a 2 GB container's budget.

    python -m benchmarks.memory [FORMAT ... | mix]

Each format is sent at a usual size, at ten times that, and just past what the budget allows. `mix` sends
all of them at once for a while, beside small requests. Memory is of all the server's processes: resident
memory counts a shared library once for each, and proportional memory, like a container, once in all.
"""

from __future__ import annotations

import argparse
import gzip
import io
import itertools
import multiprocessing
import socket
import threading
import time
import wave
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import grpc
import msgspec
import numpy as np
import pandas as pd
import psutil
from PIL import Image

from carpool.wire.grpc.schema import MESSAGES

from .local import serving

MODELS = """
from typing import Annotated
import numpy as np, pandas as pd, carpool
from PIL import Image

@carpool.model
def items(xs: list) -> list:
    return [len(x) for x in xs]

@carpool.model
def array(x: np.ndarray) -> np.ndarray:
    return np.zeros(len(x))

@carpool.model(max_batch_size=20_000)
def table(frame: pd.DataFrame) -> np.ndarray:
    return np.zeros(len(frame), bool)

@carpool.model
def image(images: list[Image.Image]) -> list:
    return [image.width for image in images]

@carpool.model
def audio(clips: Annotated[list[carpool.Audio], carpool.SampleRate(16000)]) -> list:
    return [len(clip.samples) for clip in clips]
"""
GRPC_STATUSES = {"OK": 200, "UNAVAILABLE": 503, "RESOURCE_EXHAUSTED": 413, "INVALID_ARGUMENT": 400}


class Format(NamedTuple):
    model: str
    headers: dict[str, str]
    make: Callable[[int], bytes]
    usual: int
    too_many: int


def saved(save: Callable[[Any], Any]) -> bytes:
    save(file := io.BytesIO())
    return file.getvalue()


def tiny_items(count: int) -> bytes:
    return b"[" + b"[0]," * count + b"[0]]"


def npy(count: int) -> bytes:
    return saved(lambda file: np.save(file, np.ones((1, count), np.float32)))


def csv(rows: int, columns: int) -> bytes:
    header = ",".join(f"c{place}" for place in range(columns))
    return (header + "\n" + (",".join(["1.5"] * columns) + "\n") * rows).encode()


def parquet(rows: int) -> bytes:
    return saved(pd.DataFrame(np.ones((rows, 4)), columns=[*"abcd"]).to_parquet)


def form(count: int) -> bytes:
    head = b'--cut\r\nContent-Disposition: form-data; name="x"; filename="x.npy"\r\n\r\n'
    return head + npy(count) + b"\r\n--cut--\r\n"


def png(pixels: int) -> bytes:
    return saved(lambda file: Image.new("1", (2000, pixels // 2000)).save(file, "png"))


def wav(seconds: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 16000, 0, "NONE", ""))
        writer.writeframes(bytes(32000 * seconds))
    return file.getvalue()


def message(count: int) -> bytes:
    request = MESSAGES["ModelInferRequest"](model_name="array", raw_input_contents=[bytes(4 * count)])
    request.inputs.add(name="x", datatype="FP32", shape=[1, count])
    return bytes(request.SerializeToString())


def typed(content_type: str) -> dict[str, str]:
    return {"content-type": content_type}


FORMATS = {
    "json-items": Format("items", {}, tiny_items, 300_000, 3_500_000),
    "json-numbers": Format("array", {}, lambda n: b"[[" + b"0.25," * n + b"1]]", 600_000, 9_000_000),
    "json-table": Format(
        "table", {}, lambda n: b"[" + b",".join([b'{"a":1.5,"b":"text"}'] * n) + b"]", 80_000, 1_400_000
    ),
    "csv-wide": Format("table", typed("text/csv"), lambda n: csv(n, 2000), 500, 7_500),
    "csv-long": Format("table", typed("text/csv"), lambda n: csv(n, 4), 250_000, 3_800_000),
    "gzip": Format(
        "items", {"content-encoding": "gzip"}, lambda n: gzip.compress(tiny_items(n)), 300_000, 3_500_000
    ),
    "msgpack": Format(
        "items", typed("application/msgpack"), lambda n: msgspec.msgpack.encode([[0]] * n), 300_000, 3_500_000
    ),
    "npy": Format("array", {}, npy, 5_000_000, 60_000_000),
    "parquet": Format(
        "table",
        {},
        parquet,
        250_000,
        3_000_000,
    ),
    "multipart": Format("array", typed("multipart/form-data; boundary=cut"), form, 5_000_000, 60_000_000),
    "image": Format("image", {}, png, 4_000_000, 44_000_000),
    "audio": Format("audio", {}, wav, 240, 3000),
    "grpc": Format("", {}, message, 3_500_000, 40_000_000),
}


class Server:
    def __init__(self, port: int, grpc_port: int) -> None:
        self.port, self._grpc_port = port, grpc_port
        self._processes = psutil.Process().children(recursive=True)

    def megabytes(self) -> float:
        return sum(process.memory_info().rss for process in self._processes) / 1e6

    def proportional_megabytes(self) -> float:
        return sum(process.memory_full_info().pss for process in self._processes) / 1e6

    def send(self, kind: Format, body: bytes) -> int:
        if not kind.model:
            with grpc.insecure_channel(f"127.0.0.1:{self._grpc_port}") as channel:
                try:
                    channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(body, timeout=60)
                except grpc.RpcError as error:
                    return GRPC_STATUSES.get(error.code().name, 500)
            return 200
        connection = HTTPConnection("127.0.0.1", self.port, timeout=60)
        with suppress(ConnectionError):  # A refusal may come before the body has been sent.
            connection.request("POST", f"/{kind.model}", body, kind.headers)
        with connection.getresponse() as reply:
            reply.read()
        connection.close()
        return reply.status


class Watch:
    peak = proportional_peak = longest_wait = 0.0


def probe(port: int, parent: Connection) -> None:
    """In a process of its own, or it would also time the callers, which hold the GIL to copy their bodies."""
    connection, longest = HTTPConnection("127.0.0.1", port, timeout=60), 0.0
    while not parent.poll(0.01):
        began = time.monotonic()
        connection.request("GET", "/healthz")
        connection.getresponse().read()
        longest = max(longest, time.monotonic() - began)
    parent.send(longest)


@contextmanager
def watching(server: Server) -> Iterator[Watch]:
    watch, over = Watch(), threading.Event()

    def weigh() -> None:
        shared = server.megabytes() - server.proportional_megabytes()  # Too slow to read at each step.
        while not over.wait(0.01):
            watch.peak = max(watch.peak, server.megabytes())
        watch.proportional_peak = watch.peak - shared

    ours, theirs = multiprocessing.Pipe()
    prober = multiprocessing.get_context("fork").Process(
        target=probe, args=(server.port, theirs), daemon=True
    )
    prober.start()
    theirs.close()
    with ThreadPoolExecutor() as threads:
        weighing = threads.submit(weigh)
        try:
            yield watch
        finally:
            over.set()
            ours.send("stop")
    weighing.result()
    watch.longest_wait = ours.recv()
    prober.join()


def each_size(server: Server, name: str) -> None:
    kind = FORMATS[name]
    server.send(kind, kind.make(kind.usual // 10))  # Libraries are imported at their first use.
    for count in (kind.usual, 10 * kind.usual, kind.too_many):
        body, before = kind.make(count), server.megabytes()
        with watching(server) as watch:
            began = time.monotonic()
            status = server.send(kind, body)
            seconds = time.monotonic() - began
        added, wait = max(0, watch.peak - before), watch.longest_wait * 1000
        print(f"| {name} | {len(body) / 1e6:.2f} | {status} | {seconds:.2f} | {added:.0f} | {wait:.0f} |")


def mix(server: Server, seconds: float) -> None:
    """A caller for each format, which sends its three sizes in turn, and one that sends small requests."""
    bodies = {
        name: [kind.make(count) for count in (10 * kind.usual, kind.usual, kind.too_many)]
        for name, kind in FORMATS.items()
    }
    end, idle = time.monotonic() + seconds, server.megabytes()
    proportional_idle = server.proportional_megabytes()

    def call(kind: Format, bodies: list[bytes], pause: float) -> Counter[int]:
        statuses: Counter[int] = Counter()
        for body in itertools.takewhile(lambda _: time.monotonic() < end, itertools.cycle(bodies)):
            statuses[server.send(kind, body)] += 1
            time.sleep(pause)
        return statuses

    with watching(server) as watch, ThreadPoolExecutor(len(FORMATS) + 1) as threads:
        small = threads.submit(call, FORMATS["json-items"], [b'"hello"', tiny_items(1000)], 0.05)
        large = list(threads.map(lambda name: call(FORMATS[name], bodies[name], 0.5), FORMATS))
    print(f"resident: {idle:.0f} MB before, {watch.peak:.0f} MB at most")
    print(f"proportional: {proportional_idle:.0f} MB before, {watch.proportional_peak:.0f} MB at most")
    print(f"/healthz: {watch.longest_wait * 1000:.0f} ms at most")
    print(f"large requests: {dict(sum(large, Counter()))}; small requests: {dict(small.result())}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*FORMATS, "mix"], help=", ".join([*FORMATS, "mix"]))
    parser.add_argument("--budget", type=int, default=512 << 20, help="request_memory_bytes")
    parser.add_argument("--seconds", type=float, default=20, help="of the mix")
    options = parser.parse_args()
    with socket.create_server(("127.0.0.1", 0)) as unused:
        grpc_port = unused.getsockname()[1]
    with serving(MODELS, f"--request-memory-bytes={options.budget}", f"--grpc-port={grpc_port}") as url:
        server = Server(int(url.rpartition(":")[2]), grpc_port)
        print("| Format | Body MB | Status | Seconds | Added MB | /healthz ms |\n|---|---|---|---|---|---|")
        for part in options.parts:
            if part == "mix":
                mix(server, options.seconds)
            else:
                each_size(server, part)


if __name__ == "__main__":
    main()
