import random

import pytest

from carpool.batching.states import RUNNING, move
from tests.batching.rig import Rig


def test_an_ended_ticket_cannot_run_again():
    rig = Rig(lambda rows: 0.001)
    request = rig.send("a")
    rig.run(1)
    with pytest.raises(RuntimeError, match="from ENDED to RUNNING"):
        move([request], RUNNING)


def test_cancelling_a_ticket_that_was_never_accepted_changes_nothing():
    rig = Rig(lambda rows: 0.001)
    request = rig.make("a")
    rig.batcher.cancel(request)
    rig.batcher.submit(request)
    rig.run(1)
    assert request.answer == ["a"]


def books(batcher):
    queue, ledger = batcher._queue, batcher._ledger
    buckets = {
        (key, name): (bucket.count, bucket.rows, bucket.longest, [ticket.payload for ticket in bucket])
        for key, flow in queue.flows.items()
        for name, bucket in flow.buckets.items()
    }
    return buckets, queue.count, queue.rows, queue.nbytes, len(ledger), ledger.due


@pytest.mark.parametrize("by_length", [False, True])
def test_submit_keeps_the_same_books_as_the_methods_that_it_copies(by_length):
    chance, fast, slow = random.Random(0), Rig(workers=0), Rig(workers=0)
    for rig in fast, slow:
        rig.batcher._queue.group_by_length(by_length)
    for number in range(100):
        rows = [number] * chance.randint(1, 3)
        fields = {
            "key": chance.choice("ab"),
            "timeout": chance.uniform(1, 9),
            "nbytes": chance.randrange(100),
            "length": chance.choice([5, 40, 41]) if by_length else 0,
            "caller": chance.choice([0, 0, 7]),
            "priority": chance.choice([0, 0, 1, 5]),
        }
        fast.send(*rows, **fields)
        ticket = slow.make(*rows, **fields)
        slow.batcher._queue.add(ticket)
        slow.batcher._ledger.open(ticket)
        assert books(fast.batcher) == books(slow.batcher)
