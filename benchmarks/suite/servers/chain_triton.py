"""The chain as a Triton ensemble of three Python models, each with its dynamic batcher."""

import importlib
import shutil
from pathlib import Path
from typing import Any

import chain_stages
import numpy as np

TENSORS = f"""
    max_batch_size: {chain_stages.MAX_BATCH}
    input {{ name: "x" data_type: TYPE_FP64 dims: 4 }}
    output {{ name: "y" data_type: TYPE_FP64 dims: 4 }}
"""
STAGE = 'backend: "python" instance_group { count: 1 kind: KIND_CPU } dynamic_batching { }'


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        self.pb = importlib.import_module("triton_python_backend_utils")  # Only inside Triton.
        self.stage = args["model_name"]

    def execute(self, requests: list[Any]) -> list[Any]:
        rows = chain_stages.run(self.stage, np.concatenate([one.inputs()[0].as_numpy() for one in requests]))
        return [self.pb.InferenceResponse([self.pb.Tensor("y", row[None])]) for row in rows]


def add_model(name: str, config: str) -> Path:
    (folder := Path("models", name, "1")).mkdir(parents=True)
    (folder.parent / "config.pbtxt").write_text(TENSORS + config)
    return folder


if __name__ == "__main__":
    from serve_triton import become_triton

    steps = []
    for name, source, result in zip(chain_stages.COSTS, "xab", "aby", strict=True):
        folder = add_model(name, STAGE)
        shutil.copy(__file__, folder / "model.py")
        shutil.copy(chain_stages.__file__, folder)
        steps.append(
            f'step {{ model_name: "{name}" model_version: -1 input_map {{ key: "x" value: "{source}" }} '
            f'output_map {{ key: "y" value: "{result}" }} }}'
        )
    add_model("predict", f'platform: "ensemble" ensemble_scheduling {{ {" ".join(steps)} }}')
    become_triton(Path("models").resolve())
