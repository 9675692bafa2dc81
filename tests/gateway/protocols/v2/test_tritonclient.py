"""Every public method of tritonclient's three clients, against a real server."""

import asyncio
import inspect
import json
import os
import queue
import re
import uuid
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import tritonclient.http.aio
from google.protobuf.json_format import MessageToDict
from tritonclient.utils import InferenceServerException, shared_memory

from tests.gateway.protocols.v2.wire import triton_input

MODULES = {"http": tritonclient.http, "aio": tritonclient.http.aio, "grpc": tritonclient.grpc}
DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64".split()  # noqa: SIM905


class Client:
    """One way to call all three: coroutines are run, and gRPC's messages become dicts."""

    def __init__(self, kind, server):
        self.kind, self.module, self._runner = kind, MODULES[kind], asyncio.Runner()
        url = server.grpc if kind == "grpc" else f"127.0.0.1:{server.port}"

        async def connect():
            return self.module.InferenceServerClient(url)

        self.real = self._runner.run(connect())

    def __getattr__(self, name):
        def call(*args, **options):
            result = getattr(self.real, name)(*args, **options)
            if inspect.iscoroutine(result):
                return self._runner.run(result)
            if hasattr(result, "DESCRIPTOR"):
                return MessageToDict(
                    result, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
                )
            return result

        return call

    def input(self, name, values, dtype=None, **options):
        return triton_input(self.module, name, values, dtype, **options)

    def ask(self, model, values, dtype=object, **options):
        return self.infer(model, [self.input("x", values, dtype)], **options).as_numpy("output").tolist()


@contextmanager
def connected(kind, server):
    client = Client(kind, server)
    try:
        yield client
    finally:
        client.close()
        client._runner.close()


@pytest.fixture(params=MODULES)
def client(request, server):
    with connected(request.param, server) as made:
        yield made


@pytest.fixture(params=["http", "aio"])
def rest(request, server):
    with connected(request.param, server) as made:
        yield made


@pytest.fixture
def grpc(server):
    with connected("grpc", server) as made:
        yield made


def refused(text):
    return pytest.raises(InferenceServerException, match=text)


@pytest.mark.parametrize("kind", MODULES)
def test_this_file_calls_every_public_method(kind):
    source = Path(__file__).read_text()
    methods = [name for name in dir(MODULES[kind].InferenceServerClient) if not name.startswith("_")]
    assert [name for name in methods if f".{name}(" not in source] == []


