"""Turns a policy's choice into a batch that fits its limits and its requests' deadlines."""

from __future__ import annotations

from math import inf

from .cost import Cost, size_of
from .policy import BatchSpec
from .ticket import Ticket
from .waiting import Queue

DELIVERY = 1e-3  # Seconds allowed for writing an answer.


def fill(spec: BatchSpec, max_padded: float) -> list[Ticket]:
    batch: list[Ticket] = []
    padded = min(spec.padded, max_padded)
    rows = longest = 0
    for bucket, allowed in spec.draws():
        most = min(len(batch) + allowed, spec.requests)
        if not bucket.count:
            continue
        if padded == inf:
            rows += bucket.take(batch, spec.rows - rows, most - len(batch))
        else:
            # Each length may lower the number of rows that fit, so look before taking.
            count, fitting = 0, rows
            for ticket in bucket:
                grown, length = fitting + ticket.rows, max(longest, ticket.length)
                held = len(batch) + count
                if held and (held >= most or grown > spec.rows or grown * length > padded):
                    break
                count, fitting, longest = count + 1, grown, length
            rows += bucket.take(batch, fitting - rows, count)
    return batch


def fill_in_time(
    now: float, spec: BatchSpec, queue: Queue, cost: Cost, max_padded: float
) -> tuple[list[Ticket], list[Ticket]]:
    """A batch whose requests outlive its call, and the requests that were passed over as too late for it.

    Sizing a call for its most urgent request collapses under overload: the calls shrink, so the next
    request is more urgent still. That is done only when the others can afford it.
    """
    batch = fill(spec, max_padded)
    scale = cost.curve.margin
    end = now + scale * cost.of_size(size_of(batch)) + DELIVERY
    urgent = [ticket for ticket in batch if ticket.deadline < end]
    if not urgent:
        return batch, []
    patient = [ticket for ticket in batch if ticket.deadline >= end]
    if patient:
        rescued = _largest_in_time(now, urgent, spec.rows, cost, scale)
        backlog = cost.of_rows(spec.rows) * queue.rows / spec.rows
        if rescued and min(t.deadline for t in patient) > end + 2 * (end - now) + backlog:
            queue.put_back(patient)
            return rescued, _without(urgent, rescued)

    wanted = len(batch)
    while len(patient) < wanted and (more := fill(spec, max_padded)):
        for ticket in more:
            (urgent if ticket.deadline < end else patient).append(ticket)
    rows, padded = spec.rows, min(spec.padded, max_padded)
    chosen = _prefix(patient[:wanted], rows, padded)
    if len(patient) < wanted:
        candidates = _prefix(sorted(patient + urgent, key=lambda t: -t.deadline)[:wanted], rows, padded)
        chosen = _largest_in_time(now, candidates, rows, cost, scale)
        # If nobody is expected to make it, try anyway if the worker is free or the estimate may be stale.
        if not chosen and not (queue.count and cost.is_current(now)):
            chosen = candidates
    queue.put_back(_without(patient, chosen))
    return chosen, _without(urgent, chosen)


def _largest_in_time(
    now: float, tickets: list[Ticket], max_rows: int, cost: Cost, scale: float
) -> list[Ticket]:
    ranked = sorted(tickets, key=lambda ticket: -ticket.deadline)
    rows = total = longest = 0
    for count, ticket in enumerate(ranked):
        length = ticket.length or 1
        rows, total, longest = rows + ticket.rows, total + ticket.rows * length, max(longest, length)
        end = now + scale * cost.of_size((rows, total, rows * longest)) + DELIVERY
        if end > ticket.deadline or (count and rows > max_rows):
            return ranked[:count]
    return ranked


def _prefix(tickets: list[Ticket], max_rows: int, max_padded: float) -> list[Ticket]:
    rows = longest = 0
    for count, ticket in enumerate(tickets):
        rows, longest = rows + ticket.rows, max(longest, ticket.length)
        if count and (rows > max_rows or rows * longest > max_padded):
            return tickets[:count]
    return tickets


def _without(tickets: list[Ticket], chosen: list[Ticket]) -> list[Ticket]:
    taken = set(chosen)
    return [ticket for ticket in tickets if ticket not in taken]
