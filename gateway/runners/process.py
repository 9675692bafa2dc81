"""The default runner: a model in a process of its own."""

from __future__ import annotations

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Self

from .. import output
from .socket_replica import SocketReplica

_COMMAND = ["-P", "-u", "-c", "from carpool.worker.main import main; main()"]
_SOCKET_BUFFER = 4 << 20
_EXIT_SECONDS = 2.0


class ProcessReplica(SocketReplica):
    @classmethod
    async def start(cls, environment: Mapping[str, str], workdir: str | None) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            for end in (ours, theirs):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
            replica = cls(theirs.fileno(), environment, workdir)
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: replica, sock=ours)
        except BaseException:
            replica.kill()
            raise
        return replica

    def __init__(self, channel: int, environment: Mapping[str, str], workdir: str | None) -> None:
        super().__init__()
        self._reaped = False
        watched, self._lifeline = os.pipe()
        try:
            # In a session of its own, Ctrl-C passes it by and its children can be ended with it.
            self._process = subprocess.Popen(
                [sys.executable, *_COMMAND, str(channel), str(watched)],
                stdin=subprocess.DEVNULL,
                stdout=output.inlet(1),
                stderr=output.inlet(2),
                env={**os.environ, **environment},
                cwd=workdir,
                pass_fds=(channel, watched),
                start_new_session=True,
            )
        except OSError:
            os.close(self._lifeline)
            raise
        finally:
            os.close(watched)
        # The socket alone would not tell: a child that the model forked may hold it open.
        threading.Thread(target=self._wait, args=(asyncio.get_running_loop(),), daemon=True).start()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._reaped:
            asyncio.get_running_loop().call_later(_EXIT_SECONDS, self.kill)

    def kill(self) -> None:
        if not self._reaped:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def stop(self) -> None:
        if self._is_working:
            self.kill()
        self._hang_up()
        await asyncio.shield(self.ended)

    def _wait(self, loop: asyncio.AbstractEventLoop) -> None:
        self._process.wait()
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._exited)

    def _exited(self) -> None:
        self.kill()  # Whatever it started.
        self._reaped = True
        os.close(self._lifeline)
        self._hang_up()
        code = self._process.returncode
        self.lost(f"exited with status {code}" if code >= 0 else f"was ended: {signal.strsignal(-code)}")
