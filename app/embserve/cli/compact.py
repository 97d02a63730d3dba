"""`embserve compact`, which merges a version's updates, and those of the model's catalog."""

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
    """Merge a version's updates, and the model's item updates. Servers and writers may go on."""
    from embserve.catalog.files import FOLDER
    from embserve.catalog.store import compact_catalog
    from embserve.storage import version_folder

    is_catalog = model.name == FOLDER and (model / version_folder.UPDATES).is_dir()
    folder = model.parent if is_catalog else version_folder.model_folder(model)
    if catalog := compact_catalog(folder, skip_broken):
        for reason in catalog.left_out:
            print(f"Left out: {reason}")
        print(f"Merged {catalog.files:,} files into {catalog.path}: {catalog.items:,} items")
    if not is_catalog and (version_folder.versions(folder) or not catalog):
        _compact_version(model, skip_broken)


def _compact_version(model: Path, skip_broken: bool) -> None:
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
