"""`embserve compare`, which says from a prediction log whether a version is better."""

import signal
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from embserve.cli.outputs import STANDARD_OUTPUT, require_writable, write
from embserve.errors import EmbserveError, missing_extra


def compare(
    log: Annotated[
        Path, typer.Argument(metavar="DIR", help="The folder that --log-predictions writes.")
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="The model to compare versions of.")],
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Leave out older requests: a date, an ISO time, or an age like 7d."
        ),
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="INPUT", help="Take users from this input, not from the split's."),
    ] = None,
    score: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The output to use for AUC and calibration."),
    ] = None,
    json_file: Annotated[
        Path | None,
        typer.Option("--json", metavar="FILE", help="Write the results as JSON; - prints them."),
    ] = None,
    report_file: Annotated[
        Path | None,
        typer.Option("--report", metavar="FILE", help="Write the results as an HTML page."),
    ] = None,
) -> None:
    """Compare a model's versions by what users clicked, with 95% intervals."""
    if not all(map(find_spec, ["duckdb", "pyarrow", "scipy"])):
        raise EmbserveError(missing_extra("embserve compare", "experiments"))
    from rich.console import Console

    from embserve.experiments.compare import comparison, console, wording
    from embserve.experiments.compare.question import Question, parse_since

    start = None if since is None else parse_since(since, datetime.now(UTC))
    require_writable([json_file, report_file], [])
    # By default this signal would end the process without removing the temporary folder.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Console(stderr=True).status("Reading and joining the log"):
            results = comparison.compare(Question(log, model, start, by, score))
    finally:
        signal.signal(signal.SIGTERM, previous)

    if json_file:
        words = wording.verdict(results), wording.warnings(results), wording.notes(results)
        write(json_file, results.as_json(*words))
    if report_file:
        from embserve.experiments.compare.report import page

        write(report_file, page(results))
    console.show(results, Console(stderr=STANDARD_OUTPUT in (json_file, report_file)))
