"""The highest sustained rate, the bottleneck and the count of replicas."""

import asyncio
from dataclasses import replace

import numpy as np
import pytest

from embserve.loadgen import capacity
from embserve.loadgen import run as running
from embserve.loadgen.bottleneck import find_bottleneck
from embserve.loadgen.readings import Gains
from embserve.loadgen.results import Host, Load
from embserve.loadgen.scenario import Scenario
from embserve.loadgen.target import Target
from tests.loadgen.fake_server import FakeServer, reply
from tests.loadgen.steps import HEALTHY, step_of

HOST = Host("cpu", "avx2", 4, 2**30, None, threads=4, http_workers=1, embserve="0")


def at_rate(rate, ms, errors=None):
    return step_of([ms / 1e3] * rate, Load(rate=rate), errors=errors)


def with_connections(count, throughput):
    return step_of([count / throughput] * throughput, Load(concurrency=count))


def judged(steps, lone_ms=1, **settings):
    """Returns the sustained step's rate or connections, and why each step was saturated."""
    scenario = Scenario(model="m", **settings)
    steps = capacity.judge(steps, scenario, lone_ms)
    best = capacity.best_of(steps, scenario)
    return best and best.load.size, [step.saturation for step in steps]


def test_a_step_with_a_long_median_a_backlog_or_refusals_is_saturated():
    backlog = step_of(np.linspace(0, 1, 800), Load(rate=800))
    steps = [at_rate(400, 150), at_rate(100, 1), at_rate(200, 9), backlog]
    assert judged([*steps, at_rate(300, 1, {"HTTP 503": 100})]) == (
        200,
        [
            "the median of 150 ms was 150 times the 1 ms at light load",
            None,
            None,
            "only 400 requests a second were answered",
            "25% of the requests failed",
        ],
    )


def test_the_lightest_step_is_compared_with_a_lone_request():
    assert judged([at_rate(100, 150), at_rate(200, 160)])[0] is None
    assert judged([at_rate(100, 150), at_rate(200, 160)], lone_ms=140)[0] == 200


def test_a_verdict_does_not_depend_on_the_lighter_steps():
    heavy = with_connections(128, 10_000)
    for lighter in [], [with_connections(1, 1000)], [with_connections(8, 2000)]:
        assert judged([*lighter, heavy])[1][-1].startswith("the median of 12.8 ms was 12.8 times")
    assert judged([at_rate(100, 2), at_rate(200, 19), at_rate(300, 21)], lone_ms=None)[0] == 200


def test_light_load_is_the_median_of_the_timed_trials(loadtest, monkeypatch):
    monkeypatch.setattr(Target, "latencies_ms", lambda *_: [90, 3, 1, 2, 1])
    monkeypatch.setattr(running, "measure", lambda *_: at_rate(100, 30))
    with FakeServer() as server:
        run = loadtest(server.url, "--rate", 100, "--distinct", 1, "--target-rate", 5)
    assert run.json["saturation"].endswith("15 times the 2 ms at light load")
    printed = [line[9:] for line in run.printed.splitlines() if line.startswith("warning: ")]
    assert run.json["warnings"] == printed
    assert [text.split()[0] for text in printed] == ["Even", "Replicas"]


def test_a_closed_loop_with_only_late_answers_needs_more_time(loadtest, monkeypatch, tmp_path):
    monkeypatch.setattr(Target, "latencies_ms", lambda *_: [2000])
    monkeypatch.setattr(running, "measure", lambda *_: step_of([2], Load(concurrency=1)))
    with FakeServer() as server:
        run = loadtest(server.url, "--distinct", 1, "--target-rate", 5, "--report", tmp_path / "p")
    assert run.json["sustained"] is run.json["replicas"] is None
    assert run.printed.splitlines()[1].endswith("try a longer --duration.")


