"""gRPC as messages on the wire, on servers whose models run in worker processes."""

import shutil
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc import service_pb2_grpc

from carpool.wire.grpc.schema import SERVICE
from tests.gateway.protocols.v2.wire import binary, data_of, tensor, with_grpc
from tests.serving import serving, wait_until

METHODS = [method.name for method in pb.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods]
KEY = {"authorization": "Bearer sesame"}
MODEL = """
    from typing import Annotated
    import numpy as np
    import carpool
    from holding import hold

    @carpool.model
    def tagged(x: Annotated[np.ndarray, carpool.Tensor("float32", (2,))]) -> np.ndarray:
        if x[0, 0] < 0:
            hold()
        return x.sum(axis=1) + 1000 * len(x)
"""


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    options = {"grpc_port": 0, "api_keys": "sesame", "grpc_streams": "mlserver", "max_wait_ms": 0}
    with serving(tmp_path_factory.mktemp("locked"), source=MODEL, **options) as started:
        started.http.headers.update(KEY)
        with grpc.insecure_channel(with_grpc(started).grpc) as started.channel:
            yield started


@pytest.fixture
def stub(server):
    with grpc.insecure_channel(server.grpc) as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def typed(model, datatype, shape, **contents):
    inputs = [{"name": "x", "datatype": datatype, "shape": shape, "contents": contents}]
    return pb.ModelInferRequest(model_name=model, inputs=inputs)


def outcome(channel, method, message=b"", headers=KEY):
    call = channel.stream_stream(f"/{SERVICE}/{method}")(iter([message]), metadata=tuple(headers.items()))
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code(), error.details()
    return grpc.StatusCode.OK, ""


def test_five_protocols_share_one_call(locked):
    path, row = "/v2/models/tagged/infer", np.array([2, 2], "<f4").tobytes()
    stub = service_pb2_grpc.GRPCInferenceServiceStub(locked.channel)

    def by_grpc():
        reply = stub.ModelInfer(
            typed("tagged", "FP32", [1, 2], fp32_contents=[3, 3]), metadata=tuple(KEY.items())
        )
        return reply.outputs[0].contents.fp32_contents[0]

    answers = locked.together(
        lambda: locked.post("/tagged", json=[-1, 0]),
        [
            lambda: data_of(locked.post(path, json={"inputs": [tensor("x", "FP32", [1, 1], [1, 2])]}))[0],
            lambda: data_of(locked.post(path, **binary("FP32", [1, 2], row)))[0],
            by_grpc,
            lambda: locked.post("/v1/models/tagged:predict", json={"instances": [[4, 4]]}).json()[
                "predictions"
            ][0],
            lambda: locked.post("/tagged", json=[5, 5]).json(),
        ],
    )
    assert answers == [5002, 5004, 5006, 5008, 5010]


@pytest.mark.parametrize("headers", [{}, {"x-api-key": "wrong"}])
def test_no_method_but_health_is_open_without_a_key(locked, headers):
    codes = {method: outcome(locked.channel, method, headers=headers)[0] for method in [*METHODS, "Later"]}
    not_refused = {method: code for method, code in codes.items() if code != grpc.StatusCode.UNAUTHENTICATED}
    assert not_refused == {"ServerLive": grpc.StatusCode.OK, "ServerReady": grpc.StatusCode.OK}


def test_health_checks_need_no_key(locked):
    check = HealthStub(locked.channel).Check
    for name in ("", SERVICE, "tagged"):
        assert check(HealthCheckRequest(service=name)).status == HealthCheckResponse.SERVING
    with pytest.raises(grpc.RpcError, match="no service or model named 'nobody'") as caught:
        check(HealthCheckRequest(service="nobody"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND


def test_a_watch_follows_its_model_out_and_back_in(server, stub):
    with grpc.insecure_channel(server.grpc) as channel:
        watch = HealthStub(channel).Watch(HealthCheckRequest(service="spare"))
        assert next(watch).status == HealthCheckResponse.SERVING
        stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="spare"))
        assert next(watch).status == HealthCheckResponse.SERVICE_UNKNOWN
        stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="spare"))
        assert next(watch).status == HealthCheckResponse.SERVING


