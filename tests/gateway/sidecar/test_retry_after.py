"""A 503 with Retry-After may mean one row, or a busy upstream."""

from functools import partial

import pytest

from tests.gateway.sidecar.rig import ONE_CALL_AT_ONCE, in_one_batch, plain_upstream, predict, sidecar


@pytest.fixture(scope="module")
def upstream(tmp_path_factory):
    with plain_upstream(tmp_path_factory.mktemp("upstream")) as server:
        yield server.wait_ready()


@pytest.fixture
def front(upstream, tmp_path):
    with sidecar(tmp_path, "--upstream", upstream.url, *ONE_CALL_AT_ONCE) as server:
        yield server


def statuses_of_one_batch(front, upstream, rows):
    ask = partial(predict, front)
    ask(["first"])
    upstream.get("/calls")
    replies = in_one_batch(front, upstream, partial(ask, ["hold"]), [partial(ask, [row]) for row in rows])
    return [reply.status_code for reply in replies], ask


@pytest.mark.parametrize("position", [0, 4])
def test_only_the_row_that_causes_it_fails_however_often_it_is_sent(front, upstream, position):
    rows = ["later 60" if number == position else f"row {number}" for number in range(8)]
    statuses, ask = statuses_of_one_batch(front, upstream, rows)
    assert statuses == [503 if row == "later 60" else 200 for row in rows]
    assert [ask(["later 60"]).status_code for _ in range(3)] == [503] * 3
    assert ask(["fine"]).status_code == 200
    assert [ask([row]).status_code for row in ("later 61", "later 62", "fine")] == [503, 503, 200]


def test_an_upstream_that_refuses_everything_is_left_alone_after_a_few_calls(front, upstream):
    statuses, ask = statuses_of_one_batch(front, upstream, [f"later {60 + n}" for n in range(16)])
    assert statuses == [503] * 16
    assert [ask([f"later {80 + n}"]).status_code for n in range(8)] == [503] * 8
    assert len(upstream.get("/calls").json()) <= 5
