"""Media files made on the spot, and the way from a body to a batch."""

import base64
import io
import pickle
import wave

import numpy as np
from PIL import Image

from carpool.handlers.contract import BodyHints, InputLimits
from carpool.handlers.media import kind


class Handler:
    def __init__(self, annotation, **limits):
        spec = kind.describe("item", annotation)
        self.decoder = kind.decoder(spec, InputLimits(**limits))
        self.joiner = kind.joiner(spec, annotation)

    def read(self, body, content_type=""):
        return self.decoder.reader(BodyHints(content_type))(body)

    def value(self, value):
        return self.decoder.from_value(value, BodyHints())

    def prepared(self, data):
        data = pickle.loads(pickle.dumps(data, 5))
        return self.joiner.prepare(data) if self.joiner.prepare else data

    def batch(self, *requests):
        assert len({request.key for request in requests}) == 1
        return self.joiner.join([self.prepared(request.data) for request in requests])

    def one(self, body):
        (item,) = self.batch(self.read(body))
        return item


def saved(image, name="png", **settings):
    file = io.BytesIO()
    image.save(file, name, **settings)
    return file.getvalue()


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def b64(content):
    return base64.b64encode(content).decode()


def form(*parts):
    """A multipart body and its content type, from (field, filename or None, content)."""
    body = b""
    for name, filename, content in parts:
        named = "" if filename is None else f'; filename="{filename}"'
        body += f'--edge\r\nContent-Disposition: form-data; name="{name}"{named}\r\n\r\n'.encode()
        body += content + b"\r\n"
    return body + b"--edge--\r\n", "multipart/form-data; boundary=edge"


def tone(seconds, rate, hertz=440):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav(rate, *channels):
    file = io.BytesIO()
    with wave.open(file, "wb") as writer:
        writer.setparams((len(channels), 2, rate, 0, "NONE", ""))
        writer.writeframes(np.rint(np.stack(channels, axis=1) * 32767).astype("<i2").tobytes())
    return file.getvalue()


def pitch(clip):
    return np.abs(np.fft.rfft(clip.samples)).argmax() * clip.rate / len(clip.samples)
