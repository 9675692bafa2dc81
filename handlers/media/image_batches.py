"""From decoded pixels to the batch that an image model asked for."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..contract import Joiner
from ..errors import BadInput, BadResult
from .schema import Pixels


class ImageJoiner(Joiner):
    """`batch` is "images" (a list of PIL images), "arrays" (a list of arrays) or "array" (one).

    The model always gets copies: it may write to them, and a failed batch is joined again.
    """

    def __init__(self, pixels: Pixels, batch: str) -> None:
        self._pixels, self._batch = pixels, batch
        if pixels.transform is not None:
            self.prepare = partial(self._transform, pixels.transform)

    def join(self, datas: Sequence[Any]) -> Any:
        rows = [row for data in datas for row in data]
        if self._batch == "images":
            return [row.copy() if self._pixels.transform else _picture(row) for row in rows]
        if self._batch == "arrays":
            return [self._stack([row])[0] for row in rows]
        if self._pixels.transform and len({self.group(data) for data in datas}) > 1:
            raise BadResult("these requests cannot share a call: transform gave them different shapes")
        return self._stack(rows)

    def group(self, data: Any) -> Hashable:
        """Prepared requests can be joined if this is equal: only now is a transform's shape known."""
        return (data[0].shape, data[0].dtype) if self._batch == "array" else None

    def _stack(self, rows: list[NDArray[Any]]) -> NDArray[Any]:
        """Channel order, layout and scale, in one pass over the pixels."""
        pixels = self._pixels
        if pixels.mode == "BGR":
            rows = [row[..., ::-1] for row in rows]
        if pixels.layout == "CHW":
            rows = [row.transpose(2, 0, 1) for row in rows]
        batch = np.empty((len(rows), *rows[0].shape), rows[0].dtype if pixels.scale is None else np.float32)
        for index, row in enumerate(rows):
            if pixels.scale is None:
                batch[index] = row
            else:
                np.multiply(row, np.float32(pixels.scale), out=batch[index])
        return batch

    def _transform(self, transform: Callable[[Any], Any], data: list[NDArray[np.uint8]]) -> list[Any]:
        results = [self._checked(transform(_picture(row))) for row in data]
        if self._batch == "array" and len(kinds := {self.group([row]) for row in results}) > 1:
            raise BadInput(
                "this model takes one array, but the images of this request come out in different shapes: "
                + ", ".join(sorted(map(str, kinds))[:3])
            )
        return results

    def _checked(self, result: Any) -> Any:
        from PIL import Image

        is_image, found = isinstance(result, Image.Image), type(result).__name__
        if self._batch == "images":
            if not is_image:
                raise BadResult(f"the model takes PIL images, but its transform returned {found}")
            return result
        array = np.asarray(result).copy()  # The transform may reuse its buffer.
        if array.dtype.kind not in "biuf" or not array.ndim:
            raise BadResult(f"transform must return an image or an array of numbers, not {found}")
        rearranged = self._pixels.layout == "CHW" or self._pixels.mode == "BGR"
        if array.ndim == 2 and (is_image or rearranged):
            array = array[:, :, None]
        if rearranged and array.ndim != 3:
            raise BadResult(
                f"layout and mode need (height, width, channels) from transform, not {array.shape}"
            )
        return array


def _picture(row: NDArray[np.uint8]) -> Any:
    from PIL import Image  # An array model's worker has no other use for Pillow.

    height, width, channels = row.shape
    return Image.frombytes({1: "L", 3: "RGB", 4: "RGBA"}[channels], (width, height), row.data)
