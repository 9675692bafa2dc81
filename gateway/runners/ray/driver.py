"""The process that holds Ray's client. For each pair of sockets that the front sends, it runs an actor."""

from __future__ import annotations

import asyncio
import logging
import os
import shutil
import socket
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn
from urllib.parse import urlsplit

import anyio

from ...version import __version__
from ...worker import framing
from ..resources import Resources

_CHUNK = 4 << 20
_CONNECT_SECONDS = 5.0
_REASON_CHARS = 2000

Order = tuple[socket.socket, socket.socket]  # The worker's messages, and its control socket.


def main() -> None:
    descriptor, address, archive = sys.argv[1:]
    orders: SimpleQueue[Order] = SimpleQueue()
    control = socket.socket(fileno=int(descriptor))
    threading.Thread(target=_take_orders, args=(control, orders, archive), daemon=True).start()
    try:
        actors = _connect(address, archive)
    except Exception as error:
        _refuse(orders, f"cannot join the Ray cluster at {address}: {error}")
    asyncio.run(_serve(actors, orders))


def _take_orders(control: socket.socket, orders: SimpleQueue[Order], archive: str) -> None:
    with suppress(OSError):
        while descriptors := socket.recv_fds(control, 1, 2)[1]:
            orders.put((socket.socket(fileno=descriptors[0]), socket.socket(fileno=descriptors[1])))
    # The front is gone, and has had no chance to tidy up.
    if archive:
        shutil.rmtree(os.path.dirname(archive), ignore_errors=True)
    os._exit(0)


def _connect(address: str, archive: str) -> Any:
    if address != "auto":  # Ray itself would go on trying for minutes.
        head = urlsplit("//" + address)
        socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
    import ray

    from .actor import WorkerActor

    ray.init(address, runtime_env={"working_dir": archive} if archive else None, logging_level=logging.ERROR)
    # The front replaces lost workers itself. Spreading them makes a lost node cost fewer.
    return ray.remote(max_restarts=0, scheduling_strategy="SPREAD")(WorkerActor)


def _refuse(orders: SimpleQueue[Order], reason: str) -> NoReturn:
    refused = [orders.get()]
    while not orders.empty():
        refused.append(orders.get())
    for _, control_socket in refused:
        _tell(control_socket, reason)
    os._exit(1)


async def _serve(actors: Any, orders: SimpleQueue[Order]) -> None:
    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(_attend(actors, *await asyncio.to_thread(orders.get)))


async def _attend(actors: Any, channel: socket.socket, control_socket: socket.socket) -> None:
    """One actor's life. It ends with its worker, or as soon as the front closes the control socket."""
    import ray

    actor = None
    with channel, control_socket:
        try:
            resources: Resources = await asyncio.to_thread(framing.receive, channel)
            actor = actors.options(num_cpus=resources.cpus, num_gpus=resources.gpus).remote()
            channel.setblocking(False)
            control_socket.setblocking(False)
            async with anyio.create_task_group() as steps:
                steps.start_soon(_cancel_once_closed, control_socket, steps.cancel_scope)
                _tell(control_socket, await _relay(actor, channel, resources.environment))
                steps.cancel_scope.cancel()
        except Exception as error:
            _tell(control_socket, _explain(error))
    if actor is not None:
        with suppress(Exception):  # Its node may be gone.
            await asyncio.to_thread(ray.kill, actor)


async def _relay(actor: Any, channel: socket.socket, environment: dict[str, str]) -> str:
    """Returns how the worker ended."""
    loop = asyncio.get_running_loop()
    version, folder = await actor.start.remote(environment)
    if version != __version__:
        return f"is on a node with Carpool {version}, and this server has {__version__}"
    await loop.sock_sendall(channel, b"".join(framing.pack(folder)))

    async def outward() -> None:
        buffer = memoryview(bytearray(_CHUNK))
        while count := await loop.sock_recv_into(channel, buffer):
            await actor.write.remote(bytes(buffer[:count]))
        await actor.stop.remote()

    async with anyio.create_task_group() as sending:
        sending.start_soon(outward)
        # A read is always out, so the loss of an idle actor is noticed too.
        while isinstance(data := await actor.read.remote(), bytes):
            await loop.sock_sendall(channel, data)
        sending.cancel_scope.cancel()
    return str(data)


async def _cancel_once_closed(control_socket: socket.socket, scope: anyio.CancelScope) -> None:
    await asyncio.get_running_loop().sock_recv(control_socket, 1)
    scope.cancel()


def _explain(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    text = " ".join(str(error).split())
    if "No module named 'carpool" in text:
        return "is on a node without Carpool: install it on every node"
    return f"was lost by Ray: {text or type(error).__name__}"


def _tell(control_socket: socket.socket, how: str) -> None:
    with suppress(OSError):
        control_socket.send(how[:_REASON_CHARS].encode(errors="replace"))
