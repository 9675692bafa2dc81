"""A workload's requests to one server, over HTTP or gRPC: a channel that checks, and a tool that times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import uvloop

from carpool.tools.bench.endpoint import Endpoint
from carpool.tools.bench.generator import ask
from carpool.tools.bench.grpc_channel import GrpcChannel
from carpool.tools.bench.http import HttpChannel

from . import h2load, traffic, wire, wrk
from .workloads import Workload


class HttpCaller:
    def __init__(
        self, port: int, form: str, workload: Workload, items: Sequence[Any], headers: Mapping[str, str]
    ) -> None:
        self._url = f"http://127.0.0.1:{port}{wire.path(form)}"
        requests = [wire.encode(form, workload.model, item) for item in items]
        self.probe = HttpChannel(self._url, requests[:1], headers)
        deadline = {"x-timeout-ms": str(workload.deadline_ms)} if workload.deadline_ms else {}
        self._workload, self._path, self._requests = workload, wire.path(form), requests
        self._headers = {**headers, **deadline}

    @cached_property
    def channel(self) -> HttpChannel:
        channel = HttpChannel(self._url, self._requests, self._headers)
        if self._workload.traffic:
            channel.requests = traffic.prepare(
                self._workload.traffic, self._path, self._requests, self._headers
            )
            channel.size = len(channel.requests)
        return channel

    def time(self, connections: int, seconds: int) -> dict[str, Any]:
        return wrk.measure(self._url, self.channel.requests, connections, seconds)


class GrpcCaller:
    def __init__(self, port: int, items: Sequence[Any]) -> None:
        self._url = f"http://127.0.0.1:{port}/inference.GRPCInferenceService/ModelInfer"
        self._messages = [wire.grpc_message(item) for item in items]
        endpoint = Endpoint(f"grpc://127.0.0.1:{port}", "grpc", "predict", headers={})
        self.probe = self.channel = GrpcChannel(endpoint, self._messages)

    def time(self, calls: int, seconds: int) -> dict[str, Any]:
        """h2load can send only one message: the first."""
        return h2load.measure(self._url, self._messages[0], uvloop.run(self._reply_size()), calls, seconds)

    async def _reply_size(self) -> int:
        try:
            flight = await ask(self.probe, 0, timeout_s=10)
        finally:
            await self.probe.close()
        if flight.status != 200:
            raise ConnectionError(flight.describe())
        return len(flight.body)
