"""Every reader of the Accept header weighs `q`, and ignores order and letter case, in the same way."""

import pytest

from carpool.handlers.replies import names_audio, wants_file
from carpool.protocols.native.protocol import _takes_events


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("application/json;q=0.1, Image/PNG", True),
        ("application/octet-stream", True),
        ("image/png;q=0.1, application/json", False),
        ("image/png;q=0", False),
        ("*/*", False),
    ],
)
def test_a_file_is_wanted_if_it_is_liked_best(accept, expected):
    assert wants_file(accept) is expected


@pytest.mark.parametrize(
    ("accept", "expected"),
    [
        ("", True),
        ("application/json, text/event-stream", True),
        ("application/json;q=0", True),
        ("application/jsonl", True),
        ("Application/JSON, */*", False),
        ("text/event-stream;q=0.1, application/json", False),
        ("text/event-stream;q=0, */*", False),
    ],
)
def test_events_are_sent_unless_json_is_liked_better(accept, expected):
    assert _takes_events(accept) is expected


def test_audio_is_named_by_a_type_and_not_by_a_parameter():
    assert names_audio("application/json, Audio/WAV")
    assert not names_audio('application/json; profile="audio/wav"')
