"""The express lane with no socket, and its models on threads."""

import asyncio
import io
from contextlib import asynccontextmanager

from carpool.config.settings import load_settings
from carpool.server.asgi.app import build_app
from carpool.server.http.connection import Connection
from carpool.server.http.lane import Lane
from carpool.server.service import model_service
from tests.serving import PATIENCE
from tests.wire import read_response


@asynccontextmanager
async def lane_for(*targets, **options):
    service = model_service(load_settings(targets, options), in_process=True)
    await service.start()
    try:
        yield Lane(service, build_app(service))
    finally:
        await service.stop()


class Peer(asyncio.Transport):
    """A connection's transport, and the client at its other end."""

    def __init__(self, lane):
        super().__init__({"peername": ("192.0.2.7", 4711)})
        self.closed = self.ended = False
        self.received = b""
        self._news = asyncio.Event()
        self.connection = Connection(lane)
        self.connection.connection_made(self)

    def send(self, *segments):
        """Returns the connection's state after each."""
        states = []
        for segment in segments:
            self.connection.data_received(segment)
            states.append(self.connection.state)
        return states

    async def read(self):
        async with asyncio.timeout(PATIENCE):
            while b"\r\n\r\n" not in self.received:
                self._news.clear()
                await self._news.wait()
        unread = io.BytesIO(self.received)
        response = read_response(unread)
        self.received = unread.read()
        return response

    def write(self, data):
        self.received += data
        self._news.set()

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed

    def can_write_eof(self):
        return True

    def write_eof(self):
        self.ended = True

    def get_write_buffer_size(self):
        return 0

    def pause_reading(self):
        pass

    resume_reading = pause_reading
