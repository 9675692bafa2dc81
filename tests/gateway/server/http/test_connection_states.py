"""A connection's states, with no socket: which requests stay on the fast path, and how it is left."""

import asyncio
import functools
import random
from typing import get_args

import pytest

from carpool.server.http import states
from carpool.server.http.states import (
    ANSWERING,
    CLOSED,
    DEAF_AND_ANSWERING,
    GATHERING,
    IDLE,
    PARSING,
    PARSING_AHEAD,
)
from tests.gateway.in_process import Peer, lane_for
from tests.wire import head, post

SHOUT = "carpool.demo:shout"
CHUNKED = head("/shout", "Transfer-Encoding: chunked")


def on_a_loop(test):
    return functools.wraps(test)(lambda *args, **named: asyncio.run(test(*args, **named)))


def test_the_table_reaches_every_state_and_each_can_end():
    events = [value for name, value in vars(states).items() if name.isupper() and isinstance(value, dict)]
    reached = {IDLE}
    for _ in events:
        reached |= {event[state] for event in events for state in reached & event.keys()}
    assert reached == set(get_args(states.State)) == set(states.ENDED)
    assert set(states.ANSWERED) == {*states.BUSY, CLOSED}
    assert {event[CLOSED] for event in events if CLOSED in event} == {CLOSED}


@pytest.mark.parametrize(
    "segments",
    [
        [post("/shout", "hi", "X-Never-Seen: 1", "x-REQUEST-id: r", "X-Timeout-Ms: 9876.5", "x-priority:2")],
        [post("/shout?times=1", "hi", "Connection: Keep-Alive")],
        [post("/shout", "hi", "Connection: keep-alive", version="1.0")],
        [head("/shout", "Content-Length: 4"), b'"h', b'i"'],
        [CHUNKED + b'4\r\n"hi"\r\n0\r\n\r\n'],
        [CHUNKED, b'1\r\n"\r\n', b"3\r\nh", b'i"\r', b"\n0\r\n", b"\r\n"],
    ],
)
@on_a_loop
async def test_ordinary_requests_never_meet_the_full_parser(segments):
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        for _ in range(2):
            assert peer.send(*segments) == [GATHERING] * (len(segments) - 1) + [ANSWERING]
            assert (await peer.read()).json() == "HI"
            assert (peer.connection.state, peer.connection.parsed) == (IDLE, None)


@on_a_loop
async def test_nor_do_many_keys_or_other_routes():
    tensor = {"inputs": [{"name": "texts", "shape": [1], "datatype": "BYTES", "data": ["a"]}]}
    bodies = {
        "/v1/models/shout:predict": {"instances": ["a"]},
        "/v2/models/shout/infer": tensor,
        "/v2/models/shout/versions/1/generate": {"text_input": "a"},
        "/invocations": {"inputs": ["a"]},
    }
    keys = [f"key{number}" for number in range(50)]
    async with lane_for(SHOUT, api_keys=keys) as lane:
        peer = Peer(lane)
        for key in keys:
            for path, body in bodies.items():
                assert peer.send(post(path, body, f"Authorization: Bearer {key}")) == [ANSWERING]
                assert b'"A"' in (await peer.read()).body
        assert len(lane.service._plans) == len(bodies)
        peer.send(post("/invocations", {}, "Authorization: Bearer key50"))
        assert (await peer.read()).status == 401


@pytest.mark.parametrize(
    "data", [post("/shout", "a", "Connection: close"), post("/shout", "a", version="1.0")]
)
@on_a_loop
async def test_a_last_request_closes_from_the_fast_path(data):
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        assert peer.send(data) == [ANSWERING]
        assert (await peer.read()).headers["connection"] == "close"
        assert (peer.connection.state, peer.closed) == (CLOSED, True)


@on_a_loop
async def test_pipelining_leaves_the_fast_path_and_returns_to_it():
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        assert peer.send(post("/shout", "a"), post("/shout", "b")) == [ANSWERING, PARSING_AHEAD]
        assert [(await peer.read()).json() for _ in "ab"] == ["A", "B"]
        assert peer.send(post("/shout", "c")) == [ANSWERING]


@on_a_loop
async def test_a_body_that_stalls_is_handed_over_and_timed_out():
    async with lane_for(SHOUT, client_timeout_ms=1000) as lane:
        peer = Peer(lane)
        assert peer.send(post("/shout", "abc")[:-1]) == [GATHERING]
        peer.connection.tick(0.6)
        assert peer.connection.state == PARSING
        peer.connection.tick(0.6)
        peer.connection.tick(0.6)
        assert ((await peer.read()).status, peer.connection.state) == (408, CLOSED)


@on_a_loop
async def test_what_came_before_garbage_is_answered_first():
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        assert peer.send(post("/shout", "a"), b"\0", b"more") == [ANSWERING, *[DEAF_AND_ANSWERING] * 2]
        assert [(await peer.read()).status for _ in range(2)] == [200, 400]
        assert (peer.connection.state, peer.ended) == (CLOSED, True)


@on_a_loop
async def test_a_client_that_does_not_read_is_served_no_further():
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        peer.connection.pause_writing()
        assert peer.send(post("/shout", "a")) == [PARSING]
        peer.connection.resume_writing()
        assert ((await peer.read()).json(), peer.connection.state) == ("A", IDLE)


@on_a_loop
async def test_a_key_withdrawn_between_head_and_body_is_refused(tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("old")
    async with lane_for(SHOUT, api_keys_file=str(keys)) as lane:
        peer, data = Peer(lane), post("/shout", "a", "X-Api-Key: old")
        assert peer.send(data[:-3]) == [GATHERING]
        keys.write_text("new")
        lane.service.access.read_keys()
        lane.service.forget_plans()
        peer.send(data[-3:], data)
        assert [(await peer.read()).status for _ in range(2)] == [401, 401]


@on_a_loop
async def test_a_caller_that_leaves_is_counted_once():
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        peer.send(post("/shout", "a"))
        peer.connection.connection_lost(None)
        assert (peer.connection.state, lane.connections) == (CLOSED, set())
        assert lane.service.registry.find("shout").meter.statuses() == {200: 0, 499: 1}


@on_a_loop
async def test_however_a_stream_is_cut_the_answers_are_the_same():
    def request(word):
        body = b'"%b"' % word.encode()
        return chance.choice(
            [
                post("/shout", word),
                post("/shout", word, "Upgrade: h2c", "Connection: Upgrade"),
                CHUNKED + b"1\r\n%b\r\n%X\r\n%b\r\n0\r\n\r\n" % (body[:1], len(body) - 1, body[1:]),
                CHUNKED + b"%x;note\r\n%b\r\n0\r\nX-Trailer: 1\r\n\r\n" % (len(body), body),
            ]
        )

    chance = random.Random(13)
    async with lane_for(SHOUT) as lane:
        peer = Peer(lane)
        for _ in range(400):
            words = ["w" * chance.choice([1, 30, 300]) + str(n) for n in range(chance.randint(1, 3))]
            data = b"".join(map(request, words))
            near_a_boundary = data.index(b"\r\n\r\n") + chance.randint(3, 8)
            cuts = sorted({0, near_a_boundary, *chance.sample(range(len(data)), chance.randint(0, 3))})
            for start, stop in zip(cuts, [*cuts[1:], None], strict=True):
                peer.send(data[start:stop])
                if chance.random() < 0.1:
                    peer.connection.tick(0.001)
            assert [(await peer.read()).json() for _ in words] == [word.upper() for word in words]
            assert (peer.connection.state, lane.held_bytes) == (IDLE, 0)
