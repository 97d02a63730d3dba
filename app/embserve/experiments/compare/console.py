"""Shows a comparison in a terminal."""

from collections.abc import Iterable
from itertools import zip_longest

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from embserve.experiments.compare import figures, wording
from embserve.experiments.compare.results import METRICS, Outcome, Results

_STYLES = {Outcome.BETTER: "bold green", Outcome.WORSE: "bold red"}


def show(results: Results, console: Console) -> None:
    if not console.is_terminal:
        console.width = 10_000  # A pipe gets unbroken lines, so that a script can search them.

    def say(text: str, style: str = "") -> None:
        console.print(_text(text, style))

    def tabulate(rows: list[list[str]], bold: Iterable[bool] = ()) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for place, name in enumerate(rows[0]):
            table.add_column(_text(name), justify="right" if place else "left", overflow="fold")
        for row, is_bold in zip_longest(rows[1:], bold):
            table.add_row(*map(_text, row), style="bold" if is_bold else "")
        console.print(table, "")

    say(f"{results.model}: {wording.period(results)}")
    console.print()
    tabulate(figures.versions(results))
    for name, difference in results.differences.items():
        established = (figures.is_established(difference, metric) for metric in METRICS)
        tabulate(figures.differences(name, difference), established)
    if len(results.splits) > 1:
        tabulate(figures.splits(results))
    for note in wording.notes(results):
        say(note, "dim")
    for warning in wording.warnings(results):
        say(f"warning: {warning}", "yellow")
    for outcome, conclusion, grounds in wording.verdicts(results):
        console.print()
        say(conclusion, _STYLES.get(outcome, "bold"))
        say(grounds)


def _text(text: str, style: str = "") -> Text:
    """Keeps a name from the log from acting as markup, or as a terminal's control sequence."""
    return Text("".join(c if c.isprintable() else "?" for c in text), style)
