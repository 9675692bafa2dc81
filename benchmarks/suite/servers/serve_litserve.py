"""LitServe: one uvicorn process and one batching worker. Answers come back over ZeroMQ."""

import os
from typing import Any

import litserve as ls
import shared_model as shared


class Predictor(ls.LitAPI):
    def setup(self, device: str) -> None:
        self.model = shared.load()

    # Annotations on these two hooks would become LitServe's schemas.
    def decode_request(self, request):
        return shared.stack([request]) if shared.MAX_BATCH == 1 else request  # Then `batch` is not called.

    def batch(self, inputs: list[Any]) -> Any:
        return shared.stack(inputs)

    def predict(self, x: Any) -> Any:
        return self.model(x)

    def unbatch(self, output: Any) -> Any:
        return output.tolist()

    def encode_response(self, output):
        return output[0].tolist() if shared.MAX_BATCH == 1 else output


if __name__ == "__main__":
    api = Predictor(max_batch_size=shared.MAX_BATCH, batch_timeout=shared.WAIT_MS / 1000)
    timeout = int(os.environ.get("QUEUE_MS", "30000")) / 1000
    server = ls.LitServer(api, accelerator="cpu", devices=1, fast_queue=True, timeout=timeout)
    server.run(
        host=shared.HOST,
        port=shared.PORT,
        log_level="warning",
        generate_client_file=False,
        access_log=False,
        loop="uvloop",
        http="httptools",
    )
