"""Whoever shares a batch, and however a request is cut, each row is what it is alone."""

from typing import Annotated

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from carpool import Audio, Pixels, SampleRate
from tests.handlers.media.samples import Handler, noise, saved, tone, wav

images = st.builds(
    lambda width, height, seed, mode, name: saved(noise(width, height, seed).convert(mode), name),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(0, 99),
    st.sampled_from(["RGB", "RGBA", "L", "P"]),
    st.sampled_from(["png", "tiff", "gif"]),
)
clips = st.builds(
    lambda seconds, rate, channels: wav(rate, *[tone(seconds, rate)] * channels),
    st.floats(0.01, 0.05),
    st.sampled_from([8000, 16000, 44100]),
    st.integers(1, 2),
)
KINDS = {
    "images": (list[Image.Image], images),
    "mirrored": (Annotated[list[Image.Image], Pixels(transform=ImageOps.mirror, mode="L")], images),
    "array": (Annotated[np.ndarray, Pixels(size=(4, 2), layout="CHW", scale=1 / 255)], images),
    "unsized": (Annotated[np.ndarray, Pixels()], images),
    "features": (Annotated[np.ndarray, Pixels(transform=lambda image: np.mean(image, (0, 1)))], images),
    "arrays": (Annotated[list[np.ndarray], Pixels(mode="BGR")], images),
    "audio": (Annotated[list[Audio], SampleRate(16000)], clips),
    "bytes": (list[bytes], st.binary(max_size=9)),
}


def facts(batch):
    arrays = [np.asarray(getattr(row, "samples", row)) for row in batch]
    return [(array.dtype, array.shape, array.tobytes()) for array in arrays]


def scribble(batch):
    for row in batch:
        if isinstance(row, Image.Image):
            row.paste("white", (0, 0, *row.size))
        elif not isinstance(row, bytes):
            getattr(row, "samples", row)[...] = 1


@pytest.mark.parametrize("name", KINDS)
@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(data=st.data())
def test_joined_and_cut_rows_equal_lone_ones(name, data):
    if name == "audio":
        pytest.importorskip("av", reason="needs the audio extra")
    annotation, files = KINDS[name]
    handler, by_key = Handler(annotation), {}
    for sent in data.draw(st.lists(st.lists(files, min_size=1, max_size=3), min_size=1, max_size=4)):
        sent = sent[:1] * len(sent) if name == "unsized" else sent
        request = handler.decoder.from_rows(sent)
        assert request.rows == len(sent)
        edge = data.draw(st.integers(1, len(sent)))
        pieces, alone = by_key.setdefault(request.key, ([], []))
        for start, stop in ((0, edge), (edge, len(sent))):
            if start < stop:
                pieces.append(handler.prepared(handler.decoder.cut(request.data, start, stop)))
        alone += [handler.one(file) for file in sent]
    for pieces, alone in by_key.values():
        scribble(handler.joiner.join(pieces))  # A re-run must not see what the model wrote.
        assert facts(handler.joiner.join(pieces)) == facts(alone)
