import gc
import weakref

import pytest

from carpool.batching.ticket import Cause, Failure
from carpool.batching.waiting import Bucket, Flow
from tests.batching.rig import Request, Rig

CLOSING = Failure(Cause.REFUSED, "closing")


def quick(rows):
    return 0.01


def test_a_lone_request_starts_with_no_time_passing():
    rig = Rig()
    request = rig.send("a")
    rig.run()
    rig.worker.finish()
    assert (request.answer, request.ended, request.timing.rows) == (["a"], 0.0, 1)


def test_only_equal_keys_share_a_call():
    rig = Rig(quick)
    requests = [rig.send(n, key=n % 2) for n in range(6)]
    rig.run(1)
    assert rig.batches == [[0, 2, 4], [1, 3, 5]]
    assert [request.answer for request in requests] == [[n] for n in range(6)]


def test_the_next_call_starts_before_the_last_is_answered():
    rig, busy = Rig(), []
    rig.send("a", then=lambda _: busy.append(rig.batcher.is_busy(rig.worker)))
    rig.run()
    rig.send("b")
    rig.worker.finish()
    assert busy == [True]


def test_the_size_limit_counts_rows():
    rig = Rig(quick, max_batch_size=4)
    rig.send(1, 2, 3), rig.send(4, 5), rig.send(6, 7)
    rig.run(1)
    assert rig.batches == [[1, 2, 3], [4, 5, 6, 7]]


def test_a_large_request_is_cut_and_small_ones_run_between_its_pieces():
    rig = Rig(quick, max_batch_size=4)
    large = rig.send(*range(14))
    rig.run()
    small = rig.send("small")
    assert (rig.batcher.snapshot().running, rig.batcher.snapshot().queued) == (1, 1)
    rig.run(1)
    assert large.answer == list(range(14))
    assert small.ended < large.ended
    assert max(rig.sizes) == 4


def test_pieces_run_side_by_side_and_are_joined_in_row_order():
    rig = Rig(lambda rows: 0.1 / (1 + rows[0]), workers=3, max_batch_size=2)
    large = rig.send(*range(6))
    rig.run(1)
    assert (large.answer, large.ended) == (list(range(6)), 0.1)


@pytest.mark.parametrize("how", ["cancel", "expire"])
def test_the_rest_of_an_ended_request_never_runs(how):
    rig = Rig(quick, max_batch_size=2)
    large = rig.send(*range(10), timeout=0.005)
    rig.run()
    if how == "cancel":
        rig.batcher.cancel(large)
    rig.run(1)
    assert rig.batches == [[0, 1]]
    assert len(large.answers) == (how == "expire")
    assert rig.batcher.snapshot().queued_bytes == 0


def test_padded_size_bounds_batches_and_pieces():
    rig = Rig(quick, max_padded_size=100, max_wait=0.0)
    for length in [10, 10, 10, 50, 10, 500]:
        rig.send(length, length=length)
    large = rig.send(*[40] * 5, length=40)
    rig.run(1)
    assert rig.batches == [[10, 10, 10], [50, 10], [500], [40, 40], [40, 40], [40]]
    assert large.answer == [40] * 5


def test_a_caller_that_left_never_reaches_the_model():
    rig = Rig()
    held = rig.hold()
    gone, kept = rig.send("gone", nbytes=7), rig.send("kept", nbytes=2)
    for request in (gone, gone, held):
        rig.batcher.cancel(request)
    snapshot = rig.batcher.snapshot()
    assert (snapshot.queued, snapshot.queued_bytes, snapshot.running) == (1, 2, 0)
    assert not rig.worker.call.wanted()
    rig.worker.finish()
    rig.worker.finish()
    assert rig.batches == [["held"], ["kept"]]
    assert (gone.answers, held.answers, kept.answer) == ([], [], ["kept"])


def test_a_full_queue_refuses_at_once_and_recovers():
    rig = Rig(max_queue=2)
    rig.hold()
    rig.send_each("ab")
    refused = rig.send("c")
    assert refused.cause is Cause.REFUSED
    assert refused.answer.retry_after > 0
    assert rig.batcher.overloaded
    assert rig.batcher.refusal(0.0, 30.0, 0) == refused.answer
    rig.run(2)
    rig.worker.finish()
    assert rig.batcher.refusal(2.0, 30.0, 0) is None
    assert not rig.batcher.overloaded


def test_a_free_worker_makes_room_in_a_small_queue():
    rig = Rig(quick, max_queue=2)
    requests = rig.send_each("abcd")
    rig.run(1)
    assert [request.cause for request in requests] == [None] * 4


def test_queued_bytes_are_bounded_but_an_empty_queue_takes_anything():
    rig = Rig(workers=0, max_queue_bytes=100)
    assert rig.send("huge", nbytes=500).answers == []
    assert "100 bytes" in rig.send("more", nbytes=1).answer.message


