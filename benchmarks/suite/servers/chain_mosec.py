"""The chain as mosec's stages."""

import os
import sys

import chain_stages
import numpy as np
from mosec import Server, Worker


class Stage(Worker):
    def forward(self, data: list[list[float]]) -> list[list[float]]:
        return chain_stages.run(os.environ["STAGE"], np.array(data)).tolist()


if __name__ == "__main__":
    sys.argv[1:] = ["--address", "127.0.0.1", "--port", os.environ["PORT"], "--log-level", "error"]
    sys.argv += ["--wait", "0", "--timeout", "30000", "--capacity", "4096"]
    server = Server()
    for name in chain_stages.COSTS:
        server.append_worker(
            Stage,
            max_batch_size=chain_stages.MAX_BATCH,
            max_wait_time=0,
            env=[{"STAGE": name}],
            route="/predict",
        )
    server.run()
