"""BentoML with adaptive batching.

It has no wait setting: it fits its own, and answers 503 to what would outlast `max_latency_ms`.
"""

import os
import sys

import bentoml
import shared_model as shared

Row = {"forest": dict[str, float], "length": str, "minilm": str, "resnet": str}.get(shared.MODEL, list[float])
Answer = int if shared.MODEL == "length" else list[float]


@bentoml.service(workers=1, metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Predictor:
    def __init__(self) -> None:
        self.model = shared.load()

    @bentoml.api(
        batchable=True,
        max_batch_size=shared.MAX_BATCH,
        max_latency_ms=shared.DEADLINE_MS or int(os.environ["MAX_LATENCY_MS"]),
    )
    def predict(self, rows: list[Row]) -> list[Answer]:
        answers: list[Answer] = self.model(shared.stack(rows)).tolist()
        return answers


if __name__ == "__main__":
    command = [sys.executable, "-m", "bentoml", "serve", "serve_bentoml:Predictor"]
    command += ["--host", shared.HOST, "--port", str(shared.PORT)]
    os.execv(sys.executable, [*command, "--working-dir", os.path.dirname(__file__)])
