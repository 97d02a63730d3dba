"""Draws charts of a Markdown page's tables: `python -m loadtest.charts [docs/benchmarks.md]`.

A line `![TITLE](charts/NAME.svg)` asks for a chart of the next table. The chart starts at the first
column whose name begins with "embserve", and takes columns for as long as they hold plain numbers.
"""

import math
import re
import sys
from dataclasses import dataclass
from itertools import cycle, takewhile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

_REQUEST = re.compile(r"^!\[.*?\]\((charts/[\w-]+\.svg)\)$.*?^(\|.*?)(?:\n(?!\|)|\Z)", re.M | re.S)
_NUMBER = re.compile(r"[\d,]+(\.\d+)?|")
_OURS, _PEER = "#2563eb", "#9ca3af"
_MARKS = ("o", "#d97706"), ("s", "#059669"), ("^", "#6b7280"), ("D", "#9333ea"), ("v", "#dc2626")
_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "embserve",  # With a fixed salt, the same table always gives the same file.
}


@dataclass(frozen=True)
class Table:
    cases: list[str]
    contenders: dict[str, list[float]]  # NaN where a contender has no figure.

    @staticmethod
    def parse(text: str) -> "Table":
        lines = (line.strip()[1:-1].replace("`", "").split("|") for line in text.splitlines())
        header, _, *rows = ([cell.strip() for cell in line] for line in lines)
        first = next((i for i, name in enumerate(header) if name.startswith("embserve")), None)
        if first is None:
            sys.exit(f"no column is embserve's in: {' | '.join(header)}")
        columns = takewhile(
            lambda i: all(_NUMBER.fullmatch(row[i]) for row in rows), range(first, len(header))
        )
        cases = [
            ", ".join(
                f"{name.lower()} {cell}" if _NUMBER.fullmatch(cell) else cell
                for name, cell in zip(header, row[:first], strict=False)
            )
            for row in rows
        ]
        figures = {
            header[i]: [float(r[i].replace(",", "") or "nan") for r in rows] for i in columns
        }
        return Table(cases, {k: v for k, v in figures.items() if not all(map(math.isnan, v))})


def relative_times(table: Table) -> Figure:
    """Plots each peer's time over embserve's. It suits many cases that share a unit of time."""
    (_, ours), *peers = table.contenders.items()
    figure = Figure(figsize=(7, 1.1 + 0.2 * len(table.cases)), layout="constrained")
    axes, places = figure.subplots(), range(len(table.cases))
    axes.axvline(1, color=_OURS, label="embserve")
    for (name, times), (marker, colour) in zip(peers, cycle(_MARKS)):
        ratios = [time / own for time, own in zip(times, ours, strict=True)]
        axes.plot(
            ratios, places, marker, color=colour, label=name.removesuffix(", µs"), markersize=5
        )
    axes.set(xscale="log", xlabel="time over embserve's: what is left of the line is faster")
    low, high = axes.get_xlim()
    steps = (1, 1.5, 2, 3, 5, 7) if high / low < 30 else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(places, table.cases)
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.grid(color="#e5e7eb")
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


def panels(table: Table) -> Figure:
    """Draws one bar chart for each case. It suits a few cases that have different units."""
    lines = math.ceil(len(table.cases) / 2)
    figure = Figure(figsize=(9, 1.45 * lines), layout="constrained")
    for index, case in enumerate(table.cases):
        figures = {k: v[index] for k, v in table.contenders.items() if not math.isnan(v[index])}
        colours = [_OURS if name.startswith("embserve") else _PEER for name in figures]
        axes = figure.add_subplot(lines, 2, index + 1)
        bars = axes.barh(list(figures), list(figures.values()), color=colours)
        axes.bar_label(bars, fmt="{:,g}", padding=3)
        name, _, unit = case.rpartition(", ")
        better = "less" if "µs" in unit else "more"
        axes.set_title(f"{name}\n{unit}; {better} is better", loc="left", fontsize=9)
        axes.set(xticks=[], xmargin=0.18)
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()
    return figure


def draw_all(page: Path) -> list[Path]:
    drawn = []
    for name, text in _REQUEST.findall(page.read_text()):
        table, file = Table.parse(text), page.parent / name
        file.parent.mkdir(exist_ok=True)
        with matplotlib.rc_context(_STYLE):
            draw = relative_times if next(iter(table.contenders)).endswith("µs") else panels
            draw(table).savefig(file, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
        drawn.append(file)
    return drawn


if __name__ == "__main__":
    print(*draw_all(Path(sys.argv[1] if sys.argv[1:] else "docs/benchmarks.md")), sep="\n")