def test_a_client_learns_the_schema_by_reflection(server):
    with grpc.insecure_channel(server.grpc) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        pool = DescriptorPool(database)
        services = {name: pool.FindServiceByName(name) for name in database.get_services()}
        assert {SERVICE, "grpc.health.v1.Health"} <= services.keys()
        assert {method.name for method in services[SERVICE].methods} == set(METHODS)
        with pytest.raises(KeyError):
            database.FindFileContainingSymbol("inference.Nothing")


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_needs_the_key_and_names_the_replies_that_a_stream_really_has(locked, version):
    call = locked.channel.stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        reflection_pb2.ServerReflectionRequest.SerializeToString,
        reflection_pb2.ServerReflectionResponse.FromString,
    )
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol=f"{SERVICE}.ModelStreamInfer")
    assert call(iter([request])).code() == grpc.StatusCode.UNAUTHENTICATED
    (reply,) = call(iter([request]), metadata=tuple(KEY.items()))
    file = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
    replies = {method.name: method.output_type for method in file.service[0].method}
    assert replies["ModelStreamInfer"] == ".inference.ModelInferResponse"


def test_every_method_exists_and_those_that_change_the_server_name_their_flag(locked):
    changes = {
        "TraceSetting": pb.TraceSettingRequest(settings={"trace_rate": {"value": ["1"]}}),
        "LogSettings": pb.LogSettingsRequest(settings={"log_info": {"bool_param": False}}),
    }
    for method in METHODS:
        message = changes[method].SerializeToString() if method in changes else b""
        code, text = outcome(locked.channel, method, message)
        if method.endswith(("egister", "oad")) or method in changes:
            flag = "--allow-shared-memory" if "Memory" in method else "--allow-control"
            assert code == grpc.StatusCode.PERMISSION_DENIED and flag in text, method
        else:
            assert code in (grpc.StatusCode.OK, grpc.StatusCode.NOT_FOUND), method


def test_rest_routes_that_change_the_server_name_their_flag(locked):
    paths = dict.fromkeys(["logging", "trace/setting", "models/tagged/trace/setting"], "--allow-control")
    for place in ("system", "cuda"):
        for ending in ("unregister", "region/a/unregister", "region/a/register"):
            paths[f"{place}sharedmemory/{ending}"] = "--allow-shared-memory"
    for path, flag in paths.items():
        response = locked.post(f"/v2/{path}", json={})
        assert response.status_code == 403 and flag in response.json()["error"], path


def test_streams_can_reply_as_mlserver_does(locked):
    call = locked.channel.stream_stream(
        f"/{SERVICE}/ModelStreamInfer",
        pb.ModelInferRequest.SerializeToString,
        pb.ModelInferResponse.FromString,
    )
    requests = [typed("tagged", "FP32", [1, 2], fp32_contents=values) for values in ([1, 2], [1])]
    replies = call(iter(requests), metadata=tuple(KEY.items()))
    assert next(replies).outputs[0].contents.fp32_contents == [1003]
    with pytest.raises(grpc.RpcError, match="1 values") as caught:
        next(replies)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("datatype", "field", "values"),
    [
        ("BOOL", "bool_contents", [True, False]),
        ("INT8", "int_contents", [-128, 127]),
        ("UINT16", "uint_contents", [0, 65535]),
        ("UINT64", "uint64_contents", [0, 2**64 - 1]),
        ("FP64", "fp64_contents", [0.1, 1e300]),
        ("BYTES", "bytes_contents", [b"\xff", b""]),
    ],
)
def test_typed_contents_are_answered_in_kind(stub, datatype, field, values):
    reply = stub.ModelInfer(typed("echo", datatype, [2], **{field: values}))
    assert (reply.outputs[0].datatype, getattr(reply.outputs[0].contents, field)) == (datatype, values)
    assert not reply.raw_output_contents


