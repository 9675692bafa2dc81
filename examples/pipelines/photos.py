"""Two workers prepare photos on the CPU, while one simulated accelerator runs large batches of them."""

import io
import time

import numpy as np
from PIL import Image, ImageFilter

import carpool

COLOURS = ["red", "green", "blue"]


def to_tensor(file: bytes) -> np.ndarray | Exception:
    try:
        image = Image.open(io.BytesIO(file)).convert("RGB")
    except OSError:
        return carpool.BadInput("the file is not an image")
    image = image.filter(ImageFilter.MedianFilter(3)).resize((224, 224), Image.Resampling.LANCZOS)
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 255


@carpool.model(workers=2, max_batch_size=4)
def prepare(files: list[bytes]) -> list:
    return [to_tensor(file) for file in files]


@carpool.model(max_batch_size=32)
def accelerator(tensors: np.ndarray) -> np.ndarray:
    time.sleep(0.010 + 0.0002 * len(tensors))
    return tensors.mean(axis=(2, 3))


@carpool.pipeline
async def colour(photo: bytes) -> str:
    """The photo's strongest colour."""
    tensor = await carpool.call("prepare", photo, output="array")
    scores = await carpool.call("accelerator", tensor[None])
    return COLOURS[scores[0].argmax()]
