"""The entry point. It registers the subcommands, and prints expected errors as one line."""

import logging
import sys
from typing import Annotated

import typer

import embserve
from embserve.cli import (
    catalog,
    compact,
    compare,
    compose,
    import_,
    info,
    inspect,
    loadtest,
    pin,
    score,
    serve,
    split,
)
from embserve.errors import EmbserveError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command("serve")(serve.serve)
app.command("import")(import_.import_)
app.command("catalog")(catalog.catalog)
app.command("compose")(compose.compose)
app.command("inspect")(inspect.inspect)
app.command("pin")(pin.pin)
app.command("split")(split.split)
app.command("compact")(compact.compact)
app.command("score")(score.score)
app.command("compare")(compare.compare)
app.command("loadtest")(loadtest.loadtest)
app.command("info")(info.info)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"embserve {embserve.__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """An inference server for embedding-table models."""
    from embserve import _native

    try:
        _native.isa()
    except ValueError as error:
        raise EmbserveError(str(error)) from error


def main() -> None:
    logging.basicConfig(format="warning: %(message)s", level=logging.WARNING)
    try:
        app(prog_name="embserve")
    except EmbserveError as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
