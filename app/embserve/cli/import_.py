from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress


def import_(
    checkpoint: Annotated[
        Path,
        typer.Argument(
            help="A state dict (.pt or .safetensors), or a torch.export file (.pt2). "
            "Reading a .pt2 runs pickled code: import only those that you trust."
        ),
    ],
    out: Annotated[Path, typer.Option(help="The model's folder: REPOSITORY/NAME.")],
    spec: Annotated[
        Path | None, typer.Option(help="A TOML file with the architecture and the features.")
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help="Store rows as fp32, fp16, bf16, int8, int4 or int2, not as they are."),
    ] = None,
    check: Annotated[
        Path | None,
        typer.Option(help="A JSON file of inputs, and the outputs that they must give."),
    ] = None,
) -> None:
    """Import a trained model as the next version in a model's folder."""
    from embserve.convert.importer import import_checkpoint

    console = Console(stderr=True)
    columns = *Progress.get_default_columns(), DownloadColumn(binary_units=True)
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Writing tables", total=None)
        imported = import_checkpoint(
            checkpoint,
            out,
            spec,
            dtype,
            check,
            lambda done, total: bar.update(task, completed=done, total=total),
        )
    tables = imported.manifest.tables
    size = sum(table.bytes for table in tables)
    print(f"Wrote {imported.version}: {len(tables)} tables, {size:,} bytes")
    if imported.cases:
        verdict = "With rounded rows, outputs moved" if imported.lossy else "All match, differing"
        print(f"Checked {imported.cases} cases. {verdict} by at most {imported.largest_error:.2g}")
