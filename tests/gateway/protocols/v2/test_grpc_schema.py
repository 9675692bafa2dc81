"""The compiled schema is what the `.proto` files say, and they say what the protocols' own clients do."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import service_pb2

from carpool.wire.grpc import schema

KSERVES_FIELDS = ("RepositoryModelLoadResponse", "RepositoryModelUnloadResponse")


def test_the_committed_schema_is_up_to_date(tmp_path):
    folder, compiled = Path(schema.__file__).parent, tmp_path / "schema.binpb"
    sources = sorted(path.name for path in folder.glob("*.proto"))
    protoc = [sys.executable, "-P", "-m", "grpc_tools.protoc", "-I.", f"-o{compiled}", *sources]
    subprocess.run(protoc, cwd=folder, check=True)
    assert FileDescriptorSet.FromString(compiled.read_bytes()).file == schema.FILES, "run `make schema`"


def name_of(descriptor):
    return descriptor.full_name.replace("v1alpha", "v1")


def assert_is_part_of(ours, theirs):
    assert name_of(ours) == name_of(theirs)
    for field in () if ours.name in KSERVES_FIELDS else ours.fields:
        other = theirs.fields_by_name[field.name]
        for quality in ("number", "type", "is_repeated", "has_presence"):
            assert getattr(field, quality) == getattr(other, quality), field.full_name
        if field.message_type:
            assert_is_part_of(field.message_type, other.message_type)
        if field.enum_type:
            values = other.enum_type.values_by_name
            assert all(value.number == values[value.name].number for value in field.enum_type.values)


@pytest.mark.parametrize("module", [service_pb2, health_pb2, reflection_pb2])
def test_names_and_numbers_are_the_protocols_own(module):
    (theirs,) = module.DESCRIPTOR.services_by_name.values()
    for method in schema.POOL.FindServiceByName(name_of(theirs)).methods:
        other = theirs.methods_by_name[method.name]
        assert method.client_streaming == other.client_streaming
        assert method.server_streaming == other.server_streaming
        assert_is_part_of(method.input_type, other.input_type)
        assert_is_part_of(method.output_type, other.output_type)
