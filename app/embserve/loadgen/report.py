"""Renders the results as one HTML page, which needs no script, network or other file."""

import json
import math
from collections.abc import Callable, Iterable
from html import escape

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullFormatter

from embserve import reports
from embserve.loadgen import wording
from embserve.loadgen.recorder import PERCENTILES
from embserve.loadgen.results import Results, Step, figure
from embserve.reports import AMBER, BLUE, GREEN, GREY, RED

_COLOURS = {"p50": BLUE, "p99": AMBER, "max": GREY}


def page(results: Results) -> str:
    step = results.featured
    stages = "The server's own stage times"
    charts = [
        _against_throughput(results),
        _chart("Percentiles", f"At {step.load}.", _percentiles, step),
        _chart(
            "Timeline of latency",
            f"At {step.load}, by when requests were due.",
            _latency_timeline,
            step,
        ),
        _chart(
            "Timeline of throughput",
            f"At {step.load}, by when answers came.",
            _throughput_timeline,
            step,
        ),
        _chart(
            stages, f"At {step.load}. Means over all its callers, with the warm-up.", _stages, step
        )
        if step.server_stages_ms
        else reports.section(stages, "The server reports none.", ""),
    ]
    if limit := next((s for s in results.steps if _is_limit(s, results)), None):
        charts.append(_chart("How busy each part was", f"At {limit.load}.", _busy, limit))
    settings = [
        [key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]
        for key, value in results.scenario.items()
        if value not in (None, [], {})
    ]
    saturated = [step.saturated for step in results.steps]
    body = f"""\
<p class="note">{results.started_at}</p>
<p class="headline">{escape(wording.headline(results))}</p>
<div class="tiles">{_tiles(results)}</div>
{_notices(wording.conclusions(results))}
{reports.definitions(wording.facts(results))}
<h2>Steps</h2>
<p class="note">{escape(results.sustained_rule)}</p>
{reports.table(wording.table(results.steps), saturated, "saturated")}
{_notices(wording.findings(results))}
<div class="charts">{"".join(charts)}</div>
<details><summary>Scenario</summary>{reports.table([["Key", "Value"], *settings])}</details>"""
    return reports.document(f"Load test of {results.model}", body)


def _is_limit(step: Step, results: Results) -> bool:
    """Whether the step is the one that shows the bottleneck, and the server reported on it."""
    shown = results.bottleneck or results.featured
    return step.load == shown.load and bool(step.server_busy)


def _notices(notes: list[tuple[str, str]]) -> str:
    return "".join(
        f'<p class="finding {kind}">{f"{kind.title()}: " * (kind != "result")}{escape(text)}</p>'
        for kind, text in notes
    )


def _tiles(results: Results) -> str:
    if not (held := results.sustained):
        return ""
    step, tiles = results.featured, {"requests a second": figure(held.rate)}
    if held.candidates_per_second is not None:
        tiles["candidates a second"] = figure(held.candidates_per_second)
    tiles |= {name: f"{figure(held.latency_ms[name])} ms" for name in ("p50", "p99")}
    tiles[f"errors in {step.requests:,}"] = f"{step.requests - step.answered:,}"
    if fleet := results.replicas:
        tiles[f"replicas for {figure(fleet.target_rate)}/s"] = f"{fleet.count:,}"
    return "".join(f"<div><b>{value}</b>{name}</div>" for name, value in tiles.items())


def _chart(title: str, note: str, draw: Callable[[Axes, Step], None], step: Step) -> str:
    return reports.chart(title, note, lambda axes: draw(axes, step))


