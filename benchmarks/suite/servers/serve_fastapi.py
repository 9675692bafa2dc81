"""Baseline: FastAPI on uvicorn, one model call per request, no batching."""

import orjson
import shared_model as shared
import uvicorn
from fastapi import FastAPI, Request, Response

app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
model = shared.load()
parse = shared.parser(orjson.loads)


@app.post("/predict")
async def predict(request: Request) -> Response:
    try:
        answer = model(shared.stack([parse(await request.body())]))
    except ValueError as error:
        return Response(str(error), 400)
    return Response(orjson.dumps(answer[0].tolist()), media_type="application/json")


if __name__ == "__main__":
    uvicorn.run(app, host=shared.HOST, port=shared.PORT, loop="uvloop", http="httptools", access_log=False)
