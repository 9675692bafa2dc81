"""Answers under load against answers taken alone."""

import json
import math

import pytest

from carpool.handlers.comparison import same
from tests.gateway.tools.bench.fakes import briefly, echo, fake_server, reply

TWO_INPUTS = ("-i", "1.0", "-i", "2.0")
ALONE = 4  # Each of the two inputs is asked twice.


def drifting(by):
    return lambda request: reply(json.loads(request.body) + (by if request.number >= ALONE else 0))


def test_a_neighbours_answer_is_wrong_and_fails_the_test(tmp_path):
    def swapped(request):
        return echo(request) if request.number < ALONE else reply(3 - json.loads(request.body))

    with fake_server(swapped) as server:
        result = briefly(f"{server.url}/m", *TWO_INPUTS, folder=tmp_path)
    assert result.exit_code == 1
    assert result.run["counts"]["wrong"] == len(server.posts) - ALONE
    assert "differ from the answers taken alone" in result.output


@pytest.mark.parametrize(
    ("drift", "flags", "status"),
    [(1e-6, [], 0), (0.01, [], 1), (0.01, ["--tolerance", "0.1"], 0), (0.01, ["--no-check"], 0)],
)
def test_floats_have_a_tolerance(drift, flags, status):
    with fake_server(drifting(drift)) as server:
        assert briefly(f"{server.url}/m", *TWO_INPUTS, *flags).exit_code == status


def test_a_model_that_answers_at_random_is_not_called_wrong(tmp_path):
    with fake_server(lambda request: reply(request.number)) as server:
        result = briefly(f"{server.url}/m", *TWO_INPUTS, folder=tmp_path)
    assert (result.exit_code, result.saved["checked_inputs"]) == (0, 0)
    assert "answers are not checked" in result.output


def test_an_input_that_fails_alone_must_fail_under_load(tmp_path):
    def answer(request):
        return reply("bad", 400) if request.body == b"2.0" and request.number < 3 else echo(request)

    with fake_server(answer) as server:
        result = briefly(f"{server.url}/m", *TWO_INPUTS, folder=tmp_path)
    assert "1 of 2 inputs fail even alone" in result.output
    assert result.run["counts"]["wrong"] == sum(post.body == b"2.0" for post in server.posts) - 1


def test_when_no_input_works_the_servers_reason_is_shown():
    with fake_server(lambda request: reply({"error": "expected 4 numbers"}, 400)) as server:
        result = briefly(f"{server.url}/m", "-i", "1")
    assert result.exit_code == 2
    assert "expected 4 numbers" in result.output


@pytest.mark.parametrize(
    ("expected", "got", "alike"),
    [
        ({"a": [1.0, math.nan]}, {"a": [1, math.nan]}, True),
        ([0.5] * 20, [0.50001] * 20, True),
        ([0.5] * 20, [0.5] * 19 + [0.6], False),
        ([math.inf] * 20, [1.0] * 20, False),
        ([math.nan] * 20, [math.nan] * 20, True),
        (1_000_000, 1_000_001, False),
        ([1.0], [1.0, 1.0], False),
        ({"a": 1}, {"b": 1}, False),
        (None, 0.0, False),
        ("1.0", 1.0, False),
    ],
)
def test_what_counts_as_the_same(expected, got, alike):
    assert same(expected, got, 1e-4) is alike
