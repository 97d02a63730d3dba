"""`embserve inspect`, which describes a stored model without loading its tables."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

if TYPE_CHECKING:
    from embserve.model.parts import Parts

_SERVER = "http://127.0.0.1:8000"


def inspect(
    model: Annotated[Path, typer.Argument(help="A model's folder, or one version's.")],
    device: Annotated[
        str, typer.Option(help="Show where tables go on: cpu, cuda, cuda:N or auto.")
    ] = "cpu",
    gpu_table_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help="Show which tables fit this much GPU memory. Needs no GPU."
        ),
    ] = None,
    shards: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Show the plan for this many shards.")
    ] = None,
    shard_min_bytes: Annotated[
        str | None, typer.Option(metavar="SIZE", help="With --shards: as in `embserve serve`.")
    ] = None,
) -> None:
    """Describe a model: its inputs, outputs, features and tables, and a request that fits it."""
    from embserve.catalog.store import read_catalog
    from embserve.cli import inspect_items, shard_plan
    from embserve.cluster.plan import plan_shards
    from embserve.model.manifest import TOWER
    from embserve.model.parts import Parts
    from embserve.protocol import metadata, signature
    from embserve.runtime import memory
    from embserve.runtime.memory import size_text
    from embserve.runtime.runners import placement
    from embserve.settings import Settings
    from embserve.storage import version_folder
    from embserve.storage.split import read_split
    from embserve.storage.table_file import read_tables
    from embserve.updates.log import UpdateLog

    version = version_folder.served_version(model)
    manifest, graph = version_folder.read_manifest(version), version_folder.read_graph(version)
    budget = 0
    if gpu_table_bytes is not None:
        budget = _bytes(gpu_table_bytes)
    elif (chosen := placement.choose_device(device)).type == "cuda":
        budget = placement.free_table_bytes(chosen)
    chosen_by_stage = placement.stages_on_gpu(manifest, budget) if budget else {}
    on_gpu = {stage + name for stage, names in chosen_by_stage.items() for name in names}
    if shards and on_gpu:
        raise typer.BadParameter("with --shards, models run on the CPU alone")
    least = _bytes(shard_min_bytes or str(Settings.model_fields["shard_min_bytes"].default))
    sharded = {stage: own for stage, own in manifest.stages.items() if stage != TOWER}
    plans = {stage: plan_shards(own, shards, least) for stage, own in sharded.items() if shards}

    name = version.parent.name
    known = ", ".join(map(str, version_folder.versions(version.parent)))
    print(f"{name}, version {version.name} (of {known}), format {manifest.format_version}")
    if split := read_split(version.parent):
        print(f"Its traffic is split {split}")
    if manifest.description:
        print(manifest.description)
    _print_table(
        ["Input", "Type", "Shape", ""],
        (
            [t.name, t.datatype, t.shape, "optional" * t.optional]
            for t in signature.inputs(manifest)
        ),
    )
    scored = manifest.score.output if manifest.score else None
    _print_table(
        ["Output", "Type", "Shape", ""],
        (
            [t.name, t.datatype, t.shape, "score" * (t.name == scored)]
            for t in signature.outputs(manifest)
        ),
    )
    _print_table(
        ["Feature", "Table", "Pooling", "Unknown ids"],
        (
            [f.name, f.table, f.pooling + ", weighted" * bool(f.weights), f.unknown]
            for f in manifest.features
        ),
    )
    places = dict.fromkeys(on_gpu, "cuda")
    for stage, plan in plans.items():
        places |= {stage + table: own for table, own in shard_plan.places(plan).items()}
    _print_table(
        ["Table", "Rows", "Width", "Type", "Size", "Placement"],
        (
            [t.name, t.rows, t.dim, t.dtype, size_text(t.bytes), places.get(t.name, "cpu")]
            for t in manifest.all_tables
        ),
    )
    for stage, plan in plans.items():
        _print_table(shard_plan.HEADER, shard_plan.lines(sharded[stage], plan, stage))
    if catalog := read_catalog(version.parent):
        _print_table(inspect_items.HEADER, inspect_items.column_lines(manifest, catalog))
    scored_tables = [table for table in manifest.tables if table.name == manifest.scored_table]
    tables = read_tables(version, scored_tables, mapped=[table.name for table in scored_tables])
    in_torch = _print_torch_shares(Parts(manifest, tables, graph)) if graph else ""
    print(f"\nTables: {size_text(sum(table.bytes for table in manifest.all_tables))}")
    if graph:
        operations = len(graph.ids.nodes) + len(graph.dense.nodes)
        weights = sum(constant.numel() for constant in graph.stored_constants.values())
        print(f"Graph: {operations} operations, {weights:,} weights. {in_torch}")
    if updates := UpdateLog(version).numbers():
        print(f"Updates: up to {updates[-1]}, in {len(updates):,} files")
    items = inspect_items.item_bytes(manifest, catalog)
    copied, mapped = (
        size_text(items + memory.stages_load_bytes(version, manifest, names))
        for names in (places, [table.name for table in manifest.all_tables])
    )
    print(f"A swap to this version needs {copied} of free memory, or {mapped} with mapped tables")
    if on_gpu:
        moved = sum(table.bytes for table in manifest.all_tables if table.name in on_gpu)
        print(f"It also needs {size_text(moved)} free on the GPU, for tables")
    for line in inspect_items.stage_lines(manifest):
        print(line)
    if catalog:
        print(inspect_items.catalog_line(version.parent, catalog))
    elif manifest.composition and not manifest.searched_table:
        print(f"Catalog: none yet; run `embserve catalog {version.parent} FILE --key COLUMN`")
    if catalog or manifest.searched_table:
        body = inspect_items.example_request(manifest, catalog)
        print("\n" + metadata.curl_line(_SERVER, name, manifest, body))
    print("\n" + metadata.curl_line(_SERVER, name, manifest))


def _print_torch_shares(parts: "Parts") -> str:
    """Lists the operations that run in torch, and returns a sentence that sums them up."""
    from embserve.compiler.dry_run import try_out
    from embserve.errors import first_line
    from embserve.runtime.torch_share import ROWS, torch_shares

    try:
        try_out(parts)
        shares = torch_shares(parts)
    except Exception as error:  # The rest of the description helps to mend such a model.
        return f"It fails on a sample batch: {first_line(error)}"
    if not shares:
        return "On the CPU it is wholly native: no operation runs in torch"
    lines = ([", ".join(operations), f"{share:.0%}"] for operations, share in shares.items())
    _print_table(["Runs in torch", "Share of the time"], lines)
    return f"On the CPU, torch takes {sum(shares.values()):.0%} of its time for {ROWS} sample rows"


def _bytes(text: str) -> int:
    try:
        return TypeAdapter(ByteSize).validate_python(text)
    except ValidationError as error:
        raise typer.BadParameter(f"{text!r} is not a size such as 40GiB") from error


def _print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print()
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
