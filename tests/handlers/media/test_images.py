import io
import struct
import zlib
from typing import Annotated

import numpy as np
import pytest
from numpy.typing import NDArray
from PIL import Image, ImageOps, JpegImagePlugin

from carpool import BadInput, Pixels
from carpool.handlers.errors import BadResult, TooLarge, UnsupportedMedia
from tests.handlers.media.samples import Handler, noise, saved

FORMATS = ["jpeg", "png", "webp", "bmp", "tiff", "gif"]
RED, WHITE = (255, 0, 0), (255, 255, 255)
pictures = Handler(list[Image.Image])


def arrays(**settings):
    return Handler(Annotated[np.ndarray, Pixels(**settings)])


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_known_by_content_and_fail_when_cut_short(name):
    file = saved(noise(64, 48), name)
    for content_type in ("", "application/json", "text/plain", "multipart/form-data"):
        (image,) = pictures.batch(pictures.read(file, content_type))
        assert image.tobytes() == Image.open(io.BytesIO(file)).convert("RGB").tobytes()
    for kept in (20, len(file) // 2, len(file) - 200):
        with pytest.raises(BadInput, match="damaged or cut short"):
            pictures.read(file[:kept])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
def test_damage_gives_an_image_or_bad_input(name):
    random, file = np.random.default_rng(0), saved(noise(12, 9), name, exif=turned(6))
    handler, refused = Handler(list[Image.Image], max_image_pixels=100_000), 0
    for _ in range(60):
        damaged = np.frombuffer(file, np.uint8).copy()
        damaged[random.integers(0, 100, 3)] = random.integers(0, 256, 3)
        try:
            assert handler.one(damaged.tobytes()).mode == "RGB"
        except BadInput:
            refused += 1
    assert refused


def test_other_formats_are_refused():
    for name in ("ppm", "eps", "ico"):
        with pytest.raises(UnsupportedMedia, match="jpeg, png, webp, bmp, tiff, gif"):
            pictures.read(saved(noise(16, 16), name))
    with pytest.raises(UnsupportedMedia, match=r"\(jpeg\), but this one is png"):
        arrays(formats=[".JPG"]).read(saved(noise(4, 4)))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["jpeg", "png", "webp", "tiff"])
def test_exif_rotation(name, orientation):
    file = saved(noise(40, 20), name, exif=turned(orientation))
    image = pictures.one(file)
    assert image.size == ((20, 40) if orientation > 4 else (40, 20))
    assert image.tobytes() == ImageOps.exif_transpose(Image.open(io.BytesIO(file))).tobytes()
    assert not image.getexif()  # So a model that turns images itself does not turn them twice.


def test_every_colour_mode_in_one_batch():
    palette = Image.new("P", (8, 8), 1)
    palette.putpalette([0, 0, 0, 10, 200, 30])
    cmyk = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    deep = Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))
    cases = [
        (saved(cmyk, "jpeg"), RED),
        (saved(cmyk, "tiff"), RED),
        (saved(Image.new("L", (8, 8), 77), "jpeg"), (77, 77, 77)),
        (saved(Image.new("1", (8, 8), 1)), WHITE),
        (saved(palette), (10, 200, 30)),
        (saved(palette, transparency=1), WHITE),
        (saved(palette, "gif", transparency=1), WHITE),
        (saved(Image.new("RGB", (8, 8), RED), transparency=RED), WHITE),
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "webp"), WHITE),
        (saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (8, 8), (0, 128))), (127, 127, 127)),
        (saved(deep), (100, 100, 100)),
        (saved(deep, "tiff"), (100, 100, 100)),
        (saved(deep, transparency=100 * 257), WHITE),
        (saved(Image.new("F", (8, 8), 0.2), "tiff"), (51, 51, 51)),
        (saved(Image.new("RGB", (8, 8), RED).convert("LAB"), "tiff"), RED),
    ]
    handler = arrays()
    batch = handler.batch(*(handler.read(file) for file, _ in cases))
    assert np.abs(batch[:, 4, 4].astype(int) - [colour for _, colour in cases]).max() <= 6


@pytest.mark.parametrize(
    ("depth", "colour_type", "clear", "pixels"),
    [(2, 0, "0002", "90"), (4, 0, "0005", "56"), (16, 2, "123456789abc", "123456789abc003400780000")],
)
def test_a_pngs_transparent_value_is_at_the_files_own_depth(depth, colour_type, clear, pixels):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", 2, 1, depth, colour_type, 0, 0, 0),
        b"tRNS" + bytes.fromhex(clear),
        b"IDAT" + zlib.compress(b"\0" + bytes.fromhex(pixels)),
        b"IEND",
    ]
    file = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    handler = arrays(mode="RGBA")
    assert handler.batch(handler.read(file))[0, 0, :, 3].tolist() == [0, 255]


