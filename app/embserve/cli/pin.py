"""`embserve pin`, which chooses the version that servers serve."""

from pathlib import Path
from typing import Annotated

import typer

from embserve.cli.split import HOW_SERVERS_FOLLOW
from embserve.errors import ModelError


def pin(
    model: Annotated[Path, typer.Argument(help="A model's folder.")],
    version: Annotated[int | None, typer.Argument(help="The version to serve.")] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Remove the pin, and serve the highest version again.")
    ] = False,
) -> None:
    """Keep serving one version even if newer ones arrive, to roll back or to end a split."""
    from embserve.runtime.loader import load
    from embserve.storage import atomic_files, version_folder
    from embserve.storage.split import write_split
    from embserve.storage.survey import Survey

    if clear == (version is not None):
        raise ModelError("name a version to pin, or else pass --clear")
    known = version_folder.require_versions(model)
    if version is None:
        atomic_files.put(model / version_folder.PINNED, None)
        print(f"{model} is not pinned; its highest version is {known[-1]}")
    elif version not in known:
        raise ModelError(f"{model} has no version {version}, only {', '.join(map(str, known))}")
    else:
        # Check that the version loads: a server can't serve a model whose pinned one is broken.
        load(model / str(version), table_memory="mmap")
        Survey.of(model).accept(version)
        atomic_files.put(model / version_folder.PINNED, f"{version}\n")
        write_split(model, None)
        print(f"{model} is pinned to version {version}")
    print(HOW_SERVERS_FOLLOW)
