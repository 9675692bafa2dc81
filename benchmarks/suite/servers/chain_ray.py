"""The chain as Ray Serve deployments, composed with handles."""

from serve_ray import run_application  # It sets Ray's variables, so it comes first.

# isort: split
import asyncio
from typing import Any

import chain_stages
import numpy as np
import orjson
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

deployment = serve.deployment(
    max_ongoing_requests=4096, logging_config={"enable_access_log": False}, ray_actor_options={"num_cpus": 0}
)


@deployment
class Stage:
    def __init__(self, name: str) -> None:
        self.name = name

    @serve.batch(max_batch_size=chain_stages.MAX_BATCH, batch_wait_timeout_s=0)
    async def __call__(self, rows: list[Any]) -> Any:
        return (await asyncio.to_thread(chain_stages.run, self.name, np.array(rows))).tolist()


@deployment
class Chain:
    def __init__(self, *stages: Any) -> None:
        self.stages = stages

    async def __call__(self, request: Request) -> Response:
        row = orjson.loads(await request.body())
        for stage in self.stages:
            row = await stage.remote(row)
        return Response(orjson.dumps(row), media_type="application/json")


if __name__ == "__main__":
    run_application(Chain.bind(*(Stage.options(name=name).bind(name) for name in chain_stages.COSTS)))
