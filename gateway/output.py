"""Standard output and error, behind buffers, so that a reader that stalls or leaves costs only lines."""

from __future__ import annotations

import atexit
import fcntl
import os
import select
import stat
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TextIO

BUFFER_BYTES = 4 << 20
LAST_WORDS_SECONDS = 2.0
_PIPE_BYTES = 1 << 20
_LONGEST_LINE = 64 << 10
_UNFINISHED_LINE_MS = 100  # Then it goes out as it is: it may be a progress bar.


class Outlet:
    """One output. A thread does the waiting, and once the buffer is full the oldest lines give way."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.dropped_lines = 0
        self._chunks: deque[bytes] = deque()
        self._unwritten = 0  # Bytes, with those in the thread's hands.
        self._given_up = False  # A flush has waited in vain, and nothing has been written since.
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None
        self._inlets: dict[bool, _Inlet] = {}

    def write(self, data: bytes) -> None:
        if _is_file(self.descriptor):  # It has no reader to wait for.
            self._write_out(data)
            return
        with self._changed:
            self._chunks.append(data)
            self._unwritten += len(data)
            while self._unwritten > BUFFER_BYTES and len(self._chunks) > 1:
                oldest = self._chunks.popleft()
                self._unwritten -= len(oldest)
                self.dropped_lines += oldest.count(b"\n")
            if self._writer is None or not self._writer.is_alive():  # A fork leaves it behind.
                self._writer = threading.Thread(target=self._keep_writing, daemon=True, name="output")
                self._writer.start()
            self._changed.notify_all()

    def inlet(self, blocking: bool = True) -> int:
        """A pipe that leads here, and is always being emptied."""
        if blocking not in self._inlets:
            self._inlets[blocking] = _Inlet(self, blocking)
        return self._inlets[blocking].descriptor

    def flush(self) -> None:
        for inlet in self._inlets.values():
            inlet.pass_on(whole_lines=False)
        with self._changed:
            if not self._given_up:
                self._given_up = not self._changed.wait_for(lambda: not self._unwritten, LAST_WORDS_SECONDS)

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunks)
                data = bytearray()
                while self._chunks and len(data) < _LONGEST_LINE:
                    data += self._chunks.popleft()
            self._write_out(bytes(data))
            with self._changed:
                self._unwritten -= len(data)
                self._given_up = False
                self._changed.notify_all()

    def _write_out(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self.descriptor, data) :]
            except BlockingIOError:  # Whoever shares the output has made it non-blocking.
                _wait_for(self.descriptor, select.POLLOUT)
            except OSError:
                with self._changed:
                    self.dropped_lines += data.count(b"\n")
                return


class _Inlet:
    """It passes on whole lines, so that no log entry lands in the middle of one."""

    def __init__(self, outlet: Outlet, blocking: bool) -> None:
        self._outlet = outlet
        self._source, self.descriptor = os.pipe()
        os.set_blocking(self._source, False)
        os.set_blocking(self.descriptor, blocking)
        with suppress(AttributeError, OSError):  # Linux only.
            fcntl.fcntl(self._source, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._unfinished = b""
        self._reading = threading.Lock()
        threading.Thread(target=self._keep_reading, daemon=True, name="output").start()

    def pass_on(self, whole_lines: bool) -> None:
        with self._reading:
            data = self._unfinished
            with suppress(BlockingIOError):
                data += os.read(self._source, _PIPE_BYTES)
            end = data.rfind(b"\n") + 1
            if not whole_lines or len(data) - end > _LONGEST_LINE:
                end = len(data)
            self._unfinished = data[end:]
            if end:
                self._outlet.write(data[:end])

    def _keep_reading(self) -> None:
        while True:
            patience = _UNFINISHED_LINE_MS if self._unfinished else None
            self.pass_on(whole_lines=_wait_for(self._source, select.POLLIN, patience))


_outlets: dict[int, Outlet] = {}  # By standard descriptor. Empty until `start_buffering`.
_stand_ins: list[TextIO] = []  # For `sys.stdout` and `sys.stderr`.


def start_buffering() -> None:
    """From now on `write`, and children that are given an `inlet`, never wait for the output."""
    if _outlets:
        return
    while (null := os.open(os.devnull, os.O_RDWR)) <= 2:  # Or a socket would take a closed output's place.
        pass
    os.close(null)
    _outlets[2] = Outlet(2)
    _outlets[1] = _outlets[2] if os.path.sameopenfile(1, 2) else Outlet(1)
    atexit.register(flush)


def write(descriptor: int, text: str) -> None:
    """To standard output (1) or error (2). An output that fails stops nothing."""
    stream, original = (sys.stdout, sys.__stdout__) if descriptor == 1 else (sys.stderr, sys.__stderr__)
    if _outlets and (stream is original or stream in _stand_ins):
        _outlets[descriptor].write(text.encode(getattr(stream, "encoding", "utf-8"), "backslashreplace"))
    elif stream is not None:  # Perhaps the program's own, as in a notebook.
        with suppress(OSError, ValueError):
            stream.write(text)
            stream.flush()


def inlet(descriptor: int) -> int | None:
    """What a child should have as that descriptor. With None, it inherits ours."""
    return _outlets[descriptor].inlet() if _outlets else None


def dropped_lines() -> dict[str, int]:
    """Where both lead to the same place, all count as standard error's."""
    out, error = _outlets.get(1), _outlets.get(2)
    return {
        "stdout": 0 if out is None or out is error else out.dropped_lines,
        "stderr": 0 if error is None else error.dropped_lines,
    }


def flush() -> None:
    for outlet in set(_outlets.values()):
        outlet.flush()


@contextmanager
def diverted() -> Iterator[None]:
    """Buffer all that this process prints as well: other loggers' entries, a model on a thread, C code."""
    start_buffering()
    with ExitStack() as stack:
        for descriptor, stream, original, redirect in (
            (2, sys.stderr, sys.__stderr__, redirect_stderr),
            (1, sys.stdout, sys.__stdout__, redirect_stdout),
        ):
            outlet = _outlets[descriptor]
            if outlet.descriptor == descriptor:  # The copy stays open: a stalled write may be using it.
                outlet.descriptor = os.dup(descriptor)
            stack.callback(os.dup2, outlet.descriptor, descriptor)
            # C code may print while it holds the GIL, which the thread that empties the pipe needs.
            os.dup2(outlet.inlet(blocking=False), descriptor)
            if original is not None and stream is original:
                original.flush()
                stack.callback(original.flush)
                stand_in = stack.enter_context(redirect(_stand_in(outlet, original.encoding)))
                stack.callback(stand_in.flush)
        stack.callback(flush)
        yield


def _stand_in(outlet: Outlet, encoding: str) -> TextIO:
    """It is never closed, since a logger that was made meanwhile keeps it."""
    stream = open(outlet.inlet(), "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115
    _stand_ins.append(stream)
    return stream


def _is_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:
        return False


def _wait_for(descriptor: int, event: int, milliseconds: int | None = None) -> bool:
    poll = select.poll()
    poll.register(descriptor, event)
    return bool(poll.poll(milliseconds))
