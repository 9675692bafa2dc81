import random

import pytest

from benchmarks.simulator.bad_callers import Trial
from carpool.batching import blame
from carpool.batching.ticket import Cause, Failure
from carpool.batching.worker import Trouble
from tests.batching.rig import Rig, fault


def quick(rows):
    return 0.001


def failing_on(bad, trouble):
    return lambda rows: trouble if any(row in bad for row in rows) else None


def assert_only_these_fail(requests, bad):
    for row, request in enumerate(requests):
        if row in bad:
            assert isinstance(request.answer, Failure)
            assert request.answer.detail in ([row], None)
        else:
            assert request.answer == [row]


@pytest.mark.parametrize("trouble", [Trouble.ERROR, Trouble.DIED, Trouble.TOO_LARGE, "hang"])
@pytest.mark.parametrize("bad", [{0}, {63}, {3, 4, 40}])
def test_only_the_culprits_fail(trouble, bad):
    rig = Rig(quick, failing_on(bad, trouble), call_timeout=1.0)
    requests = rig.send_each(range(64))
    rig.run(30)
    assert_only_these_fail(requests, bad)
    assert all(requests[row].cause is Cause.MODEL for row in bad)
    assert rig.batcher.snapshot().retries > 0
    assert len(rig.timings) == len(rig.batches)


@pytest.mark.parametrize("trouble", [Trouble.ERROR, Trouble.DIED])
@pytest.mark.parametrize("share", [0.01, 0.05])
def test_scattered_bad_requests_are_always_isolated(trouble, share):
    chance = random.Random(1)
    bad = {row for row in range(256 * 12) if chance.random() < share}
    rig = Rig(quick, failing_on(bad, trouble), max_wait=0.0, restart=0.01)
    requests = rig.send_each(range(256 * 12))
    rig.run(30)
    assert_only_these_fail(requests, bad)
    assert all(requests[row].answer.detail == [row] for row in bad)


def test_a_run_of_bad_requests_does_not_condemn_the_good_ones_behind_it():
    bad = set(range(128))
    rig = Rig(quick, failing_on(bad, Trouble.ERROR), max_wait=0.0)
    requests = rig.send_each(range(256))
    rig.run(30)
    assert_only_these_fail(requests, bad)


def test_a_batch_of_nothing_but_bad_input_gets_an_error_each():
    rig = Rig(quick, lambda rows: Trouble.ERROR, max_wait=0.0)
    rig.error_cause = Cause.BAD_INPUT
    requests = rig.send_each(range(256))
    rig.run(30)
    assert [request.answer.detail for request in requests] == [[row] for row in range(256)]


@pytest.mark.parametrize(("trouble", "most"), [(Trouble.ERROR, 44), (Trouble.DIED, 12)])
def test_a_model_that_fails_on_everything_costs_few_extra_calls_and_recovers(trouble, most):
    rig = Rig(quick, lambda rows: trouble, max_wait=0.0)
    requests = rig.send_each(range(2560))
    rig.run(20)
    assert {request.cause for request in requests} == {Cause.MODEL}
    assert rig.batcher.snapshot().retries <= most + 2 * 9
    rig.trouble = failing_on({7}, trouble)
    requests = rig.send_each(range(64))
    rig.run(5)
    assert_only_these_fail(requests, {7})


@pytest.mark.parametrize("trouble", [Trouble.ERROR, Trouble.DIED, Trouble.TOO_LARGE, "hang"])
def test_without_isolation_no_row_runs_twice_and_no_text_leaks(trouble):
    rig = Rig(quick, failing_on({2, 9}, trouble), isolate=False, call_timeout=1.0)
    requests = rig.send_each(range(4))
    rig.run(5)
    lone = rig.send(9, 10)
    rig.run(5)
    assert rig.batches == [[0, 1, 2, 3], [9, 10]]
    for request in requests:
        assert (request.cause, request.answer.detail) == (Cause.MODEL, None)
        assert "failed on [" not in request.answer.message
    assert lone.cause is Cause.MODEL


def test_a_neighbours_text_is_withheld_even_if_the_neighbour_has_left():
    rig = Rig(isolate=False)
    gone, stays = rig.send_each(["card 4111", "b"])
    rig.run()
    rig.batcher.cancel(gone)
    rig.worker.fail(fault(Trouble.ERROR, ["card 4111"]))
    assert "4111" not in repr(stays.answer)


def test_results_of_the_wrong_length_are_never_handed_out():
    rig = Rig()
    first, second = rig.send_each("ab")
    rig.run()
    rig.worker.finish([["b"]])
    rig.worker.finish([])
    rig.worker.finish()
    assert "0 results for 1" in first.answer.message
    assert second.answer == ["b"]


def test_a_failure_among_the_results_fails_its_request_alone():
    rig, bad = Rig(), Failure(Cause.BAD_INPUT, "no")
    first, second = rig.send_each("ab")
    rig.run()
    call = rig.worker.call
    call.finish([bad, ["b"]], rows=1)
    call.fail(fault(Trouble.ERROR, "a late report"))
    assert (first.answer, second.answer, [t.rows for t in rig.timings]) == (bad, ["b"], [1])


