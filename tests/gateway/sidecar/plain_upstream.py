"""A FastAPI model that knows nothing of batching. Marked values make it misbehave in the usual ways."""

import asyncio
import gzip
import json
import os
from collections import Counter

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, RedirectResponse, StreamingResponse
from holding import hold

app = FastAPI()
calls, attempts, state = [], Counter(), {"ready": True}


class Refusal(Exception):
    pass


@app.exception_handler(Refusal)
async def refuse(request, error):
    status, text, *headers = error.args
    return JSONResponse({"detail": text}, status, *headers)


async def take(request, rows):
    marks = [row for row in rows if isinstance(row, str)]
    if "hold" in marks:
        await asyncio.to_thread(hold)
        return
    calls.append({"rows": rows, "headers": dict(request.headers), "query": request.url.query})
    if "exit" in marks:
        os._exit(1)
    for mark in marks:
        kind, _, number = mark.partition(" ")
        if kind == "status":
            raise Refusal(int(number), f"cannot take {rows}", {"x-why": "marked"})
        if kind == "busy" and attempts.update([mark]) is None and attempts[mark] <= 2:
            raise Refusal(int(number), "busy")
        if kind == "later":
            raise Refusal(503, "come back later", {"retry-after": number})
        if kind == "hang":
            await asyncio.sleep(1.5)
        if kind == "quota":
            raise Refusal(429, f"no quota for {rows}", {"retry-after": "60"})


@app.get("/health")
async def health():
    return Response(status_code=200 if state["ready"] else 503)


@app.post("/ready/{ready}")
async def set_ready(ready: bool):
    state["ready"] = ready


@app.get("/calls")
async def take_calls():
    taken, calls[:] = calls[:], []
    return Response(json.dumps(taken))


@app.post("/v1/models/{name}:predict")
async def predict(name: str, request: Request):
    try:
        body = json.loads(await request.body())
        rows = body["instances"]
    except (ValueError, KeyError):
        raise Refusal(400, "no instances") from None
    if name.startswith("unknown"):
        raise Refusal(404, f"no model {name}")
    await take(request, rows)
    if len(rows) > 4 and name in ("payload", "worded", "silent"):
        text = "batch-size must be <= 4" if name == "worded" else "no"
        raise Refusal(413 if name == "payload" else 400, text)
    results = rows
    if name == "pair":
        results = [rows[0], len(rows)]
    elif name == "drops":
        results = [row for row in rows if row != "drop"]
    elif name == "arrays":
        results = [str(row) for row in np.array(rows).tolist()]
    elif name == "whole" and len(rows) not in (1, 300):
        raise Refusal(400, "expected 1 or 300 values")
    reply = json.dumps({"predictions": results, "served_by": os.getpid(), "asked": body.get("parameters")})
    if name == "zipped":
        return Response(gzip.compress(reply.encode()), headers={"content-encoding": "gzip"})
    return Response(reply, media_type="application/json", headers={"x-model": "plain"})


@app.post("/v1/embeddings")
async def embeddings(request: Request):
    body = await request.json()
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    await take(request, texts)
    data = [{"object": "embedding", "index": i, "embedding": [len(t), 0.1]} for i, t in enumerate(texts)]
    tokens = sum(map(len, texts))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return {"object": "list", "model": body["model"], "data": data[::-1], "usage": usage}


@app.post("/classify")
async def classify(request: Request):
    body = await request.json()
    if body.get("stream"):
        return await events()
    texts = body["texts"]
    await take(request, texts)
    labels = [text.upper() * body.get("times", 1) for text in texts]
    return {"labels": labels, "lengths": [len(text) for text in texts], "classes": ["x", "y", "z"]}


@app.post("/upper")
async def upper(texts: list[str], request: Request):
    await take(request, texts)
    return [text.upper() for text in texts]


@app.post("/invocations")
async def invocations(request: Request):
    body = await request.json()
    return {"predictions": [sum(row.values()) for row in body["dataframe_records"]]}


@app.get("/events")
async def events():
    async def parts():
        yield "data: first\n\n"
        await asyncio.to_thread(hold)
        yield "data: second\n\n"

    return StreamingResponse(parts(), media_type="text/event-stream")


@app.post("/v1/models/moved/versions/1:predict")
@app.get("/moved")
async def moved(request: Request):
    return RedirectResponse(f"{request.base_url}calls", 307)


@app.api_route("/echo/{rest:path}", methods=["GET", "HEAD", "POST", "PUT", "DELETE"])
async def echo(request: Request):
    seen = {"target": request.scope["raw_path"].decode(), "query": request.url.query}
    seen |= {"method": request.method, "headers": dict(request.headers)}
    reply = Response(await request.body(), 201, {"x-seen": json.dumps(seen)}, "application/x-odd")
    reply.set_cookie("a", "1")
    reply.set_cookie("b", "2")
    return reply