def test_health(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("echo") and client.is_model_ready("echo", "3")
    assert not client.is_model_ready("echo", "1") and not client.is_model_ready("nobody")


def test_metadata(client):
    assert {"binary_tensor_data", "sequence"} <= set(client.get_server_metadata()["extensions"])
    metadata = client.get_model_metadata("arithmetic")
    tensors = [(one["name"], one["datatype"], list(map(int, one["shape"]))) for one in metadata["inputs"]]
    assert tensors == [("a", "INT32", [-1, 2]), ("b", "INT32", [-1, 2])]
    assert [one["name"] for one in metadata["outputs"]] == ["sum", "difference"]
    assert client.get_model_metadata("echo", "3")["versions"] == ["3"]
    with refused("no model named 'nobody'"):
        client.get_model_metadata("nobody")


def test_config(client):
    config = client.get_model_config("total")
    config = config.get("config", config)
    assert config["max_batch_size"] == 256
    assert (config["input"][0]["data_type"], list(map(int, config["input"][0]["dims"]))) == ("TYPE_FP32", [4])
    assert (
        int(config["dynamic_batching"]["default_queue_policy"]["default_timeout_microseconds"]) == 30_000_000
    )
    assert config["instance_group"][0]["kind"] == "KIND_CPU"
    assert not config["model_transaction_policy"]["decoupled"]


def test_every_datatype_comes_back_unchanged(client):
    for dtype in DTYPES:
        bounds = np.iinfo(dtype) if "int" in dtype else np.finfo(dtype) if "float" in dtype else None
        sent = np.array([[bounds.min, bounds.max]] if bounds else [[True, False]], dtype)
        results = [client.infer("echo", [client.input("x", sent)])]
        if client.kind != "grpc":
            as_json = client.module.InferRequestedOutput("output", binary_data=False)
            results.append(
                client.infer("echo", [client.input("x", sent, binary_data=False)], outputs=[as_json])
            )
        for result in results:
            np.testing.assert_array_equal(result.as_numpy("output"), sent, strict=True)
    assert client.ask("echo", [[b"\xff\0", b""]]) == [[b"\xff\0", b""]]
    assert client.ask("shout", ["é", "b"], parameters={"times": 2}) == ["ÉÉ".encode(), b"BB"]


def test_a_large_request_is_cut_and_rejoined(client):
    sent = np.random.default_rng(0).random((20, 10_000), np.float32)
    assert client.ask("echo", sent, np.float32) == sent.tolist()


def test_requested_outputs_and_id(client):
    inputs = [client.input("b", [[1, 2]], "int32"), client.input("a", [[5, 5]], "int32")]
    outputs = [client.module.InferRequestedOutput("difference")]
    result = client.infer("arithmetic", inputs, "1", outputs, request_id="mine")
    assert result.as_numpy("difference").tolist() == [[4, 3]] and result.as_numpy("sum") is None
    response = result.get_response()
    assert (response.id if client.kind == "grpc" else response["id"]) == "mine"
    with refused("no output 'product'"):
        client.infer("arithmetic", inputs, outputs=[client.module.InferRequestedOutput("product")])


def test_classification(client):
    def top(count, values, dtype):
        outputs = [client.module.InferRequestedOutput("output", class_count=count)]
        return client.ask("echo", values, dtype, outputs=outputs)

    assert top(2, [[0.25, np.nan, 0.5, 1]], "float32") == [[b"1.000000:3", b"0.500000:2:fox"]]
    assert top(9, [[0, 255], [7, 7]], "uint8") == [[b"255:1:dog", b"0:0:cat"], [b"7:0:cat", b"7:1:dog"]]


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_compression(client, coding):
    names = ["compression_algorithm"]
    if client.kind != "grpc":
        names = ["request_compression_algorithm", "response_compression_algorithm"]
    assert client.ask("total", [[1, 2, 3, 4]] * 50, "float32", **dict.fromkeys(names, coding)) == [10] * 50


def in_thread(kind, server, *args, **options):
    def call():
        with connected(kind, server) as client:
            return client.ask(*args, **options)

    return call


@pytest.mark.parametrize("kind", MODULES)
def test_priority_goes_first(kind, server):
    blocked = server.later(in_thread(kind, server, "journal", ["hold"]))
    server.gate.wait_held()
    late = server.later(in_thread(kind, server, "journal", ["late"], priority=5))
    server.wait_queued(1)
    urgent = server.later(in_thread(kind, server, "journal", ["urgent"], priority=1))
    server.wait_queued(2)
    server.gate.release()
    assert [one.result()[0] for one in (blocked, urgent, late)] == [
        b"hold",
        b"hold urgent",
        b"hold urgent late",
    ]


def test_timeout_is_in_microseconds(client, server):
    blocked = server.later(in_thread("http", server, "journal", ["hold"]))
    server.gate.wait_held()
    try:
        with refused("deadline"):
            client.ask("journal", ["a"], timeout=20_000)
    finally:
        server.gate.release()
    blocked.result()


def test_sequences(client):
    assert client.ask("journal", ["a"], sequence_id=7, sequence_start=True) == [b"a"]
    assert client.ask("journal", ["x"], sequence_id="7", sequence_start=True) == [b"x"]
    assert client.ask("journal", ["b"], sequence_id=7, sequence_end=True) == [b"a b."]
    assert client.ask("journal", ["y"], sequence_id="7", sequence_end=True) == [b"x y."]


def test_statistics(client):
    def counts():
        (model,) = client.get_inference_statistics("total")["model_stats"]
        threes = [
            one["compute_infer"]["count"] for one in model["batch_stats"] if int(one["batch_size"]) == 3
        ]
        outcomes = [model["inference_stats"][name]["count"] for name in ("success", "fail")]
        values = [model["inference_count"], model["execution_count"], *outcomes, threes[0] if threes else 0]
        return np.array(list(map(int, values))), int(model["last_inference"])

    before, _ = counts()
    client.ask("total", [[1, 2, 3, 4]] * 3, "float32")
    with refused("shape"):
        client.ask("total", [[1, 2]], "float32")
    after, last = counts()
    assert (after - before).tolist() == [3, 1, 1, 1, 1] and last > 1.7e12
    assert {"total", "echo"} <= {model["name"] for model in client.get_inference_statistics()["model_stats"]}


def test_trace_settings_sample_requests(client, server):
    def value(settings, name):
        return settings["settings"][name]["value"][0] if client.kind == "grpc" else settings[name]

    mark = uuid.uuid4().hex
    changes = {"trace_level": ["TIMESTAMPS"], "trace_rate": "2", "trace_count": "2"}
    assert value(client.update_trace_settings("total", changes), "trace_rate") == "2"
    assert value(client.get_trace_settings(), "trace_rate") == "1000"
    for _ in range(8):
        client.ask("total", [[1, 2, 3, 4]], "float32", request_id=mark)
        client.ask("echo", [1], "int8", request_id=mark)
    assert value(client.get_trace_settings("total"), "trace_count") == "0"
    traces = [json.loads(text) for text in re.findall(r"trace (\{.*\})", server.log) if mark in text]
    assert [trace["model_name"] for trace in traces] == ["total", "total"]
    moments = [moment["ns"] for moment in traces[0]["timestamps"]]
    assert len(moments) == 4 and moments == sorted(moments)
    assert value(client.update_trace_settings("total", dict.fromkeys(changes)), "trace_rate") == "1000"
    with refused("trace_file cannot be changed"):
        client.update_trace_settings(settings={"trace_file": "trace.json"})


def test_log_settings_change_the_log(client, server):
    def entry_for_a_crash():
        mark = uuid.uuid4().hex
        with refused(f"the model failed .request id {mark}"):
            client.ask("shout", ["crash"], request_id=mark)
        return next((line for line in server.log.splitlines() if mark in line), None)

    client.update_log_settings({"log_error": False})
    settings = client.get_log_settings()
    assert settings.get("settings", settings)["log_error"] in (False, {"bool_param": False})
    assert entry_for_a_crash() is None
    client.update_log_settings({"log_error": True, "log_format": "ISO8601"})
    assert re.match(r"\d{4}-\d\d-\d\dT", entry_for_a_crash())
    client.update_log_settings({"log_format": "default"})
    assert re.match(r"\d{4}-\d\d-\d\d ", entry_for_a_crash())
    with refused("log_file cannot be changed"):
        client.update_log_settings({"log_file": "server.log"})


@contextmanager
def region(client, size, offset=0):
    name = f"carpool-test-{uuid.uuid4().hex}"
    handle = shared_memory.create_shared_memory_region(name, f"/{name}", offset + size)
    try:
        client.register_system_shared_memory(name, f"/{name}", size, offset)
        yield name, handle
    finally:
        client.unregister_system_shared_memory(name)
        shared_memory.destroy_shared_memory_region(handle)


def test_system_shared_memory(client):
    with region(client, 16, offset=8) as (name, handle):
        status = client.get_system_shared_memory_status(name)
        (shown,) = status["regions"].values() if client.kind == "grpc" else status
        assert (shown["key"], int(shown["offset"]), int(shown["byte_size"])) == (f"/{name}", 8, 16)
        shared_memory.set_shared_memory_region(handle, [np.array([5, 6], np.int32)], offset=8)
        a, total = client.module.InferInput("a", [1, 2], "INT32"), client.module.InferRequestedOutput("sum")
        a.set_shared_memory(name, 8)
        total.set_shared_memory(name, 8, offset=8)
        inputs, outputs = [a, client.input("b", [[1, 2]], "int32")], [total]
        outputs.append(client.module.InferRequestedOutput("difference"))
        assert client.infer("arithmetic", inputs, outputs=outputs).as_numpy("difference").tolist() == [[4, 4]]
        assert shared_memory.get_contents_as_numpy(handle, np.int32, [2], offset=16).tolist() == [6, 8]

        total.set_shared_memory(name, 4)
        with refused("takes 8 bytes"):
            client.infer("arithmetic", inputs, outputs=outputs)
        a.set_shared_memory(name, 8, offset=12)
        with refused("too few"):
            client.infer("arithmetic", inputs)
        with refused("already registered"):
            client.register_system_shared_memory(name, f"/{name}", 4)
        with refused("are needed"):
            client.register_system_shared_memory("larger", f"/{name}", 25)
        a.set_shared_memory(name, 4, offset=4)
        os.truncate(f"/dev/shm/{name}", 0)
        with refused("gave 0 bytes"):
            client.infer("arithmetic", inputs)
    assert client.get_system_shared_memory_status() in ([], {"regions": {}})
    with refused("register it first"):
        client.infer("arithmetic", inputs)
    with refused("not the name of a shared memory object"):
        client.register_system_shared_memory("path", "/folder/file", 1)


def test_cuda_shared_memory_says_what_is_wrong(client):
    assert client.get_cuda_shared_memory_status() in ([], {"regions": {}})
    with refused("NVIDIA GPU|CUDA IPC handle"):
        client.register_cuda_shared_memory("gpu", b"AAAA" if client.kind == "grpc" else "AAAA", 0, 16)
    client.unregister_cuda_shared_memory()


def test_repository(client):
    def state():
        index = client.get_model_repository_index()
        entries = index["models"] if client.kind == "grpc" else index
        return next(entry["state"] for entry in entries if entry["name"] == "spare")

    client.unload_model("spare")
    assert state() != "READY" and not client.is_model_ready("spare")
    client.load_model("spare")
    assert state() == "READY" and client.ask("spare", ["a"]) == [b"plain"]
    with refused("--allow-model-upload"):
        client.load_model("spare", config="{}")


def test_a_plugin_adds_headers_that_the_model_reads(client):
    class User(tritonclient.http.InferenceServerClientPlugin):
        def __call__(self, request):
            request.headers["x-user"] = "ada"

    client.register_plugin(plugin := User())
    assert client.plugin() is plugin
    assert client.ask("user", ["a"]) == [b"ada"]
    client.unregister_plugin()
    assert client.ask("user", ["a"]) == [b"nobody"]


def test_bodies_made_and_read_apart(rest, server):
    body, length = rest.generate_request_body([rest.input("x", [[1, 2, 3, 4]], "float32")])
    header = "inference-header-content-length"
    response = server.post("/v2/models/total/infer", content=body, headers={header: str(length)})
    result = rest.parse_response_body(response.content, header_length=int(response.headers[header]))
    assert result.as_numpy("output").tolist() == [10]


def test_async_infer(server, grpc):
    with connected("http", server) as http:
        pending = http.async_infer("shout", [http.input("x", ["a"], object)])
        assert pending.get_result().as_numpy("output").tolist() == [b"A"]
    results = queue.Queue()
    grpc.async_infer("shout", [grpc.input("x", ["a"], object)], lambda result, error: results.put(result))
    assert results.get(timeout=60).as_numpy("output").tolist() == [b"A"]


@contextmanager
def stream_of(grpc):
    """Gives a function that returns the next reply's id, its output or error, and whether it is final."""
    replies = queue.Queue()

    def next_reply():
        result, error = replies.get(timeout=60)
        if error:
            return error.message()
        output, response = result.as_numpy("output"), result.get_response()
        final = response.parameters["triton_final_response"].bool_param
        return response.id, None if output is None else output.tolist(), final

    grpc.start_stream(lambda result, error: replies.put((result, error)))
    try:
        yield next_reply
    finally:
        grpc.stop_stream()


def test_a_stream_keeps_order_and_outlives_a_bad_request(grpc):
    with stream_of(grpc) as next_reply:
        for step, text in enumerate("abc"):
            flags = {"sequence_id": 9, "sequence_start": step == 0, "sequence_end": step == 2}
            grpc.async_stream_infer("journal", [grpc.input("x", [text], object)], request_id=text, **flags)
            if step == 1:
                grpc.async_stream_infer("nobody", [grpc.input("x", [text], object)])
        assert [next_reply(), next_reply()] == [("a", [b"a"], True), ("b", [b"a b"], True)]
        assert "no model named" in next_reply()
        assert next_reply() == ("c", [b"a b c."], True)


def test_a_generator_streams_its_chunks_as_they_are_made(grpc, server):
    with stream_of(grpc) as next_reply:
        inputs = [grpc.input("x", ["a hold"], object)]
        grpc.async_stream_infer("words", inputs, request_id="1", enable_empty_final_response=True)
        assert next_reply() == ("1", [b"a"], False)
        server.gate.wait_held()
        server.gate.release()
        assert [next_reply(), next_reply()] == [("1", [b"hold"], False), ("1", None, True)]
        grpc.async_stream_infer("words", [grpc.input("x", ["a bad"], object)], request_id="2")
        assert [next_reply(), next_reply()] == [("2", [b"a"], False), "a bad word"]
    assert grpc.ask("words", ["a b"], parameters={"suffix": "-"}) == [b"a-b-"]


def test_a_cancelled_stream_leaves_the_queue(grpc, server):
    blocked = server.later(in_thread("http", server, "journal", ["hold"]))
    server.gate.wait_held()
    grpc.start_stream(lambda result, error: None)
    grpc.async_stream_infer("journal", [grpc.input("x", ["gone"], object)])
    server.wait_queued(1)
    grpc.stop_stream(cancel_requests=True)
    server.wait_queued(0)
    server.gate.release()
    blocked.result()
    assert grpc.ask("journal", ["next"]) == [b"hold next"]
