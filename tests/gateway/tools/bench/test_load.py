"""The generator: what it sends when, and how it counts what comes back."""

import itertools
import threading
import time

import numpy as np
import pytest
import uvloop

from carpool.tools.bench.arrivals import schedule
from carpool.tools.bench.generator import generate
from carpool.tools.bench.http import HttpChannel, HttpRequest
from carpool.tools.bench.results import Load
from carpool.tools.bench.tally import LatencyHistogram
from tests.gateway.tools.bench.fakes import briefly, echo, fake_server, reply


def load(**settings):
    return Load(**{"duration_s": 0.1, "connections": 64, "deadline_ms": 30_000, **settings})


def run_load(server, shape, watcher=None):
    channel = HttpChannel(server.url, [HttpRequest(b"1")], {})
    return uvloop.run(generate(channel, lambda got: (got.status, got.body) == (200, b"1"), shape, watcher))


def test_each_kind_of_reply_is_counted_apart():
    replies = [
        reply(1),
        reply(2),
        reply("busy", 503),
        reply("busy", 429),
        reply("oops", 500),
        None,
        b"not http at all\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 5\r\n\r\n1",
        reply("slow", 504),
        b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n1",
        b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\n1\r\n0\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" + reply(1),
    ]
    with fake_server(lambda request: replies[request.number]) as server:
        run = run_load(server, load(rate=120, burst_size=12))
    counts = run.counts
    assert (counts.right, counts.wrong, counts.refused, counts.failed, counts.late) == (4, 1, 2, 4, 1)
    assert sum(problem.count for problem in run.problems) == 8
    assert "oops" in next(problem.example for problem in run.problems if problem.cause == "status 500")


def test_a_server_that_never_answers_ends_the_run_with_late_requests():
    over = threading.Event()
    with fake_server(lambda request: over.wait(60) and None) as server:
        run = run_load(server, load(connections=3, deadline_ms=150))
        over.set()
    assert run.counts.late == run.counts.total == 3
    assert run.throughput == 0
    assert run.percentile("10") >= 149


def test_an_open_loop_keeps_sending_while_nothing_is_answered():
    everyone = threading.Barrier(20, timeout=30)
    with fake_server(lambda request: (everyone.wait(), reply(1))[1]) as server:
        run = run_load(server, load(rate=100, duration_s=0.2, arrivals="even"))
    assert run.counts.right == 20


def test_a_stalled_generator_is_reported_and_its_delay_counts_as_latency():
    stalls = iter([0.15])
    with fake_server(echo) as server:
        shape = load(rate=100, duration_s=0.6, arrivals="even")
        run = run_load(server, shape, lambda *_: time.sleep(next(stalls, 0)))
    assert run.latency_ms.max >= 130
    assert run.generator.limit


def test_running_out_of_connections_is_reported():
    with fake_server(echo) as server:
        run = run_load(server, load(rate=100, burst_size=10, connections=1))
    assert "connections were in use" in run.generator.limit


def test_load_that_was_never_sent_passes_no_threshold(tmp_path):
    with fake_server(echo) as server:
        words = "-i", "1", "-c", "1", "--rate", "1000000", "--max-error-percent", "100"
        result = briefly(f"{server.url}/m", *words, folder=tmp_path)
    assert result.run["generator"]["unsent"] > 90_000
    assert (result.exit_code, "could not send all the load" in result.output) == (1, True)


def test_batch_sizes_and_server_timings_are_read():
    timing = 'cache;dur=99, queue;desc="waiting";dur=2.5, model;dur=4'
    with fake_server(lambda request: reply(1, x_batch_size=8, server_timing=timing)) as server:
        run = run_load(server, load(connections=2))
    assert [(size.rows, size.requests) for size in run.batch_sizes] == [(8, run.counts.right)]
    assert (run.queue_ms.mean, run.model_ms.mean) == (2.5, 4)
    assert run.counts.right == len(server.posts)


def test_arrivals_have_the_shape_asked_for():
    def times(**settings):
        return np.array(list(schedule(load(duration_s=10, **settings))))

    gaps = np.diff(times(rate=1000, arrivals="poisson"))
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.001, 0.001), rel=0.05)
    assert np.diff(times(rate=10, arrivals="even")) == pytest.approx([0.1] * 99)
    bursts = [(at, len(list(group))) for at, group in itertools.groupby(times(rate=10, burst_size=25))]
    assert bursts == [(0, 25), (2.5, 25), (5, 25), (7.5, 25)]
    assert np.histogram(times(rate=0, end_rate=80), [0, 5, 10])[0].tolist() == [100, 300]
    assert np.histogram(times(rate=80, end_rate=0), [0, 5, 10])[0].tolist() == [300, 100]


def test_percentiles_are_within_half_a_percent():
    values = np.random.default_rng(0).lognormal(2, 1.5, 50_030)
    histogram = LatencyHistogram()
    for part in np.split(values, 10):
        histogram.add(part.tolist())
    for key, found in histogram.times().percentiles.items():
        assert found == pytest.approx(np.percentile(values, float(key), method="inverted_cdf"), rel=0.005)


def test_a_server_that_goes_away_gives_failures_and_exit_status_1(tmp_path):
    with fake_server(lambda request: echo(request) if request.number < 2 else None) as server:
        result = briefly(f"{server.url}/m", "-i", "1", folder=tmp_path)
    assert result.exit_code == 1
    assert result.run["counts"]["failed"] > 0
    assert "the connection closed" in result.output
