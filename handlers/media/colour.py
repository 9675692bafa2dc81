"""Every way of storing a pixel, brought to 8-bit channels."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ..errors import BadInput

_BITS_PER_SAMPLE, _PHOTOMETRIC = 258, 262  # TIFF tags.
_PNG_DEPTH = 24  # The byte of the file that holds the bits of a sample.


def scale_png_transparency(image: Image.Image, content: bytes) -> None:
    """Pillow brings a PNG's samples to 8 bits, but leaves its transparent value at the file's depth."""
    clear, depth = image.info.get("transparency"), content[_PNG_DEPTH]
    if image.mode == "L" and isinstance(clear, int) and depth < 8:
        white = (1 << depth) - 1
        image.info["transparency"] = (clear & white) * 255 // white
    elif image.mode == "RGB" and isinstance(clear, tuple) and depth == 16:
        image.info["transparency"] = tuple(sample >> 8 for sample in clear)


def in_mode(image: Image.Image, mode: str) -> Image.Image:
    """The image as "RGB", "L" or "RGBA". The first two show transparent parts as white."""
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if not image.has_transparency_data:
        if image.mode == "LAB":
            image = image.convert("RGB")  # The only conversion that it has.
        return image if image.mode == mode else image.convert(mode)
    if image.mode == "La":
        image = image.convert("LA")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    if mode == "RGBA":
        return image
    flat = Image.new("RGB", image.size, "white")
    flat.paste(image, mask=image)
    return flat if mode == "RGB" else flat.convert(mode)


def _eight_bit(image: Image.Image) -> Image.Image:
    """Deep greys, scaled. Pillow's own conversion clips them, which turns most of a picture white."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16"):
        white = 4095 if tags.get(_BITS_PER_SAMPLE) == (12,) else 65535
    else:
        # 32-bit files do not say what white is: take the smallest usual scale that holds the values.
        low, high = values.min(), values.max()
        scales = (1, 255, 65535) if image.mode == "F" else (255, 65535)
        if not 0 <= low <= high <= scales[-1]:
            raise BadInput(f"the image's values run from {low} to {high}; expected 0 to 65535 at most")
        white = next(scale for scale in scales if high <= scale)
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if image.mode.startswith("I;16") and tags.get(_PHOTOMETRIC) == 0:
        grey = 255 - grey  # Zero is white here, which Pillow applies only up to 8 bits.
    result = Image.fromarray(grey)
    if isinstance(clear := image.info.get("transparency"), int):
        result.putalpha(Image.fromarray((values != clear).astype(np.uint8) * np.uint8(255)))
    return result
