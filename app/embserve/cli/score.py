"""`embserve score`, which runs a model over a file or a prediction log."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import StrEnum, auto
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Annotated

import typer

from embserve.cli.text_flags import Delimiter, Encoding, Lists, separators_in
from embserve.errors import EmbserveError, missing_extra

if TYPE_CHECKING:
    from embserve.experiments.scoring.run import Tally


class OnError(StrEnum):
    STOP = auto()
    SKIP = auto()


def score(
    model: Annotated[Path, typer.Argument(help="The folder of a model, or of one version.")],
    file: Annotated[
        Path, typer.Argument(help="Parquet, CSV or JSON lines, or a prediction log's folder.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="Where to write the result.")],
    keep: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Copy a column into the result.")
    ] = None,
    recommend: Annotated[
        int | None, typer.Option(metavar="K", min=1, help="Find each row's K best items.")
    ] = None,
    on_error: Annotated[
        OnError, typer.Option(help="With `skip`, a bad row gets nulls and an `error`.")
    ] = OnError.STOP,
    logged_as: Annotated[
        str | None,
        typer.Option("--model", metavar="NAME", help="The model whose rows of a log to score."),
    ] = None,
    lists: Lists = None,
    delimiter: Delimiter = None,
    encoding: Encoding = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
) -> None:
    """Score each row of a file as the server would. Name the columns after the model's inputs."""
    if not find_spec("pyarrow"):
        raise EmbserveError(missing_extra("`embserve score`", "experiments"))
    if ray is not None and not all(map(find_spec, ["ray", "pandas", "fsspec"])):
        raise EmbserveError(missing_extra("--ray", "ray"))
    from embserve.experiments.scoring.run import Scoring
    from embserve.experiments.scoring.task import Task

    separators = separators_in(lists)
    task = Task(
        model=model,
        file=file if ray is None else file.absolute(),
        out=out,
        keep=keep or (),
        recommend=recommend,
        skip_errors=on_error is OnError.SKIP,
        logged_as=logged_as,
        lists=separators,
        delimiter=delimiter,
        encoding=encoding,
    )
    scoring = Scoring(task, on_ray=ray is not None)
    for note in scoring.plan.notes:
        print(note)
    with ExitStack() as stack:
        if ray is not None:
            from embserve.cluster.actors import joined

            stack.enter_context(joined(ray))
        stack.enter_context(_cleaning_up_on_sigterm())
        progress = _Progress()
        stack.callback(progress.clear)
        tally = scoring.run(progress)
    version, names = scoring.version, ", ".join(scoring.plan.schema.names)
    print(
        f"Scored {tally.rows - tally.bad_rows:,} row(s) with version {version.name} of "
        f"{version.parent.name} in {progress.seconds:.1f} s. {out} has the columns: {names}"
    )
    if tally.bad_rows:
        print(f"Skipped {tally.bad_rows:,} bad row(s). The first error is: {tally.first_error}")


class _Progress:
    """Rewrites one line on a terminal. Elsewhere it adds a line, less often as time passes."""

    def __init__(self) -> None:
        self._in_place, self._started = sys.stderr.isatty(), monotonic()
        self._due = 0.0 if self._in_place else 10.0

    @property
    def seconds(self) -> float:
        return monotonic() - self._started

    def __call__(self, tally: "Tally") -> None:
        if (seconds := self.seconds) < self._due:
            return
        self._due = seconds + (0.2 if self._in_place else min(seconds, 600))
        line = f"{tally.share:.0%}: {tally.rows:,} rows, {tally.rows / seconds:,.0f} a second"
        line += f", {tally.bad_rows:,} bad" * bool(tally.bad_rows)
        self._write(f"\r\x1b[K{line}" if self._in_place else f"{line}\n")

    def clear(self) -> None:
        self._write("\r\x1b[K" if self._in_place else "")

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def _cleaning_up_on_sigterm() -> Iterator[None]:
    """A scheduler's SIGTERM would otherwise end the process with its draft still on the disk."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, usual)
        yield
