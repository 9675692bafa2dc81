"""Ray Serve with @serve.batch and one replica, in its throughput-optimised mode.

The replica itself listens on PORT, which is faster than going through Serve's proxy.
Ray also opens one port on all interfaces: one reason why the suite runs in a network namespace.
"""

# Ray reads its settings when it is imported.

import asyncio
import os
import signal
from pathlib import Path
from typing import Any

import shared_model as shared

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Otherwise Ray swaps 127.0.0.1 for an outside address.
    RAY_SERVE_THROUGHPUT_OPTIMIZED="1",
    RAY_SERVE_ENABLE_DIRECT_INGRESS="1",
    RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT=str(shared.PORT),
    RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT=str(shared.PORT + 1),
    RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S="0",
)

import orjson
import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response


@serve.deployment(
    max_ongoing_requests=shared.MAX_QUEUE or 4096,
    max_queued_requests=1 if shared.MAX_QUEUE else -1,
    logging_config={"enable_access_log": False},
)
class Predictor:
    def __init__(self) -> None:
        self.model = shared.load()
        self.parse = shared.parser(orjson.loads)

    @serve.batch(max_batch_size=shared.MAX_BATCH, batch_wait_timeout_s=shared.WAIT_MS / 1000)
    async def predict(self, rows: list[Any]) -> Any:
        batch = shared.stack(rows)
        answers = await asyncio.to_thread(self.model, batch) if shared.IN_THREAD else self.model(batch)
        return answers.tolist()

    async def __call__(self, request: Request) -> Response:
        answer = await self.predict(self.parse(await request.body()))
        return Response(orjson.dumps(answer), media_type="application/json")


def run_application(application: Any) -> None:
    # Even with usage statistics off, Ray queries the cloud metadata addresses unless
    # ~/ray_bootstrap_config.yaml exists. Give it a home, in the working directory, with one.
    os.environ["HOME"] = os.getcwd()
    Path("ray_bootstrap_config.yaml").write_text("{}\n")
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        _node_ip_address=shared.HOST,
        _temp_dir=os.getcwd(),
    )
    serve.start(http_options={"host": shared.HOST, "port": shared.PORT + 2})
    serve.run(application, route_prefix="/predict")
    signal.pause()


if __name__ == "__main__":
    run_application(Predictor.bind())
