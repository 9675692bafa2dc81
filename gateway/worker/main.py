"""A worker process: it reads a message, answers it, and never outlives the front."""

from __future__ import annotations

import faulthandler
import fcntl
import gc
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import Any

from carpool.batching.worker import Fault, Trouble

from ..logs import configure_logging
from ..model.streaming import Progress
from . import framing, loading
from .failures import format_error, model_failure
from .host import Abandon, Broken, Host, Load, Open


def main() -> None:
    channel_fd, lifeline = map(int, sys.argv[1:])
    del sys.argv[1:]  # A model that parses its arguments should find none.
    for descriptor in (channel_fd, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_front(lifeline)
    faulthandler.enable()
    vars(sys.modules["__main__"])["__getattr__"] = _from_models_file
    configure_logging(
        os.environ.get("CARPOOL_LOG_LEVEL", "info"), os.environ.get("CARPOOL_LOG_FORMAT", "text")
    )
    channel = socket.socket(fileno=channel_fd)
    channel.setblocking(True)
    host, pid = Host(_SocketLink(channel)), os.getpid()
    with suppress(EOFError, ConnectionError):
        while True:
            message = framing.receive(channel)
            if type(message) is Abandon:  # It came after its call had ended anyway.
                continue
            answer = host.handle(message)
            if os.getpid() != pid:  # A child that the model forked has fallen through to here.
                os._exit(1)
            if type(answer) is Fault and _spoils_process(answer):
                sys.exit(answer.failure.detail)
            framing.send(channel, _pack(message, answer))
            if type(message) is Load:
                gc.freeze()
                gc.set_threshold(20_000, 20, 20)
            del message, answer


class _SocketLink:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel

    def report(self, progress: Progress) -> None:
        framing.send(self._channel, framing.pack(progress))

    def abandoned(self) -> bool:
        # During a call the front sends nothing but `Abandon`.
        try:
            self._channel.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        return True


def _from_models_file(name: str) -> Any:
    """A pickle that the model's file saved when run as a script looks for its classes in `__main__`."""
    if name.startswith("__") or not hasattr(loading.imported, name):
        raise AttributeError(f"module '__main__' has no attribute {name!r}")
    return getattr(loading.imported, name)


def _pack(message: Any, answer: Any) -> list[bytes | memoryview]:
    try:
        return framing.pack(answer)
    except Exception as error:
        if isinstance(message, Open | Load):
            return framing.pack(Broken(format_error(error)))
        return framing.pack(Fault(Trouble.ERROR, model_failure(error)))


def _spoils_process(fault: Fault) -> bool:
    """After these, CUDA fails every later call in the process, whatever its rows."""
    last_lines = str(fault.failure.detail)[-2000:]
    signs = ("CUDA error: device-side assert", "CUDA error: an illegal memory access")
    return any(sign in last_lines for sign in signs)


def _die_with_front(lifeline: int) -> None:
    """End this process group once the front's end of the pipe closes, as it does on any exit."""
    if sys.platform == "linux":
        # The kernel itself sends the signal, so it works while a model holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def wait() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=wait, daemon=True, name="lifeline").start()
