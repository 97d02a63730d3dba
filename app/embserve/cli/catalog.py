"""`embserve catalog`, which gives a model its items."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from pydantic import ByteSize

from embserve.cli.text_flags import Delimiter, Encoding, Lists, separators_in
from embserve.errors import EmbserveError, missing_extra

if TYPE_CHECKING:
    from embserve.runtime.recommend.trial import Trial


def catalog(
    model: Annotated[Path, typer.Argument(help="A model's folder. It needn't exist yet.")],
    file: Annotated[
        Path, typer.Argument(help="Parquet, CSV or JSON lines, with a row for each item.")
    ],
    key: Annotated[str, typer.Option(metavar="COLUMN", help="The column of the items' keys.")],
    lists: Lists = None,
    delimiter: Delimiter = None,
    encoding: Encoding = None,
) -> None:
    """Replace a model's catalog of items. Running servers follow by themselves."""
    if not find_spec("pyarrow"):
        raise EmbserveError(missing_extra("`embserve catalog`", "catalog"))
    from embserve.catalog.files import Catalog
    from embserve.catalog.source.read import read_items
    from embserve.catalog.store import replace_catalog
    from embserve.runtime.recommend.trial import try_catalog
    from embserve.storage import version_folder
    from embserve.storage.publish import require_model_folder

    separators = separators_in(lists)
    require_model_folder(model)
    items, trial = read_items(file, key, separators, delimiter, encoding), None
    if version_folder.versions(model):
        trial = try_catalog(version_folder.served_version(model), model.name, Catalog.of(items))
    replace_catalog(model, items)

    columns = ", ".join(f"{column.name} ({column})" for column in items.layout.columns)
    print(f"The catalog of {model} has {len(items):,} items, by {items.layout.key!r}: {columns}")
    if trial:
        print_trial(trial)
    else:
        print(f"{model} has no version yet: write one with `embserve compose` or `embserve import`")


def print_trial(trial: "Trial") -> None:
    from embserve.runtime.recommend.trial import CANNOT_RECOMMEND

    if trial.joined:
        print(f"The ranker takes these inputs from the catalog: {', '.join(trial.joined)}")
    if trial.unjoined:
        print(f"It takes these from each request's context: {', '.join(trial.unjoined)}")
    for name in trial.shadowed:
        print(
            f"The query model takes {name!r} too, so the ranker gets the request's value, and not "
            "the item's. If it needs the item's, rename the query model's input"
        )
    if trial.defaulted:
        names = ", ".join(trial.defaulted)
        print(f"Lacking such columns, the item tower takes its default for: {names}")
    if recall := trial.recall:
        print(
            f"The index has {trial.partitions:,} partitions. Its recall of the best {recall.depth} "
            f"is {recall.found:.3f}, and a search reads {recall.searched:.1%} of the items"
        )
    elif trial.searched:
        print("Every search is exact, so its recall is 1.000")
    elif trial.can_rank:
        print("A request ranks every item that it allows")
    else:
        print(f"The catalog fills in the model's inputs, but {CANNOT_RECOMMEND}")
    size = ByteSize(trial.bytes).human_readable(separator=" ")
    print(f"The {trial.items:,} items take {size} of memory")
    for reason in trial.left_out:
        print(f"Left out: {reason}")
    for finding in trial.unknown:
        print(f"Unknown values: {finding}")