def test_bad_requests_are_no_saturation_but_a_missed_threshold_is():
    steps = [at_rate(100, 1), at_rate(200, 5, {"HTTP 400": 50})]
    assert judged(steps) == (200, [None, None])
    assert capacity.sustained(steps, steps[1]).rate == 160
    assert judged(steps, max_p99=4) == (100, [None, "the p99 of 5 ms was over 4 ms"])
    assert judged([at_rate(100, 1, {"HTTP 429": 1})])[0] is None
    assert judged([at_rate(100, 1, {"HTTP 429": 1})], max_error_rate=0.01)[0] == 100


def test_a_closed_loop_is_saturated_once_more_connections_add_nothing():
    steps = [with_connections(*own) for own in ((1, 1000), (4, 3000), (8, 3100), (256, 4000))]
    best, reasons = judged(steps)
    assert (best, reasons[:2]) == (4, [None, None])
    assert reasons[2] == "the throughput was less than 5% above that at 4 connections"
    assert reasons[3].startswith("the median of 64 ms was 64 times")


def test_a_search_is_judged_by_its_goal_and_not_by_its_probe():
    steps = [with_connections(32, 5000), at_rate(100, 1), at_rate(200, 19), at_rate(300, 21)]
    assert judged(steps, sla_p99=20) == (200, [None] * 3 + ["the p99 of 21 ms was over 20 ms"])


@pytest.mark.parametrize(
    ("target", "rate", "count"), [(20_000, 8000, 5), (1, 8000, 2), (2100, 1000, 4), (2101, 1000, 5)]
)
def test_replicas_follow_the_sizing_guide(target, rate, count):
    assert capacity.replicas(target, rate).count == count


@pytest.mark.parametrize(
    ("http", "workers", "decode", "stages", "changes", "part"),
    [
        (0.95, 0.1, 0.02, {}, {}, "http"),
        (0.95, 0.05, 0.2, {}, {}, "http"),
        (0.1, 0.1, 0.85, {}, {}, "decode"),
        (0.3, 0.9, 0.01, {"lookup": 3, "dense": 1, "queue": 50}, {}, "lookup"),
        (0.3, 0.6, 0.01, {"lookup": 1, "dense": 3}, {}, "dense"),
        (0.3, 0.9, 0.01, {"search": 3, "rank": 1}, {}, "search"),
        (0.1, 0.1, 0.01, {"queue": 9, "total": 10}, {}, "queue"),
        (0.6, 0.1, 0.01, {}, {"limited": True, "busy": 0.99}, "tester"),
        (0.95, 0.1, 0.01, {}, {"limited": True, "busy": 0.99}, "http"),
        (0.1, 0.1, 0.01, {}, {"connections": 512}, "connections"),
        (0.1, 0.1, 0.01, {}, {}, "unknown"),
    ],
)
def test_the_bottleneck_follows_from_the_evidence(http, workers, decode, stages, changes, part):
    busy = {"http": http, "workers": workers, "decode": decode}
    step = replace(at_rate(10, 1), server_busy=busy, server_stages_ms=stages, saturated=True)
    step = replace(step, generator=replace(HEALTHY, **changes))
    assert find_bottleneck(step, HOST, 512).part == part
    is_full = max(http, workers + decode) > 0.85 or part == "tester"
    assert bool(find_bottleneck(replace(step, saturated=False), HOST, 512)) == is_full


@pytest.mark.parametrize(
    ("cores", "threads", "http", "workers", "decode", "part"),
    [
        (16, 16, 0.97, 0.3, 0.25, "http"),
        (16, 16, 0.98, 0.02, 0.04, "http"),
        (16, 1, 0.95, 0.5, 0.5, "http"),
        (16, 16, 0.86, 0.6, 0.4, "dense"),
        (1, 1, 0.98, 0.7, 0.05, "dense"),
        (1, 1, 0.98, 0.1, 0.05, "http"),
    ],
)
def test_a_full_loop_is_named_if_it_is_the_limit(cores, threads, http, workers, decode, part):
    busy = {"http": http, "workers": workers, "decode": decode}
    step = replace(at_rate(10, 1), server_busy=busy, server_stages_ms={"dense": 1})
    found = find_bottleneck(step, replace(HOST, cores=cores, threads=threads), 512)
    assert (found.part, "--http-workers" in found.advice) == (part, part == "http")


