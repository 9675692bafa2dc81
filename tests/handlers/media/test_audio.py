import io
import socket
from typing import Annotated

import numpy as np
import pytest

from carpool import Audio, BadInput, SampleRate
from carpool.handlers.errors import TooLarge
from carpool.handlers.media.writing import encode_media
from tests.handlers.media.samples import Handler, b64, pitch, tone, wav

av = pytest.importorskip("av", reason="needs the audio extra")

Speech = Annotated[list[Audio], SampleRate(16000)]
speech, as_sent = Handler(Speech), Handler(list[Audio])


def test_clips_keep_their_own_length_and_level():
    requests = wav(16000, tone(1, 16000)), wav(44100, tone(2, 44100), tone(2, 44100))
    for handler, rates in ((speech, [16000, 16000]), (as_sent, [16000, 44100])):
        clips = handler.batch(*map(handler.read, requests))
        assert [clip.rate for clip in clips] == rates
        assert [len(clip.samples) / clip.rate for clip in clips] == [1.0, 2.0]
        for clip in clips:
            assert clip.samples.dtype == np.float32
            expected = tone(len(clip.samples) / clip.rate, clip.rate)
            np.testing.assert_allclose(clip.samples[50:-50], expected[50:-50], atol=1e-3)
    assert speech.read(requests[1]).length == 32000


@pytest.mark.parametrize("channels", [2, 3, 6, 10])
def test_mono_is_the_mean_of_the_channels(channels):
    sound = tone(0.1, 16000)
    clip = speech.one(wav(16000, *[0 * sound] * (channels - 1), sound))
    np.testing.assert_allclose(clip.samples, sound / channels, atol=1e-4)


@pytest.mark.parametrize("rate", [16000, 21000])
@pytest.mark.parametrize("name", ["wav", "flac", "ogg", "mpeg", "mp4", "aac", "webm"])
def test_every_format_out_and_in(name, rate):
    encoded = encode_media(Audio(tone(0.5, rate), rate), f"audio/{name}")
    assert encoded.content_type == f"audio/{name}"
    clip = speech.one(encoded.body)
    assert abs(len(clip.samples) - 8000) <= (0 if name in ("wav", "flac") else 2048)
    assert abs(pitch(clip) - 440) < 4
    assert speech.value({"audio": b64(encoded.body)}).length == len(clip.samples)
    with pytest.raises(BadInput):
        speech.read(encoded.body[:12] + bytes(100))


@pytest.mark.parametrize("name", ["wav", "flac"])
def test_a_file_shorter_than_it_says_is_refused(name):
    file = encode_media(Audio(tone(2, 16000), 16000), f"audio/{name}").body
    with pytest.raises(BadInput, match="cut short"):
        speech.read(file[: len(file) * 3 // 4])


def test_a_wav_written_to_a_pipe_has_no_sizes():
    file = wav(16000, tone(1, 16000))
    assert speech.read(file[:4] + b"\xff" * 4 + file[8:40] + b"\xff" * 4 + file[44:]).length == 16000


def test_a_stream_may_change_rate_midway():
    parts = [encode_media(Audio(tone(1, rate), rate), "audio/aac").body for rate in (16000, 48000)]
    assert abs(speech.read(b"".join(parts)).length - 32000) < 4000


def test_nothing_that_a_body_names_is_opened(tmp_path, monkeypatch):
    path = tmp_path / "own.wav"
    path.write_bytes(wav(16000, tone(1, 16000)))
    monkeypatch.chdir(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/own.wav"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n".format
        for text in (str(path), url, playlist(url), playlist(path), "ffconcat version 1.0\nfile own.wav\n"):
            for body in (text.encode(), b"ID3\x04\0\0\0\0\0\0" + text.encode()):
                with pytest.raises(BadInput):
                    speech.read(body)
            with pytest.raises(BadInput):
                speech.value(text)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_video_without_sound():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
        container.mux(stream.encode(av.VideoFrame(16, 16, "yuv420p")) + stream.encode(None))
    with pytest.raises(BadInput, match="no audio track"):
        speech.read(file.getvalue())


def test_growth_is_bounded():
    small = Handler(Speech, max_inflated_bytes=100_000)
    silence = encode_media(Audio(np.zeros(16000), 16000), "").body
    assert small.read(silence).nbytes >= 64000
    for value in ([silence, silence], {"samples": [0.0] * 2000, "rate": 1000}):
        with pytest.raises(TooLarge, match="max_inflated_bytes"):
            small.value(value)
    with pytest.raises(BadInput, match="sample rate"):
        small.read(wav(1, np.zeros(5000)))


def test_samples_as_numbers_and_objects():
    sound = tone(0.25, 8000)
    for value in (Audio(sound, 8000), {"array": sound.tolist(), "sampling_rate": 8000}):
        (clip,) = speech.batch(speech.value(value))
        assert (len(clip.samples), pitch(clip)) == (4000, 440)
    assert speech.value(sound.tolist()).single and speech.value([sound, sound[:9]]).rows == 2
    pcm = speech.decoder.from_tensors({"x": np.full((2, 5), 16384, np.int16)})
    assert [clip.samples.tolist() for clip in speech.batch(pcm)] == [[0.5] * 5] * 2
    assert speech.decoder.from_tensors({"x": sound[None], "rate": np.array([8000])}).length == 4000
    for bad in (
        [0.5, float("nan")],
        [1e300],
        [500, 9000],
        {"samples": [0.1]},
        {"samples": [0.1], "rate": "x"},
    ):
        with pytest.raises(BadInput):
            speech.value(bad)
    with pytest.raises(BadInput, match="no rate"):
        as_sent.value([0.1, 0.2])
    with pytest.raises(BadInput, match="no samples"):
        speech.read(wav(16000, np.zeros(0)))
