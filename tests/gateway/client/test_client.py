import asyncio
import io
import multiprocessing
import socket
import threading

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import carpool
from tests.serving import free_port, serving, wait_until, write

MODELS = """
    import carpool, numpy as np
    from PIL import Image
    from holding import hold

    @carpool.model
    def echo(items: list, *, extra: dict | None = None, word: str = ""):
        if "hold" in items:
            hold()
        said = [[item, extra, word] for item in items] if extra or word else items
        return [ValueError("no, thanks") if item == "bad" else one for item, one in zip(items, said)]

    @carpool.model
    def arrays(x: np.ndarray, y: np.ndarray, *, ragged: bool = False):
        return [{"n": [0] * n} for n in range(len(x))] if ragged else {"sum": x + y, "x": x}

    @carpool.model
    def double(x: np.ndarray):
        return x + x

    @carpool.model
    def turn(images: list[Image.Image], label: list[str]):
        return [image.transpose(Image.Transpose.ROTATE_90) for image in images]

    @carpool.model
    def sizes(images: list[Image.Image]):
        return [image.size for image in images]

    @carpool.model
    def spell(texts: list[str]):
        for letter in texts[0]:
            if letter == "_":
                hold()
            yield [ValueError("unspeakable") if letter == "!" else letter * (200_000 if letter == "W" else 1)]
"""
# In a file of its own, so that only one worker imports pandas.
TABLE = """
    import carpool, pandas as pd

    @carpool.model(output_orient="split")
    def table(rows: pd.DataFrame):
        return rows
"""
ADD = """
    import carpool

    @carpool.model
    class Add:
        def __init__(self, step={}):
            self.step = step

        def __call__(self, numbers: list[int]) -> list[int]:
            return [number + self.step for number in numbers]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    for version in (1, 2):
        write(folder, f"models/add/{version}/model.py", ADD.format(version))
    flags = ("--allow-control", "--allow-model-upload", "--api-keys", "user", "--admin-key", "boss")
    with serving(folder, "models", write(folder, "table.py", TABLE), *flags, source=MODELS) as server:
        server.http.headers["x-api-key"] = "user"
        yield server


@pytest.fixture
def client(server):
    with carpool.Client(server.url, api_key="boss") as client:
        yield client


def refusal(call, *args, **options):
    with pytest.raises(carpool.ClientError) as caught:
        call(*args, **options)
    return caught.value


def test_json_parameters_and_versions(client):
    value = {"id": 2**63 + 1, "text": "é\n", "list": [1.5, None]}
    assert client.infer("echo", value) == value
    parameters = {"extra": {"a": [1]}, "word": "1 & 2"}
    assert client.infer("echo", 0, parameters=parameters, priority=1) == [0, {"a": [1]}, "1 & 2"]
    assert (client.infer("add", [1, 2], batch=True), client.infer("add", 1, version=1)) == ([3, 4], 2)
    with pytest.raises(TypeError, match="parameters="):
        client.infer("echo", 1, word="x")


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_arrays_keep_their_type_and_every_value(server, compression):
    x = np.array([[0.1, np.nan], [np.inf, -2]], np.float32)
    with carpool.Client(server.url, api_key="user", compression=compression) as client:
        np.testing.assert_array_equal(client.infer("double", x), x + x, strict=True)
        named = client.infer("arrays", {"x": x, "y": x})
    assert named.keys() == {"sum", "x"} and named["sum"].flags.writeable
    np.testing.assert_array_equal(named["x"], x, strict=True)


def test_arrays_where_tensors_do_not_fit(client):
    x = np.ones(2)
    assert client.infer("arrays", {"x": x, "y": x}, parameters={"ragged": True}) == [{"n": []}, {"n": [0]}]
    assert client.infer("double", np.array(["a", "b"])).tolist() == ["aa", "bb"]
    assert client.infer("add", np.array([1, 2])).tolist() == [3, 4]
    assert client.infer("double", x, output="json") == [2, 2]


def test_a_table_comes_back_with_its_index(client):
    frame = pd.DataFrame(
        {"zip": ["02134", "NA"], "n": [2**62 + 1, 2], "x": [np.inf, np.nan]}, index=["p", "q"]
    )
    pd.testing.assert_frame_equal(client.infer("table", frame), frame)
    pd.testing.assert_series_equal(client.infer("add", frame["n"]), frame["n"].rename(None) + 2)
    assert client.infer("table", pd.DataFrame([[1, 2]])).to_numpy().tolist() == [[1, 2]]


def test_files_and_images(client, tmp_path):
    image = Image.new("RGB", (4, 2))
    image.save(path := tmp_path / 'a "b".png')
    assert client.infer("sizes", image) == client.infer("sizes", path.read_bytes()) == [4, 2]
    assert client.infer("sizes", np.zeros((2, 4, 3), np.uint8), output="json") in ([4, 2], [[4, 2]])
    with path.open("rb") as file:
        assert client.infer("sizes", [path, file, image]) == [[4, 2]] * 3
    assert client.infer("sizes", [image]) == [[4, 2]]
    assert Image.open(io.BytesIO(client.infer("turn", {"images": path, "label": "x"}))).size == (2, 4)
    assert client.infer("table", write(tmp_path, "t.csv", "a,b\n1,x\n")) == [{"a": 1, "b": "x"}]


def test_many_requests_at_once(server, client):
    (results,) = server.together(
        lambda: client.infer("echo", "hold"), [lambda: client.infer_many("echo", range(20))], queued=20
    )
    assert results == list(range(20))
    mixed = client.infer_many("echo", ["a", "bad", "c"], concurrency=2, return_errors=True)
    assert (mixed[0], mixed[1].status, mixed[2]) == ("a", 400, "c")
    assert str(refusal(client.infer_many, "echo", ["a", "bad"])) == "no, thanks"


def test_streams(server, client):
    chunks = client.stream("spell", "a_W")
    assert next(chunks) == "a"
    server.gate.wait_held()
    server.gate.release()
    assert list(chunks) == ["_", "W" * 200_000]
    assert client.infer("spell", "abc") == "abc"
    assert list(client.stream("echo", 1)) == [1]
    broken = client.stream("spell", "a!")
    assert (next(broken), str(refusal(next, broken))) == ("a", "unspeakable")


def test_leaving_a_stream_ends_its_request(server, client):
    for _ in client.stream("spell", "a_b"):
        server.gate.wait_held()
        break
    wait_until(lambda: server.metric("carpool_requests_total", model="spell", status="499"))
    server.gate.release()


def test_errors(server, client):
    assert refusal(client.infer, "nope", 1).status == 404
    assert refusal(carpool.Client(server.url).wait_until_ready, "echo").status == 401
    late = server.later(refusal, client.infer, "echo", "hold", timeout=0.3)
    server.gate.wait_held()
    assert late.result().status == 504
    server.gate.release()
    nobody = carpool.Client(f"127.0.0.1:{free_port()}")
    assert refusal(nobody.infer, "echo", 1).status is None
    assert "not ready after 0.1 s" in str(refusal(nobody.wait_until_ready, timeout=0.1))


def test_metadata_load_and_unload(client):
    assert "model_repository" in client.extensions()
    assert client.metadata("add")["versions"] == ["1", "2"]
    client.load("sent", {"step": 10}, files={"1/model.py": ADD.format(0).replace("\n    ", "\n").encode()})
    client.wait_until_ready("sent", 1)
    assert client.infer("sent", 1) == 11
    assert {"name": "sent", "version": "1", "state": "READY", "reason": ""} in client.models()
    client.unload("sent")
    assert not client.is_ready("sent")


def test_the_sync_client_works_in_a_loop_in_threads_and_after_a_fork(server, client):
    async def inside():
        return client.infer("echo", 1)

    assert asyncio.run(inside()) == 1
    assert [one.result() for one in [server.later(client.infer, "echo", n) for n in range(8)]] == list(
        range(8)
    )
    child = multiprocessing.get_context("fork").Process(target=client.infer, args=("echo", 2), daemon=True)
    child.start()
    child.join(30)
    assert (child.exitcode, client.infer("echo", 3)) == (0, 3)


def test_a_dropped_client_leaves_no_thread(server):
    before = set(threading.enumerate())
    assert carpool.Client(server.url, api_key="user").is_ready()
    wait_until(lambda: not any(one.name == "carpool-client" for one in set(threading.enumerate()) - before))


def test_the_async_client(server):
    async def use():
        async with carpool.AsyncClient(server.url, api_key="user") as client:
            await client.wait_until_ready()
            return await client.infer_many("add", [1, 2]), [one async for one in client.stream("spell", "ab")]

    assert asyncio.run(use()) == ([3, 4], ["a", "b"])


def test_waiting_until_stopped():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = carpool.Client(f"127.0.0.1:{listener.getsockname()[1]}")
        assert "had not stopped" in str(refusal(client.wait_until_stopped, timeout=0.1))
    with client:
        client.wait_until_stopped()
        assert not client.is_ready()
