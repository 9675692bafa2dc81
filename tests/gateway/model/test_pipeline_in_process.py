"""Pipelines with no server, and with their workers on threads."""

import asyncio
import functools

import numpy as np
import pytest

import carpool
from carpool.batching.pace import Pace
from carpool.config.settings import load_settings
from carpool.errors import StartupError
from carpool.serving.registry import Registry


@carpool.model
class Scale:
    def __call__(self, rows: np.ndarray, *, by: int = 2):
        if (rows < 0).any():
            raise ValueError("negative")
        return by * rows


@carpool.model
def letters(texts: list[str]):
    yield [text[0] for text in texts]
    yield [text[1] for text in texts]


@carpool.pipeline
async def total(numbers: list[int]) -> int:
    scaled = await carpool.call("scale", np.array([numbers]), parameters={"by": 3})
    return int(scaled.sum())


def test_with_no_server_a_call_runs_the_decorated_model():
    assert asyncio.run(total([1, 2])) == 9
    assert asyncio.run(carpool.call("total", [[1], [2]], batch=True)) == [3, 6]
    assert asyncio.run(carpool.call("letters", "abc")) == "ab"
    assert asyncio.run(carpool.call("scale", [[1]], output="array")).shape == (1, 1)
    with pytest.raises(carpool.ClientError, match="stage 'scale': negative") as caught:
        asyncio.run(total([-1]))
    assert caught.value.status == 400
    with pytest.raises(carpool.ClientError, match="no model 'absent'"):
        asyncio.run(carpool.call("absent", 1))


def test_lambda_serves_a_pipeline_on_threads():
    handler = carpool.lambda_handler(Scale, total)
    event = {"version": "2.0", "rawPath": "/total", "body": "[1, 2]", "headers": {}}
    event["requestContext"] = {"http": {"method": "POST", "path": "/total", "sourceIp": "127.0.0.1"}}
    assert handler(event, None)["body"] == "9"


def blocking(texts: list[str]):
    return texts


async def mixed(rows: np.ndarray, text: str):
    return text


async def lost(text: str):
    return await carpool.call("absent", text)


@pytest.mark.parametrize(
    ("decorator", "function", "complaint"),
    [
        (carpool.model(concurrency=2), blocking, "concurrency is for a model written with async def"),
        (carpool.pipeline, blocking, "write it with async def"),
        (carpool.pipeline, mixed, "only one of the two kinds"),
        (carpool.pipeline(max_batch_size=4), lost, "set max_batch_size on its stages"),
        (carpool.pipeline(example="a"), lost, "its own example: stage 'absent'"),
    ],
)
def test_what_cannot_work_stops_the_start(decorator, function, complaint):
    target = decorator(functools.wraps(function)(functools.partial(function)))

    async def start():
        await Registry(load_settings([target], {}), in_process=True).start()

    with pytest.raises(StartupError, match=complaint):
        asyncio.run(start())


def test_requests_are_refused_at_the_door_only_while_many_end_late():
    pace = Pace()
    for _ in range(100):
        pace.in_time(0.2, 100)
    assert not pace.refuses(0.0, 0.25, 200)
    for _ in range(8):
        pace.late(0.0, 0.25, 200)
    assert pace.refuses(0.0, 0.25, 200)
    assert (
        not pace.refuses(0.0, 0.25, 50)
        and not pace.refuses(0.0, 30.0, 200)
        and not pace.refuses(0.0, 0.001, 0)
    )
    assert not pace.refuses(5.0, 5.25, 200)
