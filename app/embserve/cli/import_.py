"""`embserve import`, which converts a checkpoint into a version and prints a report."""

import signal
import sys
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from embserve.errors import ModelError

if TYPE_CHECKING:
    from embserve.convert.importer import Imported


def import_(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A state dict (.pt, .safetensors, an index of such files, or a distributed "
            "checkpoint's folder), or a torch.export file (.pt2). "
            "Reading a .pt2 runs pickled code: import only files that you trust."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The model's folder: REPOSITORY/NAME.")],
    spec: Annotated[
        Path | None,
        typer.Option(
            help="A TOML file with the architecture and the features. "
            "Without one, importing a state dict writes a draft spec for you to confirm."
        ),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="Convert the table rows to fp32, fp16, bf16, int8, int4 or int2."),
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(help="A JSON file of inputs, and the outputs that they must give."),
    ] = None,
    max_drift: Annotated[
        float | None,
        typer.Option(help="Fail if quantizing the rows moves an output by more than this."),
    ] = None,
) -> None:
    """Import a trained model as the next version in a model's folder."""
    # Treat SIGTERM like Ctrl-C, so that the import removes its partial files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        imported = _import(checkpoint, out, spec, dtype, check, max_drift)
    except KeyboardInterrupt:
        print(f"error: interrupted; no partial version is left in {out}", file=sys.stderr)
        raise typer.Exit(130) from None
    _report(imported)


def _import(
    checkpoint: Path,
    out: Path,
    spec: Path | None,
    dtype: str | None,
    check: Path | None,
    max_drift: float | None,
) -> "Imported":
    from embserve.convert.importer import import_checkpoint
    from embserve.convert.state_dict.draft_spec import SpecNeeded

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Reading", total=None)

    def show(done: int, total: int) -> None:
        doing = "Writing tables" if done < total else "Checking"
        bar.update(task, completed=done, total=total, description=doing)

    try:
        with bar:
            return import_checkpoint(checkpoint, out, spec, dtype, check, show, max_drift)
    except SpecNeeded as needed:
        place = _save_draft(needed.draft, out.absolute().name)
        raise ModelError(
            f"{needed}: confirm them in the draft {place}, and pass it to --spec"
        ) from None


def _save_draft(text: str, model: str) -> str:
    """Saves a draft spec in the current folder, overwriting no other text. Returns where it is."""
    names = (f"{model}.spec.toml" if n == 1 else f"{model}.spec.{n}.toml" for n in count(1))
    paths = map(Path.absolute, map(Path, names))
    path = next(p for p in paths if not p.exists() or p.read_bytes() == text.encode())
    try:
        path.write_bytes(text.encode())
    except OSError:
        print(text)
        return "on standard output"
    return str(path)


def _report(imported: "Imported") -> None:
    tables, rounding = imported.manifest.tables, imported.rounding
    size = sum(table.bytes for table in tables)
    before = sum((rounding[t.name].before if t.name in rounding else t).bytes for t in tables)
    change = f" (from {before:,}: {size / before:.0%})" if rounding else ""
    print(f"Wrote {imported.version}: {len(tables)} tables, {size:,} bytes{change}")
    if imported.cases:
        verdict = "They match as far as they go" if imported.unchecked else "All match"
        print(
            f"Checked {imported.cases} cases. {verdict}{' before rounding' * bool(rounding)}, "
            f"differing by at most {imported.largest_error:.2g}"
        )
        if imported.unchecked:
            print(
                f"Not checked: {', '.join(imported.unchecked)}. Give --check cases with raw "
                "values, as requests will send them"
            )
    else:
        print("Not checked: --check compares it with your own model's outputs")
    for table in tables:
        if own := rounding.get(table.name):
            print(
                f"Table {table.name}: {own.before.dtype} {decimal(own.before.bytes)} to "
                f"{table.dtype} {decimal(table.bytes)}; error at most {own.largest:.2g}, "
                f"RMS {own.relative:.2%}"
            )
    for name, drift in imported.drift.items():
        print(
            f"Output {name}: moved by at most {drift.largest:.2g}, "
            f"and {drift.mean:.2g} on average, over {drift.rows} rows"
        )
