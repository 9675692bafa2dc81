"""What the server and its models say of themselves. Each value suits both JSON and its gRPC message."""

from __future__ import annotations

from typing import Any

from ...serving.description import ModelDescription
from ...serving.model_config import PLATFORM, TensorSpec, input_tensors, output_tensors
from ...serving.registry import Registry
from ...version import __version__

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "cuda_shared_memory",
    "generate",
    "logging",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "sequence",
    "statistics",
    "system_shared_memory",
    "trace",
)


def server_metadata() -> dict[str, Any]:
    return {"name": PLATFORM, "version": __version__, "extensions": list(EXTENSIONS)}


def model_metadata(registry: Registry, model: ModelDescription) -> dict[str, Any]:
    def described(tensors: list[TensorSpec]) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": datatype, "shape": [-1, *shape]} for name, datatype, shape in tensors
        ]

    return {
        "name": model.name,
        "versions": registry.versions(model.name),
        "platform": PLATFORM,
        "inputs": described(input_tensors(model)),
        "outputs": described(output_tensors(model)),
    }
