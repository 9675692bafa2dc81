"""Makes up rows from a graph's own metadata, and finds some that it answers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from .tensor_graph import Feeds, Port, TensorGraph

Shapes = dict[str, tuple[int, ...]]

# The range of each row's values. They differ widely, so that thresholds and batch statistics show.
_FLOAT_RANGES = ((0, 1), (1, 1), (0, 0), (-3, 3), (0, 100))
_INTEGER_RANGES = ((0, 1), (1, 1), (0, 0), (1, 2), (0, 9))
_WORDS = ("text", "1", "", "the cat sat", "Another line of words")
_FREE_SIZES = (8, 64, 224, 1, 1024)  # For axes of any size: tokens, images, then sound.
_IMAGE_CHANNELS = (3, 1)
_MAX_GUESSED_ELEMENTS = 1 << 20


class Answered(Struct):
    row: Feeds  # With no batch axis.
    results: list[Any]


def made_up_rows(graph: TensorGraph, ports: Sequence[Port], shapes: Shapes) -> list[Feeds]:
    random = np.random.default_rng(0)
    return [
        {port.name: _values(graph, port, shapes[port.name], number, random) for port in ports}
        for number in range(len(_FLOAT_RANGES))
    ]


def _values(
    graph: TensorGraph, port: Port, shape: tuple[int, ...], number: int, random: np.random.Generator
) -> NDArray[Any]:
    values: NDArray[Any]
    if port.dtype == "str":
        values = np.full(shape, _WORDS[number], object)
    elif np.dtype(port.dtype).kind == "f":
        values = random.uniform(*_FLOAT_RANGES[number], size=shape).astype(port.dtype)
    else:
        values = random.integers(*_INTEGER_RANGES[number], size=shape, endpoint=True).astype(port.dtype)
    cells = values.reshape(-1)
    for column, known in graph.categories(port.name).items():
        if column < len(cells):
            cells[column] = known[number % len(known)]
    return values


def shapes_to_try(declared: Mapping[str, tuple[int, ...] | None]) -> Iterator[Shapes]:
    """Row shapes for every input, the cheapest likely ones first."""
    tried: list[Shapes] = []
    for size in _FREE_SIZES:
        for channels in (*_IMAGE_CHANNELS, size):
            shapes = {name: _filled(shape, size, channels) for name, shape in declared.items()}
            is_small = all(np.prod(shape) <= _MAX_GUESSED_ELEMENTS for shape in shapes.values())
            if shapes not in tried and (is_small or not tried):
                tried.append(shapes)
                yield shapes


def _filled(shape: tuple[int, ...] | None, size: int, channels: int) -> tuple[int, ...]:
    if shape is None:
        return (size,)
    if shape == (-1, -1, -1):
        return channels, size, size
    return tuple(size if declared < 0 else declared for declared in shape)
