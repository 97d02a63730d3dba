"""The parts of an HTML report: one page, light or dark, that needs no script, network or file."""

import io
from collections.abc import Callable, Iterable
from html import escape
from itertools import zip_longest
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# These colours can be read on both backgrounds.
BLUE, AMBER, GREY, RED, GREEN = "#3b82f6", "#d97706", "#9ca3af", "#dc2626", "#059669"
_PLOT_STYLE: dict[Any, Any] = {
    "axes.axisbelow": True,
    "axes.edgecolor": GREY,
    "axes.facecolor": "none",
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.facecolor": "none",
    "font.size": 9,
    "grid.alpha": 0.25,
    "grid.color": GREY,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels come from servers and logs, and may contain `$`.
    "xtick.color": GREY,
    "ytick.color": GREY,
}
_PAGE_STYLE = """
:root { color-scheme: light dark; --text: #111827; --faint: #4b5563; --page: #fff }
@media (prefers-color-scheme: dark) { :root { --text: #f3f4f6; --faint: #9ca3af; --page: #111827 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page);
       max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1, h2 { margin: 0 } h1 { line-height: 1.25 } h2 { font-size: 1.05rem }
.note { color: var(--faint); font-size: .875rem; margin: .1rem 0 .5rem }
.tiles { display: flex; flex-wrap: wrap; gap: .75rem; margin: 1.25rem 0 }
.tiles div { flex: 1 1 7.5rem; padding: .6rem 1rem; background: #9ca3af20; border-radius: .5rem }
.tiles b { display: block; font-size: 1.6rem }
.finding { margin: .4rem 0; padding: .4rem .8rem; border-left: 4px solid #dc2626;
           background: #dc262618 }
.warning, .saturated { border-color: #d97706; background: #f59e0b20 }
.result { border-color: #059669; background: #10b98120 }
.headline { font-size: 1.25rem; font-weight: 600; margin: 1rem 0 0 }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .2rem 1rem; margin: 1.25rem 0 }
dt { color: var(--faint) } dd { margin: 0 }
.charts { display: grid; gap: 1.5rem 2rem; margin: 1.5rem 0;
          grid-template-columns: repeat(auto-fit, minmax(min(26rem, 100%), 1fr)) }
svg { width: 100%; height: auto } svg text { fill: var(--text) !important }
.scroll { overflow-x: auto; margin: .5rem 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .3rem .6rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #9ca3af48 }
th:first-child, td:first-child { text-align: left }
"""


def document(title: str, body: str, style: str = "") -> str:
    """`body` is HTML. Text is escaped, here and in the functions below."""
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{escape(title)}</title>
<style>{_PAGE_STYLE}{style}</style>
<h1>{escape(title)}</h1>
{body}
</html>
"""


def section(title: str, note: str, content: str) -> str:
    """`content` is HTML."""
    return f'<section><h2>{escape(title)}</h2><p class="note">{escape(note)}</p>{content}</section>'


def definitions(terms: dict[str, str]) -> str:
    entries = (f"<dt>{escape(term)}</dt><dd>{escape(text)}</dd>" for term, text in terms.items())
    return f"<dl>{''.join(entries)}</dl>"


def table(rows: list[list[str]], marked: Iterable[bool] = (), mark: str = "warning") -> str:
    """The first row is the header. `marked` says which of the other rows get the class `mark`."""

    def line(cells: list[str], tag: str, is_marked: bool | None = False) -> str:
        start = f'<tr class="{mark}">' if is_marked else "<tr>"
        return start + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line(row, "td", is_on) for row, is_on in zip_longest(rows[1:], marked))
    return f'<div class="scroll"><table>{line(rows[0], "th")}{body}</table></div>'


def chart(title: str, note: str, draw: Callable[[Axes], None]) -> str:
    # The salt gives each chart different element ids, because the charts share one page.
    with matplotlib.rc_context(_PLOT_STYLE | {"svg.hashsalt": title}):
        canvas, text = Figure(figsize=(5.4, 2.9), layout="constrained"), io.StringIO()
        axes = canvas.subplots()
        draw(axes)
        if axes.get_legend_handles_labels()[0]:
            canvas.legend(loc="outside upper right", ncols=5)
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        canvas.savefig(text, format="svg", metadata=unsigned)
    drawing = text.getvalue().partition("<svg")[2]
    return section(title, note, f'<svg role="img" aria-label="{escape(title)}"{drawing}')
