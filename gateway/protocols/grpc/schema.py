"""The service's messages, built at run time.

They live in a pool of their own, so that `tritonclient.grpc` or `kserve`, which define the same names,
can be imported beside them; and no generated code ties them to one version of protobuf.
"""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

SERVICE = "inference.GRPCInferenceService"

_PACKAGE = "inference"
_Field: Any = descriptor_pb2.FieldDescriptorProto

_ENUMS = {
    "DataType": [
        f"TYPE_{name}"
        for name in (
            *("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
            *("FP16", "FP32", "FP64", "STRING", "BF16"),
        )
    ],
    "Kind": ["KIND_AUTO", "KIND_GPU", "KIND_CPU", "KIND_MODEL"],
}

# Each field is `name:type`, and has the number after the one before it unless `=number` follows.
# `[T]` is repeated, `{T}` a map from strings, and `|T` one of the message's alternatives.
_MESSAGES = {
    "Empty": "",
    "Named": "name:string",
    "ModelName": "name:string version:string",
    "Live": "live:bool",
    "Ready": "ready:bool",
    "ServerMetadata": "name:string version:string extensions:[string]",
    "TensorMetadata": "name:string datatype:string shape:[int64]",
    "ModelMetadata": """name:string versions:[string] platform:string
        inputs:[TensorMetadata] outputs:[TensorMetadata]""",
    "Parameter": """bool_param:|bool int64_param:|int64 string_param:|string double_param:|double
        uint64_param:|uint64""",
    "Contents": """bool_contents:[bool] int_contents:[int32] int64_contents:[int64] uint_contents:[uint32]
        uint64_contents:[uint64] fp32_contents:[float] fp64_contents:[double] bytes_contents:[bytes]""",
    "Tensor": "name:string datatype:string shape:[int64] parameters:{Parameter} contents:Contents",
    "RequestedOutput": "name:string parameters:{Parameter}",
    "InferRequest": """model_name:string model_version:string id:string parameters:{Parameter}
        inputs:[Tensor] outputs:[RequestedOutput] raw_input_contents:[bytes]""",
    "InferResponse": """model_name:string model_version:string id:string parameters:{Parameter}
        outputs:[Tensor] raw_output_contents:[bytes]""",
    "StreamResponse": "error_message:string infer_response:InferResponse",
    "ConfigInput": "name:string data_type:DataType dims:[int64]=4",
    "ConfigOutput": "name:string data_type:DataType dims:[int64]",
    "QueuePolicy": "default_timeout_microseconds:uint64=2 allow_timeout_override:bool max_queue_size:uint32",
    "DynamicBatching": "max_queue_delay_microseconds:uint64=2 default_queue_policy:QueuePolicy=6",
    "InstanceGroup": "name:string count:int32 kind:Kind=4",
    "TransactionPolicy": "decoupled:bool",
    "Config": """name:string platform:string max_batch_size:int32=4 input:[ConfigInput] output:[ConfigOutput]
        instance_group:[InstanceGroup] dynamic_batching:DynamicBatching=11 backend:string=17
        model_transaction_policy:TransactionPolicy=19""",
    "ConfigResponse": "config:Config",
    "Duration": "count:uint64 ns:uint64",
    "InferStatistics": """success:Duration fail:Duration queue:Duration compute_input:Duration
        compute_infer:Duration compute_output:Duration cache_hit:Duration cache_miss:Duration""",
    "BatchStatistics": """batch_size:uint64 compute_input:Duration compute_infer:Duration
        compute_output:Duration""",
    "ModelStatistics": """name:string version:string last_inference:uint64 inference_count:uint64
        execution_count:uint64 inference_stats:InferStatistics batch_stats:[BatchStatistics]
        memory_usage:[Empty] response_stats:{Empty}""",
    "Statistics": "model_stats:[ModelStatistics]",
    "IndexRequest": "repository_name:string ready:bool",
    "IndexEntry": "name:string version:string state:string reason:string",
    "Index": "models:[IndexEntry]",
    "LoadParameter": "bool_param:|bool int64_param:|int64 string_param:|string bytes_param:|bytes",
    "LoadRequest": "repository_name:string model_name:string parameters:{LoadParameter}",
    "LoadResponse": "model_name:string done:bool",  # KServe's. Triton's is empty, and skips both.
    "SystemRegion": "name:string key:string offset:uint64 byte_size:uint64",
    "SystemRegions": "regions:{SystemRegion}",
    "CudaRegion": "name:string device_id:uint64 byte_size:uint64",
    "CudaRegions": "regions:{CudaRegion}",
    "CudaRegisterRequest": "name:string raw_handle:bytes device_id:int64 byte_size:uint64",
    "TraceValue": "value:[string]",
    "TraceSettings": "settings:{TraceValue} model_name:string",
    "LogValue": "bool_param:|bool uint32_param:|uint32 string_param:|string",
    "LogSettings": "settings:{LogValue}",
}


def _add_field(message: Any, name: str, kind: str, number: int) -> None:
    field = message.field.add(name=name, number=number, label=_Field.LABEL_OPTIONAL)
    if kind[0] in "[{":
        field.label = _Field.LABEL_REPEATED
    elif kind[0] == "|":
        if not message.oneof_decl:
            message.oneof_decl.add(name="choice")
        field.oneof_index = 0
    bare = kind.strip("[]{}|")
    if kind[0] == "{":
        entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
        entry.options.map_entry = True
        _add_field(entry, "key", "string", 1)
        _add_field(entry, "value", bare, 2)
        bare = f"{message.name}.{entry.name}"
    if bare.islower():
        field.type = _Field.Type.Value(f"TYPE_{bare.upper()}")
    else:
        field.type = _Field.TYPE_ENUM if bare in _ENUMS else _Field.TYPE_MESSAGE
        field.type_name = f".{_PACKAGE}.{bare}"


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="carpool.proto", package=_PACKAGE, syntax="proto3")
    for name, values in _ENUMS.items():
        enum = file.enum_type.add(name=name)
        for number, value in enumerate(values):
            enum.value.add(name=value, number=number)
    for name, fields in _MESSAGES.items():
        message, number = file.message_type.add(name=name), 0
        for field in fields.split():
            declaration, _, given = field.partition("=")
            field_name, kind = declaration.split(":")
            number = int(given or number + 1)
            _add_field(message, field_name, kind, number)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        for name in _MESSAGES
    }


MESSAGES = _build()


def chosen_values(parameters: Any) -> dict[str, Any]:
    """A map of alternatives as plain values; None where none is set."""
    chosen = ((name, value, value.WhichOneof("choice")) for name, value in parameters.items())
    return {name: getattr(value, field) if field else None for name, value, field in chosen}