def test_deadlines_are_kept_during_a_long_call_and_with_no_workers():
    rig = Rig()
    running = rig.send("running", timeout=0.3)
    rig.run()
    requests = [running, rig.send("slow", timeout=5), rig.send("quick", timeout=0.1)]
    rig.batcher.remove_worker(rig.worker)
    rig.run(10)
    rig.worker.finish()
    for request in requests:
        assert request.cause is Cause.EXPIRED
        assert request.deadline <= request.ended <= request.deadline + 0.002


def test_requests_wait_for_the_first_worker():
    rig = Rig(quick, workers=0)
    request = rig.send("a")
    rig.run(5)
    rig.add_worker()
    rig.run(1)
    assert request.answer == ["a"]


def test_priorities_order_a_batch_and_share_it():
    rig = Rig(quick)
    rig.send("background", priority=9), rig.send("plain"), rig.send("urgent", priority=1)
    rig.run(1)
    assert rig.batches == [["urgent", "plain", "background"]]


def test_a_low_priority_does_not_starve():
    rig = Rig(quick, max_batch_size=1)
    rig.send("low", priority=9)
    rig.loop.now += 0.001
    rig.send_each(range(50), priority=1)
    rig.run(1)
    assert 0 < rig.batches.index(["low"]) < 10


def test_keys_take_turns():
    rig = Rig(quick, max_batch_size=2)
    rig.send_each(range(20), key="flood")
    rig.send("rare", key="rare")
    rig.run(1)
    assert rig.batches[1] == ["rare"]


def test_unique_keys_and_callers_that_left_leave_nothing_behind():
    class Body(list):
        pass

    rig, bodies = Rig(quick), []
    for n in range(300):
        request = rig.send(n, key=n, priority=n % 7)
        request.payload = Body([n])
        bodies.append(weakref.ref(request.payload))
        if n % 2:
            rig.batcher.cancel(request)
    rig.run(10)
    del request
    gc.collect()
    assert not any(body() for body in bodies)
    queue = rig.batcher._queue
    assert not [thing for thing in gc.get_referrers(queue) if isinstance(thing, Bucket | Flow)]


def test_cancelled_requests_do_not_pile_up_behind_a_waiting_one():
    rig = Rig(workers=0)
    first = rig.send("first")
    for n in range(1000):
        rig.batcher.cancel(rig.send(n))
    assert len(first._place.tickets) <= 3


def test_a_raising_callback_harms_no_batch_mate():
    rig = Rig(quick)
    rig.send("a", then=lambda _: 1 / 0)
    mate = rig.send("b")
    rig.run(1)
    assert mate.answer == ["b"]


def test_a_request_that_cannot_be_cut_fails_alone():
    class Uncuttable(Request, eq=False):
        def cut(self, start, stop):
            raise RuntimeError("secret")

    rig = Rig(quick, max_batch_size=2)
    large = Uncuttable([1, 2, 3], 3, "k", 0.0, 30.0, clock=rig.loop.time, answers=[], chunks=[])
    rig.batcher.submit(large)
    other = rig.send("a")
    rig.run(1)
    assert (large.cause, other.answer) == (Cause.MODEL, ["a"])


def test_callbacks_may_submit_and_cancel():
    rig, later = Rig(quick), []

    def meddle(_):
        rig.batcher.cancel(mate)
        later.append(rig.send("later"))

    rig.send("a", then=meddle)
    mate = rig.send("b")
    rig.run(1)
    assert (mate.answers, later[0].answer) == ([], ["later"])


def test_a_fixed_window_waits_unless_the_batch_fills():
    rig = Rig(quick, max_wait=0.05, max_batch_size=3)
    first = rig.send("a")
    rig.run(0.04)
    rig.send("b")
    rig.send_each("xyz", key="full")
    rig.run(1)
    assert rig.batches == [["x", "y", "z"], ["a", "b"]]
    assert first.timing.started == pytest.approx(0.05, abs=0.002)


def test_a_fixed_window_yields_to_a_deadline():
    rig = Rig(lambda rows: 1e-4, max_wait=1000.0)
    request = rig.send("a", timeout=0.5)
    rig.run(1)
    assert request.answer == ["a"]


def test_an_outage_spares_running_requests_and_close_spares_none():
    rig = Rig()
    held, waiting = rig.hold(), rig.send("a")
    rig.batcher.set_outage(CLOSING)
    rig.batcher.set_outage(None)
    assert (held.answers, waiting.answer) == ([], CLOSING)
    rig.batcher.close(CLOSING)
    rig.worker.finish()
    assert (held.answer, rig.send("late").answer) == (CLOSING, CLOSING)
    rig.run()
    assert rig.loop.pending() == 0


def test_one_callers_very_long_text_does_not_get_short_ones_refused():
    rig = Rig(seconds=lambda rows: 0.2 if "slow" in rows else 0.003)
    for row, length in [("long", 50_000), *[("quick", 0)] * 3, *[("slow", 4)] * 3]:
        rig.send(row, length=length)
        rig.run(1)
    rig.send("slow", length=4)
    rig.run(0.01)
    requests = rig.send_each("abc", length=1)
    rig.run(10)
    assert [isinstance(request.answer, Failure) for request in requests] == [False] * 3
