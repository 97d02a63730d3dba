"""Checks the load tester's figures against servers whose behaviour is known."""

import asyncio
import math
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from embserve.loadgen.results import Load
from embserve.loadgen.search import RateSearch
from tests.helpers.server import die_with_parent, wait_until
from tests.loadgen.fake_server import TRIALS, FakeServer, reply
from tests.loadgen.steps import step_of


@contextmanager
def pauses():
    """Measures the machine's own stalls, as the time by which each of a thread's sleeps overran."""
    found, done = [0.0], threading.Event()

    def watch():
        while not done.is_set():
            began = time.monotonic()
            time.sleep(0.01)
            found.append(time.monotonic() - began - 0.01)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield found
    finally:
        done.set()
        watcher.join()


@contextmanager
def command(url, *flags):
    arguments = [sys.executable, "-X", "importtime", "-m", "embserve", "loadtest", url, "--model=m"]
    with subprocess.Popen(
        [*arguments, *map(str, flags)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=die_with_parent,
        pipesize=1 << 20,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def test_percentiles_are_exact_to_three_digits():
    latencies = np.random.default_rng(0).lognormal(-5, 1.5, 20_000)
    found = step_of(latencies, Load(rate=1)).latency_ms
    for percentile in 50, 90, 99, 99.9:
        expected = np.sort(latencies)[round(200 * percentile) - 1] * 1e3
        assert found[f"p{percentile:g}"] == pytest.approx(expected, rel=2e-3)
    assert found["mean"] == pytest.approx(latencies.mean() * 1e3, rel=1e-3)
    assert found["max"] == pytest.approx(latencies.max() * 1e3, rel=2e-3)


@pytest.mark.parametrize("connections", [8, 512])
def test_a_freeze_shows_in_the_tail_as_the_arithmetic_says(loadtest, connections):
    rate, seconds, freeze = 200, 3, 1
    # With few connections, the backlog is worked off in turn, so their delay is the shorter.
    delay = 0.02 if connections > rate else 0.001
    thaw = None

    async def infer(number):
        nonlocal thaw
        if number == rate // 2:
            thaw = time.monotonic() + freeze
        await asyncio.sleep(delay + max(0, (thaw or 0) - time.monotonic()))
        return reply()

    with FakeServer(infer) as server, pauses() as stalls:
        flags = "--rate", rate, "--duration", seconds, "--max-connections", connections
        found = loadtest(server.url, *flags).json
    count, latency = found["requests"], {k: v / 1e3 for k, v in found["latency_ms"].items()}
    assert found["answered"] == count == len(server.bodies) - TRIALS
    assert abs(count - rate * seconds) < 4 * math.sqrt(rate * seconds)

    # The slowest k requests are the first k to be due in the freeze. The k-th is due k / rate into
    # it, give or take sqrt(k) / rate. A busy machine only adds: at worst, every stall that it had.
    added = sum(stall for stall in stalls if stall > 0.005) + 0.15
    for percentile in 90, 95, 99:
        slower = count * (1 - percentile / 100)
        expected, spread = delay + freeze - slower / rate, 4 * math.sqrt(slower) / rate
        assert expected - spread < latency[f"p{percentile}"] < expected + spread + added
    assert freeze <= latency["max"] < freeze + delay + added
    assert delay - 0.001 <= latency["p50"] < delay + added
    assert min(interval["throughput"] for interval in found["timeline"]) == 0
    assert any("limit of 8 connections" in text for text in found["warnings"]) == (connections == 8)


def test_a_closed_loop_keeps_its_concurrency_and_leaves_out_the_warm_up(loadtest):
    inside = most = 0

    async def infer(number):
        nonlocal inside, most
        inside += 1
        most = max(most, inside)
        await asyncio.sleep(0.05)
        inside -= 1
        return reply()

    with FakeServer(infer) as server:
        found = loadtest(server.url, "--concurrency", 3, "--warmup", 0.5, "--duration", 0.5).json
    assert most == found["generator"]["connections"] == 3
    assert 0 < found["requests"] <= min(3 * (0.5 / 0.049 + 1), len(server.bodies) - TRIALS - 3)
    assert found["latency_ms"]["min"] >= 49


def test_errors_are_counted_by_kind_and_only_timeouts_have_a_latency(loadtest):
    faults = {
        1: reply(503, b'{"error": "full\\u001b[31m <b>"}'),
        2: reply(503),
        3: reply(500, b"oops"),
        4: None,
        5: b"SSH-2.0\r\n",
    }

    async def infer(number):
        await asyncio.sleep(3600 if number == 6 else 0)
        return faults.get(number, reply())

    with FakeServer(infer) as server:
        run = loadtest(server.url, "--rate", 100, "--timeout", 2, "--max-error-rate", 0.01)
    expected = {"HTTP 503": 2, "HTTP 500": 1, "disconnect": 1, "bad reply": 1, "timeout": 1}
    assert run.json["errors"] == expected
    assert run.json["answered"] + 6 == run.json["requests"] == len(server.bodies) - TRIALS
    assert run.json["latency_ms"]["max"] >= 2000
    assert "2 x HTTP 503: full [31m <b>" in run.printed
    assert (run.status, run.json["passed"]) == (3, False)


@pytest.mark.parametrize("load", [("--rate", 100), ("--concurrency", 2)])
def test_a_server_that_goes_away_gives_connect_errors(loadtest, load):
    async def infer(number):
        server.stop_listening()
        return reply()

    with FakeServer(infer) as server:
        run = loadtest(server.url, *load)
    assert list(run.json["errors"]) == ["connect"]
    assert (run.status, run.json["latency_ms"]) == (3, {})
    assert "no request was answered" in run.printed


@pytest.mark.parametrize(
    "raw",
    [
        b"HTTP/1.0 200 OK\r\n\r\n{}",
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"2\r\n{}\r\n0\r\n\r\n",
    ],
)
def test_servers_that_close_after_each_reply_are_no_error(loadtest, raw):
    async def infer(number):
        return raw

    with FakeServer(infer, closes=True) as server:
        found = loadtest(server.url, "--rate", 50).json
    assert found["answered"] == found["requests"] == len(server.bodies) - TRIALS > 0


def test_an_impossible_rate_ends_and_owns_up(loadtest):
    with FakeServer() as server:
        run = loadtest(server.url, "--rate", 1e8, "--timeout", 1, "--max-connections", 4)
    assert run.json["requests"] == pytest.approx(0.3e8, rel=0.01)
    assert run.json["errors"]["timeout"] > 0.99 * run.json["requests"]
    assert "limit of 4 connections" in run.printed


def test_a_stalled_generator_blames_itself():
    with (
        FakeServer() as server,
        command(server.url, "--rate=200", "--duration=2", "--warmup=0") as tester,
    ):
        wait_until(lambda: len(server.bodies) > TRIALS + 10)
        os.kill(tester.pid, signal.SIGSTOP)
        time.sleep(0.7)
        os.kill(tester.pid, signal.SIGCONT)
        assert "The tester was the limit" in tester.communicate(timeout=60)[0]


def test_ctrl_c_prints_the_results_and_torch_is_never_imported(tmp_path):
    flags = "--rate=100", "--duration=600", "--warmup=0", "--json", tmp_path / "out.json"
    with FakeServer() as server, command(server.url, *flags) as tester:
        wait_until(lambda: len(server.bodies) > TRIALS + 10)
        tester.send_signal(signal.SIGINT)
        printed, imports = tester.communicate(timeout=60)
    assert tester.returncode == 130
    assert "p99" in printed
    assert '"interrupted": true' in (tmp_path / "out.json").read_text()
    assert " hdrh" in imports
    assert " torch" not in imports
    assert " matplotlib" not in imports


@pytest.mark.parametrize("first", [Load(concurrency=32), Load(rate=100), Load(rate=3000)])
def test_the_search_finds_where_the_p99_breaks(first):
    search = RateSearch(10, first=first)
    while load := search.next:
        rate = int(load.rate or 1000)
        search.record(step_of([0.005 if rate <= 700 else 0.011] * rate, load))
    assert 700 / 1.05 <= search.outcome().rate <= 700


def test_the_search_refuses_a_rate_whose_queue_grows_and_may_find_none():
    search = RateSearch(10_000, first=Load(rate=1000))
    while load := search.next:
        search.record(step_of(np.linspace(0, 1, int(load.rate)), load))
    assert search.outcome().rate is None
