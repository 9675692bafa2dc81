"""Messages between the front and a worker process: pickles, with large arrays sent beside them uncopied."""

from __future__ import annotations

import pickle
import socket
import struct
from typing import Any

# The length of all that follows, of the pickle, and the number of buffers. Their lengths come next.
HEADER = struct.Struct("<QQQ")
_LARGE = 16 << 10
_ALIGNMENT = 64


def pack(message: Any) -> list[bytes | memoryview]:
    buffers: list[memoryview] = []

    def set_aside(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes >= _LARGE:
            buffers.append(view)
        return view.nbytes < _LARGE

    body = pickle.dumps(message, protocol=5, buffer_callback=set_aside)
    if not buffers:
        return [HEADER.pack(len(body), len(body), 0) + body]
    parts: list[bytes | memoryview] = [struct.pack(f"<{len(buffers)}Q", *map(len, buffers)), body]
    size = 8 * len(buffers) + len(body)
    for view in buffers:
        padding = -size % _ALIGNMENT
        parts += [bytes(padding), view] if padding else [view]
        size += padding + len(view)
    return [HEADER.pack(size, len(body), len(buffers)), *parts]


def unpack(content: memoryview, pickled: int, count: int) -> Any:
    """The message from all that followed its header."""
    if not count:
        return pickle.loads(content)
    position = 8 * count + pickled
    buffers = []
    for length in struct.unpack_from(f"<{count}Q", content):
        position += -position % _ALIGNMENT
        buffers.append(content[position : position + length])
        position += length
    return pickle.loads(content[8 * count : 8 * count + pickled], buffers=buffers)


class Unpacker:
    """Collects a stream's bytes into messages."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes | bytearray) -> list[Any]:
        if not self._pending and len(data) >= HEADER.size:
            size, pickled, count = HEADER.unpack_from(data)
            if len(data) == HEADER.size + size:
                return [unpack(memoryview(data)[HEADER.size :], pickled, count)]
        self._pending += data
        messages = []
        while len(self._pending) >= HEADER.size:
            size, pickled, count = HEADER.unpack_from(self._pending)
            end = HEADER.size + size
            if len(self._pending) < end:
                break
            whole, self._pending = self._pending, self._pending[end:]
            messages.append(unpack(memoryview(whole)[HEADER.size : end], pickled, count))
        return messages


def receive(channel: socket.socket) -> Any:
    """The next message from a blocking socket. Raises EOFError once the other end has closed."""
    size, pickled, count = HEADER.unpack(_read(channel, HEADER.size))
    return unpack(_read(channel, size), pickled, count)


def send(channel: socket.socket, parts: list[bytes | memoryview]) -> None:
    for part in parts:
        channel.sendall(part)


def _read(channel: socket.socket, size: int) -> memoryview:
    view = memoryview(bytearray(size))
    filled = 0
    while filled < size:
        count = channel.recv_into(view[filled:], 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        filled += count
    return view
