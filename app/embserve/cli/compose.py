"""`embserve compose`, which joins retrieval and ranking in one version."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from embserve.cli.catalog import print_trial


class Metric(StrEnum):
    DOT = "dot"
    COSINE = "cosine"


class Index(StrEnum):
    AUTO = "auto"
    EXACT = "exact"
    PARTITIONED = "partitioned"


def compose(
    query: Annotated[Path, typer.Option(metavar="MODEL", help="Makes a vector from the context.")],
    items: Annotated[
        str,
        typer.Option(metavar="SOURCE", help="An item tower's folder, table:NAME or column:NAME."),
    ],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder for the new version.")],
    rank: Annotated[
        Path | None, typer.Option(metavar="MODEL", help="Ranks what is retrieved.")
    ] = None,
    rank_by: Annotated[
        str | None,
        typer.Option(metavar="OUTPUT", help="The ranker's output; by default its first."),
    ] = None,
    metric: Annotated[Metric, typer.Option(help="How a query scores an item.")] = Metric.DOT,
    index: Annotated[
        Index,
        typer.Option(help="auto is exact below 200,000 items, and partitioned from there on."),
    ] = Index.AUTO,
    retrieve: Annotated[int, typer.Option(min=1, help="How many items reach the ranker.")] = 500,
) -> None:
    """Write a version that answers :recommend, from a query model, item vectors and a ranker."""
    from embserve.convert import compose as composing
    from embserve.storage import split, version_folder

    order = composing.Order(query, items, out, rank, rank_by, metric.value, index.value, retrieve)
    composed = composing.compose(order)
    sources = ", ".join(f"{role} from {version}" for role, version in composed.sources.items())
    print(f"Composed {composed.version}: {sources}")
    if composed.trial:
        print_trial(composed.trial)
    else:
        print(f"It has no items yet: run `embserve catalog {out} FILE --key COLUMN`")
    if (out / split.FILE).is_file():
        print(f"{out} is split: to serve this version, run `embserve split` or `embserve pin`")
    elif (out / version_folder.PINNED).exists():
        print(f"{out} is pinned: to serve this version, run `embserve pin {out} --clear`")