def test_large_jpegs_are_decoded_reduced_and_look_the_same(monkeypatch):
    file = saved(noise(8, 6).resize((1600, 1200)), "jpeg", exif=turned(6))
    full = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).resize((150, 200))
    decoded_at, load = set(), JpegImagePlugin.JpegImageFile.load
    monkeypatch.setattr(JpegImagePlugin.JpegImageFile, "load", lambda im: decoded_at.add(im.size) or load(im))
    assert np.abs(arrays(size=(150, 200)).one(file).astype(int) - np.asarray(full)).mean() < 1.5
    assert decoded_at == {(400, 300)}


def test_limits_are_checked_before_decoding():
    small = saved(noise(10, 10))
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + small[24:29]
    with pytest.raises(TooLarge, match=r"60000x60000.*max_image_pixels"):
        pictures.read(small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:])
    exact = Handler(list[Image.Image], max_image_pixels=100)
    assert exact.value([small] * 10).rows == 10
    with pytest.raises(TooLarge, match="add up"):
        exact.value([small] * 11)
    with pytest.raises(TooLarge, match="max_inflated_bytes"):
        Handler(Annotated[np.ndarray, Pixels(size=100)], max_inflated_bytes=100_000).value([small] * 4)


def test_size_mode_layout_and_scale():
    image = noise(20, 10)
    file, small = saved(image), np.asarray(image.resize((6, 4)))
    assert arrays(size=(6, 4)).read(file).data[0].dtype == np.uint8
    scaled = arrays(size=(6, 4), mode="BGR", layout="NCHW", scale=1 / 255).one(file)
    assert scaled.dtype == np.float32 and scaled.flags.c_contiguous
    np.testing.assert_allclose(scaled, small[:, :, ::-1].transpose(2, 0, 1) / 255, atol=1e-6)
    np.testing.assert_array_equal(arrays(mode="L").one(file), np.asarray(image.convert("L"))[:, :, None])
    assert arrays(mode="RGBA").one(saved(Image.new("RGBA", (1, 1), (1, 2, 3, 4)))).tolist() == [
        [[1, 2, 3, 4]]
    ]


def test_one_array_is_never_padded_or_resized_to_fit():
    handler, wide, tall = arrays(), saved(noise(4, 2)), saved(noise(2, 4))
    assert handler.read(wide).key != handler.read(tall).key
    with pytest.raises(BadInput, match="4x2 and 2x4"):
        handler.value([wide, tall])


def test_a_transform_with_varied_shapes_never_mixes_them():
    handler = arrays(transform=lambda image: image.reduce(2), layout="CHW")
    requests = [handler.read(saved(noise(side, side))) for side in (8, 8, 2)]
    assert handler.batch(*requests[:2]).shape == (2, 3, 4, 4)
    first, second, third = (handler.joiner.group(handler.prepared(request.data)) for request in requests)
    assert first == second != third
    with pytest.raises(BadResult, match="different shapes"):
        handler.batch(*requests)
    with pytest.raises(BadInput, match="different shapes"):
        handler.batch(handler.value([noise(8, 8), noise(2, 2)]))


def test_a_transform_must_return_what_the_model_takes():
    file = saved(noise(2, 2))
    with pytest.raises(BadResult, match="NoneType"):
        arrays(transform=lambda image: None).one(file)
    with pytest.raises(BadResult, match="ndarray"):
        Handler(Annotated[list[Image.Image], Pixels(transform=np.asarray)]).one(file)


def test_pixels_as_numbers_and_objects():
    image = noise(6, 5)
    pixels = np.asarray(image)
    for value in (image, pixels, pixels.tolist(), pixels.astype(float), pixels.transpose(2, 0, 1)):
        one, two = pictures.value(value), pictures.value([value, value])
        assert (one.single, two.single) == (True, False)
        assert [row.tobytes() for row in pictures.batch(one, two)] == [image.tobytes()] * 3
    for tensor, rows in ((np.stack([pixels] * 2), 2), (pixels, 1), (np.stack([pixels[..., 0]] * 7), 7)):
        assert pictures.decoder.from_tensors({"x": tensor}).rows == rows
        assert pictures.decoder.from_columns(tensor.tolist()).rows == rows
    for bad in (pixels / 255, pixels.astype(int) - 300, np.full((2, 2), np.nan), [[1, 2], [3]], [1, 2], 7):
        with pytest.raises(BadInput):
            pictures.value(bad)


def test_a_saved_array_is_read_as_pixels():
    image, file = noise(6, 5), io.BytesIO()
    np.save(file, np.asarray(image))
    assert pictures.one(file.getvalue()).tobytes() == image.tobytes()


def test_an_annotated_dtype_must_be_the_one_given():
    with pytest.raises(TypeError, match="gives uint8"):
        Handler(Annotated[NDArray[np.float32], Pixels()])
    assert (
        Handler(Annotated[NDArray[np.float32], Pixels(scale=1)]).one(saved(noise(2, 2))).dtype == np.float32
    )