@pytest.mark.parametrize(("restart", "strikes"), [(0.1, 3), (5.0, 2)])
def test_a_lone_request_outlives_a_worker_killed_by_others(restart, strikes):
    deaths = iter([Trouble.DIED] * (2 * strikes - 1))
    rig = Rig(quick, lambda rows: next(deaths, None), restart=restart)
    culprit = rig.send("culprit")
    rig.run(20)
    innocent = rig.send("innocent")
    rig.run(20)
    assert culprit.answer.detail == ["culprit"]
    assert (innocent.answer, rig.restarts) == (["innocent"], 2 * strikes - 1)


def test_when_a_hang_is_dear_suspects_run_singly():
    rig = Rig(quick, failing_on({9}, "hang"), call_timeout=1.0)
    stuck = rig.worker
    requests = rig.send_each(range(32))
    rig.run(30)
    assert stuck.aborted
    assert rig.restarts == 2
    assert "1000 ms" in requests[9].answer.message


def test_running_out_of_memory_lowers_the_cap_which_recovers_slowly():
    rig = Rig(quick, lambda rows: Trouble.TOO_LARGE if len(rows) > 8 else None, max_wait=0.0)
    large, requests = rig.send(*range(100)), rig.send_each(range(50))
    rig.run(1)
    assert large.answer == list(range(100))
    assert_only_these_fail(requests, set())
    lowered = rig.batcher.snapshot().cap
    assert 4 <= lowered <= 8
    rig.batches.clear()
    rig.send_each(range(1000))
    rig.run(100)
    assert max(rig.sizes) == lowered
    rig.trouble = lambda rows: None
    rig.send_each(range(1000))
    rig.run(1)
    assert lowered < rig.batcher.snapshot().cap < 32


def test_an_indivisible_request_is_never_cut():
    rig = Rig(quick, lambda rows: Trouble.TOO_LARGE if len(rows) > 2 else None)
    requests = [rig.send(*range(4), indivisible=True) for _ in range(2)]
    rig.run(1)
    assert rig.sizes == [8, 4, 4]
    assert [request.cause for request in requests] == [Cause.MODEL] * 2


def test_one_huge_row_does_not_lower_the_cap_for_others():
    rig = Rig(quick, failing_on({5}, Trouble.TOO_LARGE), max_wait=0.0)
    rig.send_each(range(16))
    rig.run(1)
    assert rig.batcher.snapshot().cap == 256


def test_an_unavailable_worker_blames_nobody_and_is_not_hammered():
    rig = Rig(quick, lambda rows: Trouble.UNAVAILABLE if rig.loop.now < 3 else None, isolate=False)
    requests = rig.send_each(range(4))
    rig.run(5)
    assert_only_these_fail(requests, set())
    assert len(rig.batches) < 20
    assert rig.batcher.snapshot().retries == 0


def test_a_bad_row_fails_its_whole_request_once():
    rig = Rig(quick, failing_on({5}, Trouble.ERROR), max_batch_size=4)
    large, small = rig.send(*range(20)), rig.send("small")
    rig.run(1)
    assert (large.cause, small.answer) == (Cause.MODEL, ["small"])
    assert [16, 17, 18, 19] not in rig.batches


def test_a_worker_that_raises_from_run_fails_the_request():
    rig = Rig()
    rig.worker.run = lambda call: 1 / 0
    request = rig.send("a")
    rig.run()
    assert request.cause is Cause.MODEL


def test_when_errors_are_quick_the_cleared_halves_share_a_call():
    rig = Rig(lambda rows: 1e-4 if "bad" in rows else 0.005, failing_on({"bad"}, Trouble.ERROR))
    rig.learn()
    requests = rig.send_each(["bad", *range(1, 64)])
    rig.run(1)
    assert [request.answer for request in requests[1:]] == [[row] for row in range(1, 64)]
    assert [len(rows) for rows in rig.batches if "bad" not in rows] == [63]


def test_groups_of_different_keys_are_never_joined():
    bad = {"a0", "b0"}
    rig = Rig(lambda rows: 1e-4 if bad & set(rows) else 0.005, failing_on(bad, Trouble.ERROR), workers=2)
    rig.learn()
    requests = [rig.send(f"{key}{n}", key=key) for key in "ab" for n in range(32)]
    rig.run(1)
    assert sum(request.cause is None for request in requests) == 62
    assert all(len({row[0] for row in rows}) == 1 for rows in rig.batches)


def offered(share, max_batch_size=256):
    return Trial(7, 1.0, max_batch_size, 1.0, 0.0).offer(200, share, 5)


def test_no_good_request_is_lost_when_one_in_twenty_raises():
    assert set(offered(0.05).ends) == {None}


def test_when_many_raise_batching_still_pays_and_the_rest_are_refused_on_arrival():
    outcome = offered(0.2)
    assert outcome.ends[None] >= offered(0.2, max_batch_size=1).ends[None]
    assert outcome.ends[Cause.EXPIRED] < 0.02 * outcome.ends.total()
    assert sum(wait > 0 for wait in outcome.refused_after) < 0.05 * len(outcome.refused_after)


