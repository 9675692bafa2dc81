"""MLServer with adaptive batching. The model runs in the server's own process, which is faster."""

import asyncio

import shared_model as shared
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceRequest, InferenceResponse


class Predictor(MLModel):
    async def load(self) -> bool:
        self.model = shared.load()
        return True

    async def predict(self, payload: InferenceRequest) -> InferenceResponse:
        tensor = payload.inputs[0]
        text = tensor.datatype == "BYTES"
        batch = shared.stack(list(tensor.data)) if text else NumpyCodec.decode_input(tensor)
        answers = await asyncio.to_thread(self.model, batch) if shared.IN_THREAD else self.model(batch)
        output = NumpyCodec.encode_output("y", answers)
        return InferenceResponse(model_name=self.name, outputs=[output])


async def main() -> None:
    settings = Settings(
        host=shared.HOST,
        http_port=shared.PORT,
        grpc_port=0,
        debug=False,  # Also turns the access log off.
        metrics_endpoint=None,
        gzip_enabled=False,
        parallel_workers=0,
    )
    model = ModelSettings(
        name="predict",
        implementation="serve_mlserver.Predictor",
        max_batch_size=shared.MAX_BATCH,
        max_batch_time=shared.WAIT_MS / 1000,  # Zero would turn batching off.
    )
    await MLServer(settings).start([model])


if __name__ == "__main__":
    uvloop.run(main())