def test_response_headers_are_trailing_metadata(stub):
    request = typed("user", "BYTES", [1], bytes_contents=[b"a"])
    _, call = stub.ModelInfer.with_call(request, metadata=[("x-request-id", "7")])
    assert dict(call.trailing_metadata())["x-seen"] == "7"


def test_repeated_metadata_is_joined_and_binary_metadata_left_out(stub):
    request = typed("user", "BYTES", [1], bytes_contents=[b"a"])
    reply = stub.ModelInfer(request, metadata=[("x-user", "a"), ("x-trace-bin", b"\xff"), ("x-user", "b")])
    assert reply.outputs[0].contents.bytes_contents == [b"a, b"]


@pytest.mark.parametrize(
    ("request_", "code", "text"),
    [
        (typed("nobody", "INT8", [1], int_contents=[1]), "NOT_FOUND", "no model named"),
        (typed("echo", "INT8", [1], int_contents=[200]), "INVALID_ARGUMENT", "from -128 to 127"),
        (typed("echo", "FP16", [1], fp32_contents=[1]), "INVALID_ARGUMENT", "typed contents cannot hold"),
        (typed("shout", "BYTES", [1], bytes_contents=[b"crash"]), "INTERNAL", "the model failed"),
        (typed("echo", "BYTES", [1], bytes_contents=[bytes(8 << 20)]), "RESOURCE_EXHAUSTED", ""),
    ],
)
def test_failures_have_their_codes(stub, request_, code, text):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(request_)
    assert caught.value.code().name == code
    assert text in caught.value.details() and "secret" not in caught.value.details()


def test_load_takes_parameters_and_kserves_field_for_the_name(stub):
    request = typed("spare", "BYTES", [1], bytes_contents=[b"a"])
    parameters = {"word": {"string_param": "other"}}
    stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(repository_name="spare", parameters=parameters))
    assert stub.ModelInfer(request).outputs[0].contents.bytes_contents == [b"other"]
    stub.RepositoryModelUnload(pb.RepositoryModelUnloadRequest(model_name="spare"))
    parameters = {"word": {"string_param": "plain"}}
    stub.RepositoryModelLoad(pb.RepositoryModelLoadRequest(model_name="spare", parameters=parameters))
    assert stub.ModelInfer(request).outputs[0].contents.bytes_contents == [b"plain"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_over_tls_a_shutdown_answers_what_was_accepted_and_refuses_the_rest(tmp_path):
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    make += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    credentials = grpc.ssl_channel_credentials((tmp_path / "cert.pem").read_bytes())
    with (
        serving(tmp_path, source=MODEL, grpc_port=0, tls_cert="cert.pem", tls_key="key.pem") as server,
        grpc.secure_channel(with_grpc(server).grpc, credentials) as channel,
    ):
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        running = stub.ModelInfer.future(typed("tagged", "FP32", [1, 2], fp32_contents=[-1, 3]))
        watch = HealthStub(channel).Watch(HealthCheckRequest(service="tagged"))
        assert next(watch).status == HealthCheckResponse.SERVING
        server.gate.wait_held()
        server.process.terminate()

        def is_refused():
            try:
                stub.ModelInfer(typed("tagged", "FP32", [1, 2]))
            except grpc.RpcError as error:
                return error.code() == grpc.StatusCode.UNAVAILABLE and "shutting down" in error.details()

        wait_until(is_refused)
        assert not stub.ServerReady(pb.ServerReadyRequest()).ready
        assert [reply.status for reply in watch] == [HealthCheckResponse.NOT_SERVING]
        assert HealthStub(channel).Check(HealthCheckRequest()).status == HealthCheckResponse.NOT_SERVING
        server.gate.release()
        assert running.result().outputs[0].contents.fp32_contents == [1002]
        assert server.process.wait(30) == 0 and "Traceback" not in server.log


def test_rest_alone_never_loads_grpc():
    code = "import sys, carpool.server.asgi.app; sys.exit('grpc' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