@pytest.mark.parametrize("goal", ["sla_p99", "max_p99"])
@pytest.mark.parametrize(("errors", "cause"), [({}, "queueing"), ({"HTTP 503": 9}, "share its")])
def test_a_missed_goal_is_put_down_to_queueing(goal, errors, cause):
    scenario, busy = Scenario(model="m", **{goal: 4}), {"http": 0.72, "workers": 0.1, "decode": 0}
    (step,) = capacity.judge([replace(at_rate(100, 5, errors), server_busy=busy)], scenario, 1)
    only_a_goal = capacity.missed_only_a_goal(step, scenario)
    assert cause in find_bottleneck(step, HOST, 512, only_a_goal).evidence


def test_late_sends_are_no_bottleneck_in_a_sustained_step():
    late = replace(HEALTHY, limited=True, busy=0.1, late_p99_ms=3.75)
    step = replace(at_rate(1000, 1), generator=late)
    assert find_bottleneck(step, HOST, 512) is None
    assert find_bottleneck(replace(step, saturated=True), HOST, 512).part == "tester"


def test_busy_time_is_a_share_of_each_part_and_a_restart_gives_none():
    before = {"total.count": 5, "workers": 4, "http": 1, "batches": 1, "cpu": 1}
    after = {"total.count": 9, "workers": 4, "http": 2, "batches": 7, "cpu": 3, "decode.sum": 2}
    busy = Gains(before, after).busy(2, replace(HOST, http_workers=2))
    assert busy == {"http": 0.5, "workers": 0.75, "decode": 0.25, "cores": 0.5}
    assert Gains(after, before).busy(2, HOST) == {}


def test_every_output_leads_with_the_sustained_rate(loadtest, tmp_path):
    inside = 0

    async def one_at_a_time(number):
        nonlocal inside
        if inside:
            return reply(503)
        inside += 1
        await asyncio.sleep(0.02 if number else 0.3)  # The slow trial allows for a busy machine.
        inside -= 1
        return reply()

    page = tmp_path / "page.html"
    flags = "--batch", 7, "--distinct", 5, "--target-rate", 1000, "--report", page
    with FakeServer(one_at_a_time) as server:
        run = loadtest(server.url, "--concurrency", "1,8", "--duration", 0.5, *flags)
        text = page.read_text()
        overloaded = loadtest(server.url, "--concurrency", 8, *flags)
    light, heavy = run.json["steps"]
    held, lines = run.json["sustained"], run.printed.splitlines()
    assert (held["load"], held["rate"]) == (light["load"], light["throughput"])
    assert held["candidates_per_second"] == pytest.approx(7 * light["throughput"])
    assert (light["saturated"], heavy["saturated"]) == (False, True)
    assert run.json["load"] == run.json["bottleneck"]["load"] == heavy["load"]
    assert next(iter(run.json.values())) == lines[0]
    assert lines[0].startswith("Highest sustained rate: ") and " at 1 connection, " in lines[0]
    assert [line.split()[0] for line in lines if line.endswith("  saturated")] == ["8"]
    assert text.index(lines[0]) < text.index("<table>") < text.index('<tr class="saturated"><td>8')
    replicas = int(np.ceil(1000 / 0.7 / held["rate"])) + 1
    assert run.json["replicas"]["count"] == replicas
    assert f"need {replicas:,} replicas" in run.printed and f"need {replicas:,} replicas" in text

    assert overloaded.printed.startswith("No step was sustained.\n")
    assert overloaded.json["sustained"] is overloaded.json["replicas"] is None
    assert "No step was sustained." in page.read_text()
