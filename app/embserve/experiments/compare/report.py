"""Renders a comparison as one HTML page."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from html import escape
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.ticker import MaxNLocator, PercentFormatter

from embserve import reports
from embserve.experiments.compare import figures, wording
from embserve.experiments.compare.results import Difference, Interval, Results

_COLOURS = reports.BLUE, reports.AMBER, reports.GREEN, "#a855f7", reports.RED, reports.GREY
_MEANINGS = {
    "Click rate": "The weighted mean label of the rows shown. A row without feedback counts as 0.",
    "NDCG": "How near the top the clicks were. It is 1 if they were all in the first places.",
    "AUC": "The chance that a clicked row scored higher than one that wasn't clicked.",
    "Calibration": "Predicted clicks divided by observed clicks. 1 is right.",
}
_STYLE = """
.charts > section { max-width: 36rem }
body > section { margin: 2rem 0 } .narrow { display: none }
.verdict { margin: 1.25rem 0 .75rem; padding: .8rem 1.1rem; border-radius: .5rem;
           background: #9ca3af20 }
.verdict b { display: block; font-size: 1.25rem; line-height: 1.35; margin-bottom: .2rem }
.verdict.better { background: #10b98128 } .verdict.worse { background: #dc262620 }
.interval { display: grid; grid-template-columns: 10rem 1fr 16rem; gap: 0 1.5rem;
            align-items: center; padding: .3rem .6rem; border-bottom: 1px solid #9ca3af48;
            font-variant-numeric: tabular-nums; --bar: #9ca3af }
.interval.established { --bar: #3b82f6 }
.interval > :last-child { text-align: right }
.interval small { color: var(--faint); margin-left: .4rem }
.track { position: relative; height: 2rem }
.track::before, .track i { position: absolute; top: 50%; translate: 0 -50% }
.track::before { content: ""; left: 50%; height: 100%; border-left: 1px dashed var(--faint) }
.track .range { height: .4rem; border-radius: .2rem; background: var(--bar) }
.track .estimate { width: .9rem; height: .9rem; margin-left: -.45rem; border-radius: 50%;
                   background: var(--bar); outline: 2px solid var(--page) }
@media (max-width: 44rem) {
  .wide { display: none } .narrow { display: block }
  .interval { grid-template-columns: auto auto; gap: 0 .5rem; padding: .4rem 0 }
  .interval small { display: block } .track { grid-area: 2 / 1 / 3 / 3 }
}
"""


def page(results: Results) -> str:
    parts = [f'<p class="note">{wording.period(results)}</p>']
    for outcome, conclusion, grounds in wording.verdicts(results):
        text = f"<b>{escape(conclusion)}</b> {escape(grounds)}"
        parts.append(f'<p class="verdict {outcome}">{text}</p>')
    parts += [f'<p class="finding warning">{escape(w)}</p>' for w in wording.warnings(results)]
    notes = " ".join(wording.notes(results))
    parts.append(reports.section("Versions", notes, _versions(results)))
    parts += [_difference(name, difference) for name, difference in results.differences.items()]
    parts.append(f'<div class="charts">{"".join(_charts(results))}</div>')
    if results.splits:
        are_off = [split.is_off for split in results.splits.values() for _ in split.arms]
        table = reports.table(figures.splits(results), are_off)
        parts.append(reports.section("Splits", "Each version's share of the users.", table))
    parts.append(reports.section("The metrics", "", reports.definitions(_MEANINGS)))
    return reports.document(f"Versions of {results.model}", "\n".join(parts), _STYLE)


def _versions(results: Results) -> str:
    """A phone shows the table on its side, so that no metric is hidden."""
    rows = figures.versions(results)
    wide, narrow = reports.table(rows), reports.table([*map(list, zip(*rows, strict=True))])
    return f'<div class="wide">{wide}</div><div class="narrow">{narrow}</div>'


def _difference(name: str, difference: Difference) -> str:
    rows = [
        f'<div class="interval{" established" * figures.is_established(difference, metric)}">'
        f'<span>{figures.heading(metric)}</span><span class="track">{_bar(interval)}</span>'
        f"<span><b>{figures.change(metric, interval.estimate)}</b> "
        f"<small>{figures.interval_of(metric, interval) if interval.numbers else ''}</small>"
        "</span></div>"
        for metric, interval in difference.intervals.items()
    ]
    note = "Each bar is a 95% interval, on a scale of its own. The dashed line is no difference."
    title = f"Version {name} minus version {difference.baseline}"
    return reports.section(title, note, "".join(rows))


def _bar(interval: Interval) -> str:
    if not (numbers := interval.numbers):
        return ""
    reach = max(map(abs, numbers)) or 1
    estimate, low, high = (50 + 48 * number / reach for number in numbers)
    return (
        f'<i class="range" style="left: {low:.1f}%; width: {high - low:.1f}%"></i>'
        f'<i class="estimate" style="left: {estimate:.1f}%"></i>'
    )


def _charts(results: Results) -> Iterator[str]:
    """A chart is left out if it would have only one point for each version."""
    colours = dict(zip(results.versions, cycle(_COLOURS)))

    def plot(axes: Axes, curves: Mapping[str, Sequence[tuple[Any, float]]]) -> None:
        for name, points in curves.items():
            steps, rates = zip(*points, strict=True)
            axes.plot(steps, rates, ".-", color=colours[name], label=f"version {name}")
        axes.set_ylim(0, 1.1 * axes.dataLim.ymax or 1)
        axes.yaxis.set_major_formatter(PercentFormatter(xmax=1))

    def by_time(axes: Axes) -> None:
        plot(axes, results.click_rate_by_time)
        ticks = AutoDateLocator(UTC, minticks=3, maxticks=8)  # type: ignore[no-untyped-call]
        axes.xaxis.set_major_locator(ticks)
        axes.xaxis.set_major_formatter(ConciseDateFormatter(ticks, UTC))  # type: ignore[no-untyped-call]

    def by_position(axes: Axes) -> None:
        plot(axes, results.click_rate_by_position)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))

    if any(len(points) > 1 for points in results.click_rate_by_time.values()):
        yield reports.chart("Click rate over time", "By when the request came, in UTC.", by_time)
    if any(len(points) > 1 for points in results.click_rate_by_position.values()):
        yield reports.chart("Click rate by position", "A reply's first row is 0.", by_position)
