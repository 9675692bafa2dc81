"""Audio files in and out, through PyAV. Only memory is ever read or written."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..errors import BadInput, MissingExtra
from .schema import checked_rate

Samples = NDArray[np.float32]

# Named after FFmpeg's demuxers. It is always told which to use: left to probe, it would also
# follow playlists and concat lists to other files and hosts.
_SIGNATURES = re.compile(
    rb"(?P<wav>(?:RIFF|RIFX|RF64)....WAVE)|(?P<flac>fLaC)|(?P<ogg>OggS)|(?P<m4a>....ftyp)"
    rb"|(?P<webm>\x1a\x45\xdf\xa3)|(?P<aac>\xff[\xf0\xf1\xf8\xf9])|(?P<mp3>\xff[\xe2-\xe5\xf2-\xf5\xfa-\xfd])",
    re.DOTALL,
)
_NOTHING_ELSE = {"protocol_whitelist": "none"}
# Otherwise most of a WAV's decoding time goes on searching its samples for another format.
_WAV_OPTIONS = {**_NOTHING_ELSE, "max_probe_packets": "1"}
_UNKNOWN_LENGTH = 0x7F00_0000  # Programs that write WAV to a pipe put a size from here up.

# Format: muxer, codec.
_ENCODERS = {
    "flac": ("flac", "flac"),
    "wav": ("wav", "pcm_s16le"),
    "ogg": ("ogg", "libopus"),
    "webm": ("webm", "libopus"),
    "mp3": ("mp3", "libmp3lame"),
    "m4a": ("ipod", "aac"),
    "aac": ("adts", "aac"),
}


def library() -> Any:
    try:
        import av
    except ImportError:
        raise MissingExtra("Audio", "audio") from None
    return av


def container_of(content: bytes) -> str | None:
    start = 0
    if content[:3] == b"ID3" and len(content) > 10 and content[3] < 5:
        # A tag, whose size is written in 7-bit digits. Mostly MP3 follows, at times after padding.
        start = 10 + sum(
            (byte & 0x7F) << shift for byte, shift in zip(content[6:10], (21, 14, 7, 0), strict=True)
        )
    found = _SIGNATURES.match(content, start)
    return found.lastgroup if found else "mp3" if start else None


def decode(content: bytes, rate: int | None, spend: Callable[[int], None]) -> tuple[Samples, int]:
    """A file's first audio track as mono, at `rate` or else its own. `spend` hears of each growth first."""
    av, name = library(), container_of(content)
    if name is None:
        raise BadInput("the file is in no known audio format")
    if (
        content[:4] == b"RIFF"
        and len(content) + 64 < int.from_bytes(content[4:8], "little") < _UNKNOWN_LENGTH
    ):
        raise BadInput("the wav file is cut short: it is smaller than its header says")
    options = dict(_WAV_OPTIONS if name == "wav" else _NOTHING_ELSE)
    try:
        with av.open(
            io.BytesIO(content), "r", format=name, container_options=options, metadata_errors="ignore"
        ) as container:
            if not container.streams.audio or container.streams.audio[0].codec_context is None:
                raise BadInput(f"the {name} file has no audio track that can be read")
            stream = container.streams.audio[0]
            stream.codec_context.thread_count = 1
            rate = rate or checked_rate(stream.codec_context.sample_rate)
            samples = _mono(_metered(container.decode(stream), rate, spend), rate)
            # Of the compressed formats, only FLAC states its exact length.
            stated = float(stream.duration * stream.time_base) if name == "flac" and stream.duration else 0
    except BadInput:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise BadInput(f"the {name} file is damaged or cut short: {cause}") from None
    if len(samples) / rate < stated - 0.01:
        raise BadInput(f"the flac file is cut short: it holds {len(samples) / rate:.2f} of {stated:.2f} s")
    return samples, rate


def resample(samples: Samples, rate: int, target: int) -> Samples:
    return _mono([_frame(samples, rate)], target)


def encode(samples: Samples, rate: int, name: str) -> bytes:
    av, (muxer, codec) = library(), _ENCODERS[name]
    rates = sorted(av.Codec(codec, "w").audio_rates or [rate])
    file = io.BytesIO()
    with av.open(file, "w", format=muxer) as container:
        stream = container.add_stream(
            codec, rate=next((known for known in rates if known >= rate), rates[-1]), layout="mono"
        )
        container.start_encoding()
        if len(samples):
            container.mux(stream.encode(_frame(np.clip(np.nan_to_num(samples), -1, 1), rate)))
        container.mux(stream.encode(None))
    return file.getvalue()


def _frame(samples: Samples, rate: int) -> Any:
    row = np.ascontiguousarray(samples, np.float32).reshape(1, -1)
    frame = library().AudioFrame.from_ndarray(row, format="flt", layout="mono")
    frame.sample_rate, frame.pts = rate, 0
    return frame


def _metered(frames: Iterable[Any], rate: int, spend: Callable[[int], None]) -> Iterator[Any]:
    for frame in frames:
        spend(4 * frame.samples * rate // checked_rate(frame.sample_rate))
        yield frame


def _mono(frames: Iterable[Any], rate: int) -> Samples:
    pieces = [np.empty(0, np.float32)]
    # Files that were joined end to end can change rate or channels midway.
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = library().AudioResampler(format="flt", rate=rate)
        for frame in run:
            pieces += map(_mean_of_channels, resampler.resample(frame))
        pieces += map(_mean_of_channels, filter(None, resampler.resample(None)))
    return np.concatenate(pieces)


def _mean_of_channels(frame: Any) -> Samples:
    """FFmpeg's own downmix keeps power, not level, so it can leave the range -1 to 1."""
    channels = frame.layout.nb_channels
    values = np.frombuffer(frame.planes[0], np.float32, frame.samples * channels)
    mixed = values[::channels].copy()
    for channel in range(1, channels):
        mixed += values[channel::channels]
    mixed /= channels
    return mixed
