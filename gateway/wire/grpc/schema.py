"""The messages of the `.proto` files here, which `make schema` compiles into `schema.binpb`.

They live in a pool of their own, so that `tritonclient.grpc` or `kserve`, which define the same names,
can be imported beside them; and no generated code ties them to one version of protobuf.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

FILES: Any = descriptor_pb2.FileDescriptorSet.FromString(
    Path(__file__).with_name("schema.binpb").read_bytes()
).file

POOL: Any = descriptor_pool.DescriptorPool()
for _file in FILES:
    POOL.Add(_file)

# By their names without the package.
MESSAGES: dict[str, Any] = {
    name: message_factory.GetMessageClass(descriptor)
    for file in FILES
    for name, descriptor in POOL.FindFileByName(file.name).message_types_by_name.items()
}

_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", float: "double_param", str: "string_param"}


def set_parameters(message: Any, parameters: Mapping[str, Any]) -> None:
    for name, value in parameters.items():
        setattr(message.parameters[name], _PARAMETER_FIELDS[type(value)], value)


def chosen_values(parameters: Any) -> dict[str, Any]:
    """A map of alternatives as plain values; None where none is set."""
    chosen = ((name, value, value.WhichOneof("parameter_choice")) for name, value in parameters.items())
    return {name: getattr(value, field) if field else None for name, value, field in chosen}
