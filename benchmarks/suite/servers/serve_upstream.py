"""What the sidecar stands before: a server that takes a list of rows, and does no batching of its own."""

import msgspec
import shared_model as shared
from aiohttp import web

model = shared.load()


async def predict(request: web.Request) -> web.Response:
    rows = msgspec.json.decode(await request.read())["rows"]
    answers = model(shared.stack(rows)).tolist()
    return web.Response(body=msgspec.json.encode(answers), content_type="application/json")


async def health(request: web.Request) -> web.Response:
    return web.Response()


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/predict", predict), web.get("/health", health)])
    web.run_app(app, path="upstream.sock", access_log=None)
