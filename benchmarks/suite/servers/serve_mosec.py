"""mosec: a Rust HTTP front and batcher before one Python worker.

With DECODE_STAGE=1, photos are decoded by a worker of their own, so that decoding overlaps the model.
"""

import os
import sys
from typing import Any

import numpy as np
import orjson
import shared_model as shared
from mosec import Server, Worker

DECODE_STAGE = os.environ.get("DECODE_STAGE") == "1"
parse = shared.parser(orjson.loads)
stack = np.stack if DECODE_STAGE else shared.stack


class Decoder(Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: bytes) -> np.ndarray:
        return shared.decode_photo(data)


class Predictor(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = shared.load()

    def deserialize(self, data: bytes) -> Any:
        return parse(data)

    def serialize(self, data: Any) -> bytes:
        return orjson.dumps(data)

    def forward(self, data: Any) -> Any:
        if shared.MANY_ROWS:
            alone = shared.MAX_BATCH == 1
            answers = [y.tolist() for y in shared.answer_each(self.model, [data] if alone else data)]
            return answers[0] if alone else answers
        if shared.MAX_BATCH == 1:  # mosec then passes the item itself.
            return self.model(stack([data]))[0].tolist()
        return self.model(stack(data)).tolist()


if __name__ == "__main__":
    # mosec reads its settings from the command line. Waits are whole milliseconds, and
    # max_wait_time=0 means "use --wait", so a wait of zero has to be given in both places.
    wait = int(shared.WAIT_MS)
    sys.argv[1:] = ["--address", shared.HOST, "--port", str(shared.PORT), "--log-level", "error"]
    sys.argv += ["--wait", str(wait), "--timeout", str(shared.DEADLINE_MS or 30_000)]
    sys.argv += ["--capacity", str(shared.MAX_QUEUE or 4096)]
    server = Server()
    if DECODE_STAGE:
        server.append_worker(Decoder, route="/predict")
    server.append_worker(Predictor, max_batch_size=shared.MAX_BATCH, max_wait_time=wait, route="/predict")
    server.run()