def _against_throughput(results: Results) -> str:
    steps = [step for step in results.steps if step.load.rate or not results.sla]
    steps.sort(key=lambda step: step.load.size)
    is_sweep = len(steps) > 1

    def draw(axes: Axes, featured: Step) -> None:
        points = steps if is_sweep else featured.timeline
        throughputs, latencies = [p.throughput for p in points], [p.latency_ms for p in points]
        _plot_latencies(axes, throughputs, latencies, ("p50", "p99"), "o-" if is_sweep else "o")
        if beyond := [step for step in steps if is_sweep and step.saturated and step.latency_ms]:
            marked = [(s.throughput, s.latency_ms[name]) for s in beyond for name in ("p50", "p99")]
            axes.plot(*zip(*marked, strict=True), "x", color=RED, markersize=9, label="saturated")
        if is_sweep and results.sustained:
            axes.axvline(featured.throughput, color=GREEN, linewidth=1, label="sustained")
        if results.sla:
            axes.axhline(results.sla.p99_ms, color=RED, linestyle="--", linewidth=1, label="SLA")
        axes.set(xlabel="answers a second", xlim=(0, max([1, *throughputs]) * 1.05))

    alone = "A point for each interval. Several rates give the whole curve."
    note = "A point for each step." if is_sweep else alone
    return _chart("Latency against throughput", note, draw, results.featured)


def _percentiles(axes: Axes, step: Step) -> None:
    names = [name for name in ("min", *(f"p{p:g}" for p in PERCENTILES), "max") if step.latency_ms]
    bars = axes.bar(names, [step.latency_ms[name] for name in names], color=_COLOURS["p50"])
    axes.bar_label(bars, fmt=figure)
    axes.set(ylabel="ms", ymargin=0.1)
    axes.grid(axis="x", visible=False)


def _latency_timeline(axes: Axes, step: Step) -> None:
    starts, latencies = [i.start for i in step.timeline], [i.latency_ms for i in step.timeline]
    _plot_latencies(axes, starts, latencies, ("max", "p99", "p50"), ".-")
    axes.set(xlabel="seconds")


def _throughput_timeline(axes: Axes, step: Step) -> None:
    starts, width = [i.start for i in step.timeline], step.seconds / max(1, len(step.timeline))
    axes.plot(starts, [i.throughput for i in step.timeline], ".-", color=GREEN, label="answers")
    if step.errors:
        axes.plot(starts, [i.errors / width for i in step.timeline], color=RED, label="errors")
    if step.load.rate:
        axes.axhline(step.load.rate, color=_COLOURS["max"], linestyle="--", label="asked for")
    axes.set(xlabel="seconds", ylabel="requests a second", ylim=(0, axes.get_ylim()[1] * 1.1))


def _stages(axes: Axes, step: Step) -> None:
    stages = step.server_stages_ms
    colours = [_COLOURS["max" if stage == "total" else "p50"] for stage in stages]
    axes.bar_label(
        axes.barh(list(stages), list(stages.values()), color=colours), fmt=figure, padding=3
    )
    axes.set(xlabel="ms", xmargin=0.12)
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()


def _busy(axes: Axes, step: Step) -> None:
    shares = {wording.PART_NAMES[part]: share for part, share in step.server_busy.items()}
    shares["load tester"] = step.generator.busy
    bars = axes.barh(list(shares), [100 * share for share in shares.values()], color=GREEN)
    axes.bar_label(bars, fmt="%.0f%%", padding=3)
    axes.set(xlabel="% of its capacity", xlim=(0, 110))
    axes.grid(axis="y", visible=False)
    axes.invert_yaxis()


def _plot_latencies(
    axes: Axes,
    places: list[float],
    latencies: list[dict[str, float]],
    names: Iterable[str],
    style: str,
) -> None:
    for name in names:
        values = [latency.get(name, math.nan) for latency in latencies]
        axes.plot(places, values, style, color=_COLOURS[name], label=name, markersize=4)
    axes.set(ylabel="ms")
    low, high = axes.dataLim.intervaly
    if 0 < low * 20 < high:
        axes.set(yscale="log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: figure(value)))
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.update_datalim([(0, 0)], updatex=False)
        axes.autoscale_view()
