from carpool.batching import sequences
from carpool.batching.ticket import Cause
from carpool.batching.worker import Trouble
from tests.batching.rig import Rig, fault


def quick(rows):
    return 0.01


def test_a_sequence_runs_in_order_on_one_worker_one_request_a_call():
    rig = Rig(quick, workers=2)
    for step in range(5):
        for name in "abcd":
            rig.send((name, step), sequence=name)
        rig.run(0.004)
    rig.run(1)
    for name in "abcd":
        seen = [[step for rows in w.seen for n, step in rows if n == name] for w in rig.workers]
        assert sorted(seen) == [[], [0, 1, 2, 3, 4]]
    assert all(len({name for name, _ in batch}) == len(batch) for batch in rig.batches)
    assert max(rig.sizes) > 1
    assert all(worker.seen for worker in rig.workers)


def test_sequences_and_other_requests_take_turns():
    rig = Rig(quick, max_batch_size=1)
    rig.send_each("sss", sequence="s"), rig.send_each("ppp")
    rig.run(1)
    assert rig.batches == [["s"], ["p"]] * 3


def test_a_sequence_request_is_never_run_again():
    rig = Rig(quick, lambda rows: Trouble.ERROR)
    requests = [rig.send(name, sequence=name) for name in "ab"]
    rig.run(1)
    assert rig.batches == [["a", "b"]]
    assert [(request.cause, request.answer.detail) for request in requests] == [(Cause.MODEL, None)] * 2


def test_a_lost_worker_fails_the_sequences_next_request_and_then_it_may_restart():
    rig = Rig(quick)
    rig.send(0, sequence="s")
    rig.run(1)
    rig.worker.die()
    rig.run(1)
    lost, restarted = rig.send(1, sequence="s"), rig.send(0, sequence="s")
    rig.run(1)
    assert "start the sequence again" in lost.answer.message
    assert restarted.answer == [0]


def test_requests_waiting_for_a_lost_worker_fail():
    rig = Rig(workers=2)
    requests = rig.send_each(range(3), sequence="s")
    rig.run()
    next(worker for worker in rig.workers if worker.call).die()
    rig.run(1)
    assert [request.cause for request in requests] == [Cause.MODEL] * 3
    assert rig.batches == [[0]]


def test_the_sequence_table_is_bounded_and_expires(monkeypatch):
    monkeypatch.setattr(sequences, "MAX_SEQUENCES", 2)
    rig = Rig(quick)
    rig.send(0, sequence="a"), rig.send(0, sequence="b")
    assert rig.send(0, sequence="c").cause is Cause.REFUSED
    rig.send(1, sequence="a", ends_sequence=True)
    rig.run(1)
    after_end = rig.send(0, sequence="c")
    rig.run(sequences.IDLE_SECONDS + 1)
    after_expiry = [rig.send(0, sequence=name) for name in "de"]
    rig.run(1)
    assert [request.answer for request in [after_end, *after_expiry]] == [[0]] * 3


def test_a_sequence_request_too_large_for_one_call_is_bad_input():
    assert Rig(max_batch_size=2).send(1, 2, 3, sequence="s").cause is Cause.BAD_INPUT


def test_chunks_renew_deadlines_and_a_short_stream_ends_early():
    rig = Rig(call_timeout=1.0)
    short, long = rig.send_each("ab", timeout=1.0)
    rig.run()
    call = rig.worker.call
    call.settle(0, "done")
    for chunk in range(5):
        rig.run(0.8)
        call.emit(0, "ignored")
        call.emit(1, chunk)
    assert (short.answer, short.chunks, call.wanted()) == ("done", [], True)
    rig.worker.finish(["again", "end"])
    assert (short.answer, long.answer) == ("done", "end")
    assert long.chunks == [(chunk, 0) for chunk in range(5)]


def test_long_streams_neither_shrink_batches_nor_cause_refusals():
    rig = Rig()
    for size in [1, 1, 1, 8, 8, 8]:
        rig.send_each(range(size))
        rig.run()
        rig.worker.call.emit(0, "x")
        rig.run(size * size / 10)
        rig.worker.finish()
    rig.hold()
    assert rig.batcher.snapshot().cap == 256
    assert not any(request.answers for request in rig.send_each(range(1000), timeout=0.1))


def test_a_stream_that_stalls_expires():
    rig = Rig()
    request = rig.send("a", timeout=1.0)
    rig.run(0.5)
    rig.worker.call.emit(0, "x")
    rig.run(5)
    assert request.cause is Cause.EXPIRED
    assert 1.5 <= request.ended < 1.51


def test_a_stream_that_has_begun_is_not_run_again():
    rig = Rig()
    begun, silent = rig.send_each("ab")
    rig.run()
    rig.worker.call.emit(0, "x")
    rig.worker.fail(fault(Trouble.ERROR, ["a", "b"]))
    rig.worker.finish()
    assert (begun.cause, begun.answer.detail, silent.answer) == (Cause.MODEL, None, ["b"])


def test_a_pieces_chunks_say_where_its_rows_begin():
    rig = Rig(max_batch_size=2)
    request = rig.send(*range(4))
    rig.run()
    for chunk in "xy":
        rig.worker.call.emit(0, chunk)
        rig.worker.finish()
    assert request.chunks == [("x", 0), ("y", 2)]


def test_a_worker_holds_a_sequence_until_it_ends_or_is_forgotten():
    rig = Rig(quick, workers=2)
    rig.send("a", sequence="a")
    rig.run(1)
    assert rig.batcher.sequence_holders() == {worker for worker in rig.workers if worker.seen}
    rig.send("a", sequence="a", ends_sequence=True)
    rig.run(1)
    assert not rig.batcher.sequence_holders()
    rig.send("b", sequence="b")
    rig.run(sequences.IDLE_SECONDS + 1)
    assert not rig.batcher.sequence_holders()
