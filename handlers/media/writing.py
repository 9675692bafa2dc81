"""Images and clips that a model returns, as files."""

from __future__ import annotations

import base64
import io
from typing import Any

from ..errors import BadResult, NotAcceptable
from ..forms import Encoded
from ..media_types import negotiate, qualities
from .schema import IMAGE_FORMATS, Audio

_AUDIO_TYPES = {
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "mp3": "audio/mpeg",
    "wav": "audio/wav",
    "m4a": "audio/mp4",
    "aac": "audio/aac",
    "webm": "audio/webm",
}
_TYPES = {"image": {name: f"image/{name}" for name in IMAGE_FORMATS}, "audio": _AUDIO_TYPES}
_SPELLINGS = {
    "jpg": "jpeg",
    "tif": "tiff",
    "ms-bmp": "bmp",
    "mpeg": "mp3",
    "mpeg-3": "mp3",
    "wave": "wav",
    "vnd.wave": "wav",
    "mp4": "m4a",
    "opus": "ogg",
}
# The modes that each format stores as they are.
_KEPT_MODES = {
    "jpeg": ("L", "RGB"),
    "png": ("1", "L", "LA", "P", "I;16", "RGB", "RGBA"),
    "webp": ("RGB", "RGBA"),
    "bmp": ("1", "L", "RGB"),
    "tiff": ("1", "L", "LA", "I", "I;16", "F", "CMYK", "RGB", "RGBA"),
    "gif": ("1", "L", "P", "RGB", "RGBA"),
}
_SETTINGS: dict[str, dict[str, Any]] = {
    "jpeg": {"quality": 90},
    "webp": {"quality": 90},
    "png": {"compress_level": 3},
}


def encode_media(value: Any, accept: str) -> Encoded:
    """A PIL image or an `Audio`, in the format that the Accept header likes best."""
    if isinstance(value, Audio):
        name = _choose(accept, "audio", ["flac"])
        return Encoded(_audio_file(value, name), _AUDIO_TYPES[name])
    name = _choose(accept, "image", ["png"] if value.has_transparency_data else ["jpeg", "png"])
    return Encoded(_image_file(value, name), f"image/{name}")


def media_to_base64(value: Any) -> str:
    """For a place inside JSON: PNG, so that masks stay exact, or FLAC."""
    return base64.b64encode(encode_media(value, "image/png, audio/flac").body).decode()


def with_clips_as_files(value: Any, accept: str) -> Any:
    """The value with each clip in it as the bytes of a file, in the format that Accept names."""
    if isinstance(value, dict):
        return {key: with_clips_as_files(item, accept) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_clips_as_files(item, accept) for item in value]
    return encode_media(value, accept).body if isinstance(value, Audio) else value


def _choose(accept: str, family: str, defaults: list[str]) -> str:
    known = _TYPES[family]
    offered = [f"{family}/{name}" for name in (*defaults, *known)]
    chosen = negotiate(accept, offered, _respell)
    # A caller that takes something else, such as JSON, leaves the file's format to us.
    if chosen is None and any(not name.startswith(family) for name in qualities(accept)):
        chosen = negotiate(f"{accept}, */*", offered, _respell)
    if chosen is None:
        raise NotAcceptable(f"the result can be sent as {', '.join(known.values())}, not {accept[:100]!r}")
    return chosen.partition("/")[2]


def _respell(media_type: str) -> str:
    family, _, subtype = media_type.partition("/")
    name = subtype.removeprefix("x-")
    return f"{family}/{_SPELLINGS.get(name, name)}"


def _image_file(image: Any, name: str) -> bytes:
    from .colour import in_mode

    file, kept = io.BytesIO(), _KEPT_MODES[name]
    try:
        if image.mode not in kept:
            image = in_mode(image, "RGBA" if image.has_transparency_data and "RGBA" in kept else "RGB")
        image.save(file, name, **_SETTINGS.get(name, {}))
    except Exception as error:  # Pillow's writers raise many types.
        raise BadResult(f"the model's image cannot be written as {name}: {error}") from error
    return file.getvalue()


def _audio_file(clip: Audio, name: str) -> bytes:
    from . import audio_codecs

    try:
        return audio_codecs.encode(clip.samples, clip.rate, name)
    except (audio_codecs.library().FFmpegError, ValueError) as error:
        raise BadResult(f"the model's clip cannot be written as {name}: {error}") from error
