import base64
import json
import subprocess
import sys
from typing import Annotated

import numpy as np
import pytest
from numpy.typing import NDArray
from PIL import Image

from carpool import Audio, BadInput, Pixels, SampleRate
from carpool.handlers.media.kind import describe
from tests.handlers.media.samples import Handler, b64, form, noise, saved

A, B = noise(7, 5, 1), noise(3, 9, 2)
FILE_A, FILE_B = saved(A), saved(B)
pictures, blobs = Handler(list[Image.Image]), Handler(list[bytes])


def holds(decoded, *images):
    return [row.tobytes() for row in pictures.batch(decoded)] == [image.tobytes() for image in images]


@pytest.mark.parametrize(
    "spell",
    [
        b64,
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: "data:image/png;base64," + b64(file),
        lambda file: {"b64": b64(file)},
        lambda file: {"image": b64(file)},
        lambda file: {"item": {"b64": b64(file)}},
        lambda file: {"image_bytes": {"b64": b64(file)}},
    ],
)
def test_base64_spellings(spell):
    one = pictures.read(json.dumps(spell(FILE_A)).encode(), "application/x-www-form-urlencoded")
    assert one.single and holds(one, A)
    both = [spell(FILE_A), spell(FILE_B)]
    for many in (
        pictures.read(json.dumps(both).encode("utf-8-sig")),
        pictures.value({"images": both}),
        pictures.decoder.from_rows(both),
        pictures.decoder.from_columns({"item": [[item] for item in both]}),
    ):
        assert not many.single and many.key == one.key and holds(many, A, B)


def test_a_body_of_bare_base64():
    assert holds(pictures.read(base64.encodebytes(FILE_A), "image/png"), A)


def test_tensors_of_files():
    from_tensors = pictures.decoder.from_tensors
    for pair in ([FILE_A, FILE_B], [b64(FILE_A), b64(FILE_B).encode()], [[FILE_A], [FILE_B]]):
        assert holds(from_tensors({"x": np.array(pair, object)}), A, B)
    assert holds(from_tensors({"x": np.frombuffer(FILE_A, np.uint8)[None]}), A)
    assert holds(from_tensors({"input0": np.array([FILE_A], object), "input1": np.asarray(B)}), A, B)
    with pytest.raises(BadInput, match="one input"):
        from_tensors({"a": np.asarray(A), "b": np.asarray(B)})


def test_forms():
    one = pictures.read(*form(("note", None, b"hello"), ("any", "a.txt", FILE_A), ("unused", "", b"")))
    assert one.single and holds(one, A)
    many = pictures.read(*form(("f", "a.png", FILE_A), ("f", "b.png", FILE_B)))
    assert not many.single and holds(many, A, B)
    assert holds(pictures.read(*form(("note", None, b"hello"), ("image", None, b64(FILE_A).encode()))), A)
    with pytest.raises(BadInput, match=r"file 'b\.png'.*cut short"):
        pictures.read(*form(("f", "a.png", FILE_A), ("f", "b.png", FILE_B[:60])))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([], "holds no image"),
        ("", "empty"),
        (None, "null"),
        ({"picture": "x"}, "'picture'"),
        ({"image": b64(FILE_A), "top_k": 1}, "'top_k'"),
        ({"b64": 5}, "with a string"),
        ("cat.png", "not its name"),
        ("é", "not base64"),
        ("http://localhost/cat.png", "not fetched"),
        ([b64(FILE_A), b64(b"text")], "image 2 of 2"),
    ],
)
def test_refusals_name_the_cause(value, cause):
    with pytest.raises(BadInput, match=cause):
        pictures.read(json.dumps(value).encode())


def test_bytes_are_decoded_only_where_marked():
    for body in (b"", b'{"b64": "QQ=="}', b"QUJD", FILE_A):
        assert blobs.batch(blobs.read(body, "application/json")) == [body]
    rows = blobs.decoder.from_rows(["QUJD", {"b64": "QUJD"}, "data:;base64,QUJD", b"\xff", "é"])
    assert blobs.batch(rows) == [b"QUJD", b"ABC", b"ABC", b"\xff", "é".encode()]
    assert blobs.batch(blobs.read(*form(("f", "a", b"1"), ("f", "b", b"")))) == [b"1", b""]
    assert blobs.batch(blobs.decoder.from_tensors({"x": np.array([[b"a\0"], [b""]], object)})) == [
        b"a\0",
        b"",
    ]
    with pytest.raises(BadInput, match="int"):
        blobs.decoder.from_rows([1])


def test_annotations():
    for annotation in (list[Annotated[Image.Image, Pixels(size=2)]], Annotated[NDArray[np.uint8], Pixels()]):
        assert describe("x", annotation).kind == "image"
    for other in (list, list[str], np.ndarray, list[np.ndarray], Annotated[np.ndarray, "note"], None):
        assert describe("x", other) is None
    for mistake in (
        Image.Image,
        Audio,
        Annotated[list[str], Pixels()],
        Annotated[list[Image.Image], Pixels(scale=2)],
        Annotated[np.ndarray, SampleRate(8000)],
    ):
        with pytest.raises(TypeError, match="x: "):
            describe("x", mistake)


@pytest.mark.parametrize(
    "bad",
    [
        {"size": 0},
        {"size": (1, 2, 3)},
        {"mode": "HSV"},
        {"layout": "WH"},
        {"scale": True},
        {"formats": ["eps"]},
    ],
)
def test_bad_settings_fail_where_they_are_written(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        Pixels(**bad)


def test_other_models_load_no_codec():
    code = (
        "import sys; from carpool.handlers.media import kind, writing; kind.describe('x', list[str]);"
        "assert not {'PIL', 'av'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