def test_batches_shrink_only_for_the_key_with_bad_requests_and_grow_back():
    rig = Rig(lambda rows: 0.01, failing_on({"bad"}, Trouble.ERROR))
    rig.learn()
    rig.send_each(["bad", "good"] * 64)
    rig.run(3)
    assert set(rig.sizes[-60:]) == {1}
    rig.send_each(range(32), key="other")
    rig.run(1)
    assert rig.sizes[-1] == 32
    rig.batches.clear()
    rig.send_each(range(2000))
    rig.run(3)
    assert sum(rig.sizes) == 2000 and max(rig.sizes) >= 128


def test_fresh_requests_run_during_a_long_search():
    rig = Rig(lambda rows: 0.01, failing_on(set(range(0, 256, 2)), Trouble.ERROR), max_wait=0.0)
    rig.send_each(range(256))
    rig.run(0.02)
    fresh = rig.send("fresh")
    rig.run(0.12)
    assert fresh.answer == ["fresh"]


def test_a_retried_killer_is_blamed_though_no_attempt_outlives_two_restarts():
    trial = Trial(7, 3.0, 256, 1.0, 2.0)
    trial.loop.call_at(0.0, trial.send, "neighbour")
    for at in range(12):
        trial.loop.call_at(at, trial.send, "killer")
    outcome = trial.offer(50, 0.0, 12)
    assert (outcome.deaths, outcome.lost_after_blame) == (3, 0)
    assert outcome.ends.total() - outcome.ends[None] <= 3


def ask(rig, *rows):
    request = rig.send(*rows, known=True)
    rig.run(20)
    return request


@pytest.mark.parametrize("trouble", [Trouble.DIED, "hang"])
@pytest.mark.parametrize("rows", [["bad"], [*range(9), "bad"]], ids=["whole", "in pieces"])
def test_a_blamed_request_is_refused_unrun_until_the_blame_expires(trouble, rows):
    rig = Rig(quick, failing_on({"bad"}, trouble), call_timeout=1.0, max_batch_size=4)
    ask(rig, *rows), ask(rig, *rows)
    rig.batches.clear()
    assert rig.send(*rows, known=True).answer == Failure(Cause.MODEL, blame.BLAMED)
    assert ask(rig, "good").answer == ["good"]
    assert rig.batches == [["good"]]
    rig.trouble = lambda rows: None
    rig.run(blame.KEPT_SECONDS)
    assert ask(rig, *rows).answer == rows
    assert not rig.batcher.blame.remembers


def test_queued_copies_of_a_killer_share_its_strikes_and_its_neighbours_are_cleared():
    rig = Rig(quick, failing_on({"bad"}, Trouble.DIED), restart=2.0, max_batch_size=4)
    requests = rig.send_each(["a", "bad", "b", "c"] + ["bad", "a"] * 10, known=True)
    rig.run(20)
    assert all((request.cause is None) == (request.payload != ["bad"]) for request in requests)
    assert rig.restarts == 3


@pytest.mark.parametrize("trouble", [Trouble.DIED, "hang"])
def test_nobody_is_blamed_for_a_model_that_fails_on_everything(trouble):
    rig = Rig(quick, lambda rows: trouble, call_timeout=1.0)
    for row in "aabbcc":
        assert ask(rig, row).cause is Cause.MODEL
    rig.trouble = lambda rows: None
    assert [ask(rig, row).answer for row in "abc"] == [["a"], ["b"], ["c"]]


def test_one_stall_blames_nobody():
    stalls = iter(["hang"])
    rig = Rig(quick, lambda rows: next(stalls, None), call_timeout=1.0)
    assert [ask(rig, "a").cause, ask(rig, "a").cause] == [Cause.MODEL, None]


def test_the_oldest_blame_makes_room(monkeypatch):
    monkeypatch.setattr(blame, "MOST_BLAMED", 2)
    rig = Rig(quick, failing_on({1, 2, 3}, Trouble.DIED))
    for row in (1, "good", 2, "good", 3, "good"):
        ask(rig, row)
    assert [ask(rig, row).answer.message == blame.BLAMED for row in (3, 2, 1)] == [True, True, False]


@pytest.mark.parametrize("bad", [{0}, {63}, {3, 4, 40}])
def test_rows_that_are_always_declined_fail_alone_and_soon(bad):
    rig = Rig(quick, failing_on(bad, Trouble.DECLINED), max_wait=0.0)
    requests = rig.send_each(range(64))
    rig.run(0.2)
    assert all(request.answer == [row] for row, request in enumerate(requests) if row not in bad)
    rig.clients(1, lambda: "other", turnaround=0.01)
    rig.run(4)
    assert_only_these_fail(requests, bad)


def test_a_worker_that_declines_all_but_a_call_now_and_then_fails_nobody():
    accepted = [-1.0]

    def rate_limited(rows):
        if rig.loop.now < accepted[-1] + 0.2:
            return Trouble.DECLINED
        accepted.append(rig.loop.now)

    rig = Rig(quick, rate_limited)
    done = rig.clients(16, turnaround=0.05)
    rig.run(5)
    assert len(done) > 100 and {request.cause for request in done} == {None}
