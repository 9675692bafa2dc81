"""A cached reply is the uncached one, byte for byte, for each kind of result in each protocol."""

import base64
import io
import subprocess

import PIL.Image
import pytest

from tests.serving import CARPOOL, PATIENCE, serving, write

MODELS = """
    import dataclasses, datetime, carpool, numpy as np, pandas as pd, PIL.Image

    @dataclasses.dataclass
    class Found:
        text: str
        vector: np.ndarray
        day: datetime.date

    def numbers(texts):
        return np.array([[len(text) / 3, np.nan if text == "a" else 1] for text in texts], np.float32)

    RESULTS = {
        "array": numbers,
        "arrays": lambda texts: list(numbers(texts)),
        "ragged": lambda texts: [np.arange(len(text), dtype=np.int16) for text in texts],
        "scalars": lambda texts: [np.float32(len(text) / 3) for text in texts],
        "mixed": lambda texts: [{"a": 1, "bb": 2.5}.get(text) for text in texts],
        "blobs": lambda texts: [text.encode() + b"\\xff" for text in texts],
        "named": lambda texts: {"text": texts, "vector": numbers(texts)},
        "objects": lambda texts: [Found(t, numbers([t])[0], datetime.date(2020, 1, len(t))) for t in texts],
        "table": lambda texts: pd.DataFrame({"text": texts, "day": pd.to_datetime([len(t) for t in texts])}),
        "series": lambda texts: pd.Series(numbers(texts)[:, 0], name="third"),
        "images": lambda texts: [PIL.Image.new("RGB", (len(text), 2)) for text in texts],
    }

    @carpool.model
    def rows(texts: list[str], *, kind: str = "array"):
        return RESULTS[kind](texts)

    @carpool.model(task="feature-extraction")
    def features(texts: list[str]):
        return numbers(texts)

    @carpool.model(output_orient="split")
    def split(texts: list[str]):
        return RESULTS["table"](texts)

    @carpool.model
    def pairs(left: list[str], right: list[int]):
        return [text * count for text, count in zip(left, right)]

    @carpool.model
    def widths(images: list[PIL.Image.Image]):
        return [image.width for image in images]

    @carpool.model(max_batch_size=2)
    def array(x: np.ndarray):
        return x * 2

    @carpool.model(keep_columns=["id"])
    def frame(rows: pd.DataFrame):
        return rows.x * 2
"""
KINDS = [
    "array",
    "arrays",
    "ragged",
    "scalars",
    "mixed",
    "blobs",
    "named",
    "objects",
    "table",
    "series",
    "images",
]
MANY = {"bentoml-is-batch-request": "true"}
FORMATS = [
    "*/*",
    "application/json",
    "application/jsonl",
    "application/msgpack",
    "application/x-npy",
    "application/octet-stream",
    "application/vnd.apache.arrow.stream",
    "application/vnd.apache.parquet",
    "text/csv",
    "image/jpeg",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with serving(folder, "--grpc-port=0", source=MODELS, cache_bytes=10_000_000) as server:
        yield server


def label(server, path, body, headers=None):
    """That of the cached reply, which has been compared with the uncached."""
    plain = server.post(path, json=body, headers={**(headers or {}), "Cache-Control": "no-cache"})
    cached = server.post(path, json=body, headers=headers)
    seen = [(one.status_code, one.headers["content-type"], one.content) for one in (cached, plain)]
    assert seen[0] == seen[1], (path, body, headers)
    assert plain.headers.get("x-cache") == ("miss" if plain.is_success else None)
    return cached.headers.get("x-cache")


@pytest.mark.parametrize("kind", KINDS)
def test_native_formats(server, kind):
    path = f"/rows?kind={kind}"
    for accept in FORMATS:
        first = label(server, path, ["a", "bb"], {"accept": accept, **MANY})
        second = label(server, path, ["ccc", "a"], {"accept": accept, **MANY})
        third = label(server, path, "bb", {"accept": accept})
        if accept == "*/*":
            assert (first, second, third) == ("miss", "partial", "hit")


@pytest.mark.parametrize("kind", KINDS)
def test_tensors(server, kind):
    for binary in (False, True):
        for texts in (["a", "bb"], ["ccc", "a"], ["bb"]):
            tensor = {"name": "texts", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
            body = {"id": "1", "inputs": [tensor], "parameters": {"kind": kind, "binary_data_output": binary}}
            last = label(server, "/v2/models/rows/infer", body)
        assert last == "hit"


@pytest.mark.parametrize(
    ("path", "envelope"),
    [
        ("/v1/models/rows:predict", lambda texts: {"instances": texts}),
        ("/v1/models/rows:predict", lambda texts: {"inputs": texts}),
        ("/v1/models/split:predict", lambda texts: {"inputs": texts}),
        ("/models/rows/invocations", lambda texts: {"inputs": texts}),
        ("/models/features", lambda texts: {"inputs": texts}),
        ("/v1/embeddings", lambda texts: {"model": "rows", "input": texts, "encoding_format": "base64"}),
        ("/split", lambda texts: {"texts": texts}),
        ("/pairs", lambda texts: [{"left": "x", "right": len(text)} for text in texts]),
    ],
)
def test_other_protocols(server, path, envelope, request):
    own = request.node.name
    batches = ([own, own + "a"], [own + "bb", own], [own + "a"])
    assert [label(server, path, envelope(texts)) for texts in batches] == ["miss", "partial", "hit"]


def test_arrays_and_tables_are_remembered_whole(server):
    bodies = [[[1], [2], [3]], [[1], [2], [3]], [[1], [2]], [[1.0], [2.0]], [1, 2], [1]]
    assert [label(server, "/array", body) for body in bodies] == ["miss", "hit", *["miss"] * 4]
    bodies = [[{"id": 1, "x": 1}], [{"id": 1, "x": 1}], [{"id": 2, "x": 1}], {"id": 2, "x": 1}]
    assert [label(server, "/frame", body) for body in bodies] == ["miss", "hit", "miss", "miss"]
    names = ("hits_total", "misses_total", "entries")
    assert [server.metric(f"carpool_cache_{name}", model="frame") for name in names] == [1, 3, 3]
    assert server.metric("carpool_cache_bytes", model="frame") > 900


def test_grpc(server):
    import grpc

    from carpool.server.grpc.messages import parse

    message = parse("ModelInferRequest", b"")
    message.model_name, message.id = "rows", "1"
    message.inputs.add(name="texts", datatype="BYTES", shape=[1]).contents.bytes_contents.append(b"by gRPC")
    with grpc.insecure_channel(server.wait_logged(r"gRPC.*?(127\.0\.0\.1:\d+)")[1]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        sent = [(), (), [("cache-control", "no-cache")]]
        calls = [infer.with_call(message.SerializeToString(), metadata=metadata) for metadata in sent]
    assert len({reply for reply, _ in calls}) == 1
    assert [dict(call.trailing_metadata())["x-cache"] for _, call in calls] == ["miss", "hit", "miss"]


def test_images_are_remembered_by_row(server):
    def image(width):
        PIL.Image.new("RGB", (width, 2)).save(file := io.BytesIO(), "PNG")
        return {"b64": base64.b64encode(file.getvalue()).decode()}

    bodies = [{"instances": list(map(image, widths))} for widths in ([1, 2], [3, 1], [2])]
    assert [label(server, "/v1/models/widths:predict", body) for body in bodies] == ["miss", "partial", "hit"]


def run_command(folder, *words):
    ran = subprocess.run([*CARPOOL, *words], cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    return ran.stdout


def test_bench_measures_the_model(server):
    write(server.folder, "one.json", '"for bench"')
    words = [f"{server.url}/features", "--input=one.json", "--connections=1", "--duration=0.1"]
    before = [
        server.metric(name, model="features")
        for name in ("carpool_cache_hits_total", "carpool_requests_total")
    ]
    run_command(server.folder, "bench", *words)
    assert server.metric("carpool_requests_total", model="features") > before[1] + 1
    assert server.metric("carpool_cache_hits_total", model="features") == before[0]


def test_run_uses_it_and_check_does_not(tmp_path):
    source = """
        import itertools, carpool
        numbers = itertools.count()

        @carpool.model(cache_bytes=10_000)
        def counting(texts: list[str]):
            return [next(numbers) for _ in texts]
    """
    write(tmp_path, "counting.py", source)
    write(tmp_path, "texts.jsonl", '"a"\n"b"\n"a"\n')
    assert run_command(tmp_path, "run", "counting.py", "texts.jsonl") == "[0,1,0]\n"
    assert "not deterministic" in run_command(tmp_path, "check", "counting.py", "texts.jsonl")
