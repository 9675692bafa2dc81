"""Inputs made from what a server says about its model. They differ, so that a swapped answer shows."""

from __future__ import annotations

import io
import math
import random
import wave
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from carpool.handlers.base64_text import decode_base64
from carpool.handlers.media_types import JSON

from ...wire.v2.tensors import DTYPES
from .endpoint import Endpoint
from .inputs import BenchInput, from_value
from .results import BenchError
from .tensors import Spec

COUNT = 32
MAX_ELEMENTS = 10_000_000
_ELEMENTS_IN_ALL = 2_000_000
_ORIGIN = "a made-up input"
_TF_TYPES = {"FLOAT": "FP32", "DOUBLE": "FP64", "HALF": "FP16", "STRING": "BYTES"}


async def declared_inputs(endpoint: Endpoint) -> list[Spec]:
    """The tensors that a model's metadata names; none where the protocol or the server has no such page."""
    path = endpoint.parts.path
    try:
        if endpoint.protocol.startswith("v2"):
            return msgspec.convert(
                (await endpoint.look_up(path.removesuffix("/infer")))["inputs"], list[Spec]
            )
        if endpoint.protocol == "tfserving":
            page = await endpoint.look_up(f"{path.rpartition(':')[0]}/metadata")
            inputs = page["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"]
            return [_tensorflow_spec(name, tensor) for name, tensor in inputs.items()]
    except (LookupError, TypeError, ValueError, AttributeError, msgspec.ValidationError):
        pass
    return []


def _tensorflow_spec(name: str, tensor: dict[str, Any]) -> Spec:
    datatype = tensor["dtype"].removeprefix("DT_")
    shape = [int(axis["size"]) for axis in tensor["tensor_shape"].get("dim", [])]
    return Spec(name, _TF_TYPES.get(datatype, datatype), shape[1:])  # An instance has no batch axis.


async def synthetic_inputs(endpoint: Endpoint, specs: Sequence[Spec]) -> tuple[list[BenchInput], str]:
    """Inputs to try, and the query string of any parameters that the model requires."""
    models = {} if endpoint.protocol == "grpc" else await endpoint.carpool_models()
    entry = models.get(endpoint.model or next(iter(models), ""))
    if models and entry is None:
        raise BenchError(f"there is no model {endpoint.model!r}; the server has {', '.join(models)}")
    if entry and (sample := entry.get("sample")):
        given = BenchInput(_ORIGIN, decode_base64(sample["body_base64"]), sample["content_type"])
        native = endpoint.protocol == "native"
        return list(_variations(given, one_row=not native)), sample.get("query", "") if native else ""
    if entry and all(spec.datatype == "BYTES" for spec in specs):
        return list(_media()), ""
    if specs:
        return list(_from_specs(specs)), ""
    if endpoint.protocol in ("openai", "huggingface"):
        return list(_variations(from_value(_ORIGIN, "A short sentence to measure with, number"))), ""
    raise BenchError(f"{endpoint.shown} does not describe its input: give one with --input")


def _variations(given: BenchInput, one_row: bool = False) -> Iterator[BenchInput]:
    if given.content_type != JSON:
        yield given
        return
    value, chance = given.value(), random.Random(0)
    if one_row and isinstance(value, list) and len(value) == 1 and isinstance(value[0], list | dict):
        value = value[0]
    yield from_value(_ORIGIN, value)
    for _ in range(min(COUNT - 1, 4 * _ELEMENTS_IN_ALL // len(given.body))):
        yield from_value(_ORIGIN, _vary(value, chance))


def _vary(value: Any, chance: random.Random) -> Any:
    if isinstance(value, dict):
        return value if "b64" in value else {key: _vary(item, chance) for key, item in value.items()}
    if isinstance(value, list):
        return [_vary(item, chance) for item in value]
    if isinstance(value, str):
        return f"{value} {chance.randrange(1000)}"
    if isinstance(value, float):
        return float(f"{value * chance.uniform(0.5, 1.5):.5g}")
    return value + chance.randrange(4) if type(value) is int else value


def _from_specs(specs: Sequence[Spec]) -> Iterator[BenchInput]:
    shapes = [[1 if size < 0 else size for size in spec.shape] for spec in specs]
    elements = sum(map(math.prod, shapes))
    if elements > MAX_ELEMENTS:
        raise BenchError(f"the model's input has over {MAX_ELEMENTS:,} elements: give one with --input")
    chance = np.random.default_rng(0)
    for _ in range(max(2, min(COUNT, _ELEMENTS_IN_ALL // max(elements, 1)))):
        value = {spec.name: _random(spec, shape, chance) for spec, shape in zip(specs, shapes, strict=True)}
        yield from_value(_ORIGIN, value if len(specs) > 1 else value[specs[0].name])


def _random(spec: Spec, shape: list[int], chance: np.random.Generator) -> Any:
    if spec.datatype == "BYTES":
        return np.full(shape, f"text {chance.integers(1000)}").tolist()
    if "FP" in spec.datatype:
        return chance.random(shape).round(4).tolist()
    return (
        chance.integers(0, 2 if spec.datatype == "BOOL" else 10, shape)
        .astype(DTYPES.get(spec.datatype))
        .tolist()
    )


def _media() -> Iterator[BenchInput]:
    """Pictures and sounds. The model keeps the kind that it takes."""
    from PIL import Image

    chance = np.random.default_rng(0)
    for number in range(8):
        patches = Image.fromarray(chance.integers(0, 256, (12, 16, 3), np.uint8))
        patches.resize((640, 480), Image.Resampling.BICUBIC).save(picture := io.BytesIO(), "JPEG")
        yield BenchInput(_ORIGIN, picture.getvalue(), "image/jpeg")
        tone = np.sin(np.arange(16_000) * (0.1 + number / 50)) * (4000 + 2000 * number)
        with wave.open(sound := io.BytesIO(), "wb") as writer:
            writer.setparams((1, 2, 16_000, 0, "NONE", ""))
            writer.writeframes(tone.astype("<i2").tobytes())
        yield BenchInput(_ORIGIN, sound.getvalue(), "audio/wav")
