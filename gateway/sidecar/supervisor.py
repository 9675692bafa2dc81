"""Runs the upstream's command, starts it again when it ends, and never leaves it behind."""

from __future__ import annotations

import asyncio
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from .. import output
from ..errors import StartupError
from ..logs import log
from ..runners.upstream.upstream import Upstream

STOP_SECONDS = 10.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 10.0

# The leader of the command's process group. Its input closes when the sidecar ends, however it ends.
_GUARD = """
import os, signal
for name in signal.SIGTERM, signal.SIGINT, signal.SIGHUP:
    signal.signal(name, signal.SIG_IGN)
os.read(0, 1)
os.killpg(0, signal.SIGKILL)
"""


class _Run:
    """The command and whatever it starts, in a group that Ctrl-C does not reach: the sidecar drains first."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        guard = [sys.executable, "-I", "-S", "-c", _GUARD]
        self._guard = subprocess.Popen(guard, stdin=subprocess.PIPE, process_group=0)
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output.inlet(1),
                stderr=output.inlet(2),
                env=environment,
                process_group=self._guard.pid,
            )
        except OSError:
            self._guard.communicate()
            raise
        self._process = process
        self.ended = asyncio.ensure_future(asyncio.to_thread(process.wait))

    async def stop(self) -> None:
        try:
            self._signal(signal.SIGTERM)
            await asyncio.wait([self.ended], timeout=STOP_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._guard.communicate()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)
            if not self.ended.done() and os.getpgid(self._process.pid) != self._guard.pid:
                os.killpg(self._process.pid, number)  # It has made a group of its own.


class Supervisor:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], upstream: Upstream) -> None:
        self._command, self._environment, self._upstream = command, environment, upstream
        self._name = shlex.quote(command[0])
        self._run: _Run | None = None
        self._keeper: asyncio.Task[None] | None = None
        self._served = False

    async def start(self) -> None:
        """Return once the upstream is ready. A command that ends before that is taken to be wrong."""
        try:
            self._run = run = _Run(self._command, self._environment)
        except OSError as error:
            raise StartupError(f"cannot start {self._name}: {error.strerror}") from None
        ready = asyncio.create_task(self._upstream.wait_ready())
        try:
            await asyncio.wait([ready, run.ended], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
        if run.ended.done():
            raise StartupError(f"{self._name} {_how(run.ended.result())} before the upstream was ready")
        self._served = True
        self._upstream.on_change.append(self._notice)
        self._keeper = asyncio.create_task(self._keep())

    async def stop(self) -> None:
        if self._keeper is not None:
            self._keeper.cancel()
            await asyncio.gather(self._keeper, return_exceptions=True)
        await self._end_run()

    def _notice(self) -> None:
        self._served |= self._upstream.ready

    async def _end_run(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            await run.stop()

    async def _keep(self) -> None:
        pause = 0.0
        while True:
            if self._run is not None:
                began = time.monotonic()
                how = _how(await asyncio.shield(self._run.ended))
                await self._end_run()
                log.warning(
                    "%s %s after %.1f s; starting it again", self._name, how, time.monotonic() - began
                )
            if len(self._upstream.replicas) == 1:
                self._upstream.replicas[0].mark_down("its process has ended")
            pause = _FIRST_PAUSE if self._served else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)
            self._served = False
            try:
                self._run = _Run(self._command, self._environment)
            except OSError as error:
                log.error("cannot start %s: %s", self._name, error.strerror)


def _how(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
