import io
import wave

import numpy as np
from PIL import Image


def png(size=(6, 4)):
    Image.new("RGB", size, "blue").save(file := io.BytesIO(), "png")
    return file.getvalue()


def wav(seconds=0.5, rate=16000):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(int(seconds * rate)) / 5)).astype("<i2").tobytes())
    return file.getvalue()
