"""`embserve compact`, which merges a version's updates."""

from pathlib import Path
from typing import Annotated

import typer


def compact(
    model: Annotated[Path, typer.Argument(help="A model's folder, or one version's.")],
    skip_broken: Annotated[
        bool,
        typer.Option("--skip-broken", help="Leave out updates that are missing or unreadable."),
    ] = False,
) -> None:
    """Merge a version's updates into one. Servers and writers may keep running."""
    from embserve.storage import version_folder
    from embserve.updates import compaction

    version = version_folder.served_version(model)
    compacted = compaction.compact(version, skip_broken)
    if compacted is None:
        print(f"{version} has no updates")
        return
    for reason in compacted.left_out:
        print(f"Left out: {reason}")
    segments = f" in {compacted.segments:,} segments" if compacted.segments else ""
    print(
        f"Merged {compacted.files:,} files into {compacted.path}: {compacted.rows:,} rows{segments}"
    )
