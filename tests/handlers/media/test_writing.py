import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

from carpool import Audio
from carpool.handlers.errors import BadResult, NotAcceptable
from carpool.handlers.forms import ReplyForm
from carpool.handlers.media.writing import encode_media, media_to_base64, with_clips_as_files
from tests.handlers.harness import Served
from tests.handlers.media.samples import Handler, noise


@pytest.mark.parametrize(
    ("mode", "accept", "name"),
    [
        ("RGB", "", "jpeg"),
        ("RGB", "*/*", "jpeg"),
        ("RGBA", "image/*", "png"),
        ("RGB", "text/html, image/avif, Image/WebP, image/png", "webp"),
        ("RGB", "image/jpeg;q=0.1, image/png", "png"),
        ("RGB", "application/octet-stream, image/webp;q=0.5", "webp"),
        ("RGB", "application/octet-stream, image/jpg;q=0", "png"),
        ("RGB", "image/jpg", "jpeg"),
        ("RGB", "image/jpeg; q=0, */*", "png"),
    ],
)
def test_the_best_liked_type_wins(mode, accept, name):
    encoded = encode_media(Image.new(mode, (3, 2)), accept)
    assert (
        encoded.content_type == f"image/{name}" == Image.open(io.BytesIO(encoded.body)).get_format_mimetype()
    )


@pytest.mark.parametrize("name", ["jpeg", "png", "webp", "bmp", "tiff", "gif"])
def test_every_mode_can_be_written(name):
    white = [
        Image.new("RGB", (4, 4), "white").convert(mode) for mode in ("1", "L", "P", "CMYK", "F", "I", "HSV")
    ]
    white += [Image.new("RGBA", (4, 4)), Image.new("LA", (4, 4)), Image.new("I;16", (4, 4), 65535)]
    for image in white:
        assert np.min(Handler(list[Image.Image]).one(encode_media(image, f"image/{name}").body)) > 250


def test_refusals():
    with pytest.raises(NotAcceptable, match="image/png"):
        encode_media(noise(2, 2), "image/avif")
    with pytest.raises(BadResult, match="webp"):
        encode_media(Image.new("RGB", (20_000, 1)), "image/webp")


def test_base64_is_lossless():
    image = noise(9, 9)
    assert Image.open(io.BytesIO(base64.b64decode(media_to_base64(image)))).tobytes() == image.tobytes()


def test_loud_samples_are_clipped_in_flac():
    pytest.importorskip("av", reason="needs the audio extra")
    file = base64.b64decode(media_to_base64(Audio([2.0, -2.0, np.nan, 0.25] * 8, 8000)))
    assert file.startswith(b"fLaC")
    np.testing.assert_allclose(Handler(list[Audio]).one(file).samples, [1, -1, 0, 0.25] * 8, atol=1e-4)


def test_clips_inside_a_result_follow_accept():
    pytest.importorskip("av", reason="needs the audio extra")
    (entry,) = with_clips_as_files([{"label": "voice", "blob": Audio([0.0] * 8, 8000)}], "audio/wav")
    assert entry["label"] == "voice" and entry["blob"].startswith(b"RIFF")


@pytest.mark.parametrize(("accept", "start"), [("", b"fLaC"), ("application/json, audio/wav", b"RIFF")])
def test_a_clip_inside_json_is_a_file(accept, start):
    pytest.importorskip("av")
    model = Served(lambda rows: [{"clip": Audio(np.zeros(800), 8000)} for _ in rows], x=list)
    request, form = model.read([1, 2], many=True), ReplyForm(accept=accept)
    (reply,) = model.run(request, forms=[form])
    assert base64.b64decode(json.loads(reply)[1]["clip"]).startswith(start)
    assert model.run_in_pieces(request, 1, form) == reply
