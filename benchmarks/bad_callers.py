"""Good requests beside ones that raise or kill the worker, over HTTP. It takes about 15 s a line.

python -m benchmarks.bad_callers -s carpool unbatched mosec triton -l 0.05 0.2 killer
"""

from __future__ import annotations

import argparse
import asyncio
import time
from collections import Counter
from random import Random
from statistics import median

import aiohttp
import uvloop

from .suite import cache, wire
from .suite.processes import enter_loopback_namespace, serving
from .suite.rivals import ROOT, SERVERS

GOOD, RAISES, KILLS = 1.0, -1.0, -2.0  # A row's first value; see `fragile` in the servers' shared model.
KILLER_AT, RETRY_PAUSE = 1.0, 0.05
GRACE = 0.05  # For a 504 to arrive.


class Callers:
    def __init__(self, session: aiohttp.ClientSession, port: int, form: str, timeout: float) -> None:
        self._session, self._form, self._timeout = session, form, timeout
        self._url = f"http://127.0.0.1:{port}{wire.path(form)}"
        self.good: list[tuple[float, str, float]] = []  # When each was sent, how it ended, and how soon.
        self.blamed_at: float | None = None

    async def ask(self, kind: float, number: float = 0.0) -> str:
        request = wire.encode(self._form, "fragile", [kind, number, 0.0, 0.0])
        headers = {**request.headers, "x-timeout-ms": str(round(1000 * self._timeout))}
        try:
            async with asyncio.timeout(self._timeout + GRACE):
                reply = await self._session.post(self._url, data=request.body, headers=headers)
                body = await reply.read()
        except TimeoutError:
            return "late"
        except aiohttp.ClientError:
            return "failed"
        if reply.status == 200:
            return "answered" if wire.decode(self._form, body) == [kind + number] else "wrong"
        return {429: "refused", 503: "refused", 408: "late", 504: "late"}.get(reply.status, "failed")

    async def ask_good(self, number: float) -> None:
        sent = time.monotonic()
        self.good.append((sent, await self.ask(GOOD, number), time.monotonic() - sent))

    async def retry_killer(self, until: float) -> None:
        await asyncio.sleep(KILLER_AT)
        while time.monotonic() < until:
            if await self.ask(KILLS) == "failed":
                self.blamed_at = self.blamed_at or time.monotonic()
            await asyncio.sleep(RETRY_PAUSE)


async def measure(port: int, form: str, load: str, seconds: float, seed: int) -> str:
    rate, timeout, share = (50, 3.0, 0.0) if load == "killer" else (200, 1.0, float(load))
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        callers, chance = Callers(session, port, form, timeout), Random(seed)
        async with asyncio.timeout(60):
            while await callers.ask(GOOD) != "answered":
                await asyncio.sleep(0.1)
        at = time.monotonic()
        until = at + seconds
        async with asyncio.TaskGroup() as tasks:
            if load == "killer":
                tasks.create_task(callers.retry_killer(until))
            while (at := at + chance.expovariate(rate)) < until:
                await asyncio.sleep(at - time.monotonic())
                number = float(chance.randrange(10**9))
                bad = chance.random() < share
                tasks.create_task(callers.ask(RAISES, number) if bad else callers.ask_good(number))
    ends = Counter(end for _, end, _ in callers.good)
    wait = median([took for _, end, took in callers.good if end == "refused"] or [0])
    line = f"{ends['answered']} of {ends.total()} | {ends['refused']} | {1000 * wait:.0f} ms"
    line += f" | {ends['late']} | {ends['failed']} | {ends['wrong']} |"
    if callers.blamed_at is not None:
        lost = sum(sent > callers.blamed_at and end != "answered" for sent, end, _ in callers.good)
        line += f" {lost} lost after the killer's first error"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-s", "--servers", nargs="+", default=["carpool", "unbatched", "mosec", "triton"])
    parser.add_argument(
        "-l", "--loads", nargs="+", default=["0.05", "0.2", "killer"], help="shares, or killer"
    )
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--seed", type=int, default=11)
    arguments = parser.parse_args()
    enter_loopback_namespace()
    print("| Load | Server | Good answered | Refused | Their median wait | Late | Failed | Wrong |")
    for load in arguments.loads:
        for title in arguments.servers:
            name, settings = ("carpool", {"MAX_BATCH": "1"}) if title == "unbatched" else (title, {})
            if not cache.python(SERVERS[name].environment).exists():
                raise SystemExit(f"first run: python -m benchmarks.compare install -s {name}")
            settings["LOAD_SECONDS"] = "2" if load == "killer" else "0"
            with serving(name, "fragile", settings, ROOT) as server:
                line = uvloop.run(
                    measure(server.port, SERVERS[name].wire, load, arguments.seconds, arguments.seed)
                )
            print(f"| {load} | {title} | {line}", flush=True)


if __name__ == "__main__":
    main()
