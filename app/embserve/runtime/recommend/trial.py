"""Tries a catalog with a version before it is published, as a server would use the two."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import ModelError, suggest
from embserve.machine import usable_cpus
from embserve.retrieval.indexing import Recall
from embserve.runtime.build import Compute
from embserve.runtime.engine import Engine
from embserve.runtime.loader import Loader
from embserve.runtime.recommend.left_out import explain_left_out

CANNOT_RECOMMEND = (
    "it can't recommend, because it neither ends in a product with an nn.Embedding's weight nor "
    "gives one value for each row: save a method that returns its query vector, and pass that to "
    "`embserve compose`"
)


@dataclass(frozen=True)
class Trial:
    items: int
    searched: bool  # False if the version ranks every item.
    partitions: int
    recall: Recall | None
    bytes: int  # The memory of the catalog and the index, and of vectors that a tower has made.
    joined: list[str]  # The ranker's inputs that columns fill.
    unjoined: list[str]  # The ranker's other inputs, which come from requests or defaults.
    defaulted: list[str]  # The item tower's inputs that no column fills.
    left_out: list[str]  # For each reason why items can't be returned: how many, and an example.
    shadowed: list[str]  # The ranker's inputs that are both columns and the query model's inputs.
    unknown: list[str]  # For each vocabulary that lacks some items' values: how many, and one.
    can_rank: bool


def try_catalog(version: Path, name: str, catalog: Catalog | None) -> Trial | None:
    """Returns None if there are no items. Raises ModelError if none of them could be returned."""
    loader = Loader(Compute(threads=usable_cpus()), maps_tables=True)
    stages = loader.open(version, name, with_catalog=False).recommender.stages
    if not (catalog := catalog or stages.own_catalog()):
        return None
    corpus, names = stages.corpus_of(catalog), [column.name for column in catalog.layout.columns]
    inputs = [own.name for own in stages.ranker.manifest.inputs] if stages.ranker else []
    asked = {own.name for own in stages.model.manifest.inputs} if stages.model else set()
    shadowed = [name for name in inputs if name in names and name in asked - {catalog.layout.key}]
    joined = [name for name in inputs if name in names and name not in shadowed]
    unjoined = [name for name in inputs if name not in joined]
    can_rank = not stages.ranker or any(own.is_single for own in stages.ranker.manifest.outputs)
    if not (can_rank or joined):
        raise ModelError(f"no column fills an input of the model, and {CANNOT_RECOMMEND}")
    if stages.ranker and not joined:
        raise ModelError(
            f"the ranker has no input {catalog.layout.key!r}, nor any other column of the "
            f"catalog, so all items would score alike; {suggest(catalog.layout.key, inputs)}"
        )
    needed = (
        [own.name for own in stages.tower.manifest.inputs if not own.optional]
        if stages.tower
        else []
    )
    defaulted = [name for name in needed if name not in names]
    left_out = explain_left_out(stages, corpus)
    unknown = [*_unknown_values("item tower", stages.tower, catalog)]
    unknown += _unknown_values("ranker", stages.ranker, catalog)
    index, retrieval = corpus.index, corpus.retrieval
    size = catalog.native.bytes + (index.bytes if index else 0)
    if stages.tower and retrieval:
        size += 4 * retrieval.source.vectors.dim * corpus.count
    partitions, recall = index.partitions if index else 0, retrieval.recall if retrieval else None
    return Trial(
        corpus.count,
        bool(retrieval),
        partitions,
        recall,
        size,
        joined,
        unjoined,
        defaulted,
        left_out,
        shadowed,
        unknown,
        can_rank,
    )


def _unknown_values(role: str, stage: Engine | None, catalog: Catalog) -> Iterator[str]:
    if not stage:
        return
    unsplit = {own.name for own in catalog.layout.columns if own.kind == "text" and not own.is_list}
    unsplit &= {own.name for own in stage.manifest.inputs if own.kind == "bag" or own.length}
    for name, items in _native.items_tolerated(stage.decoder.schema, catalog.native):
        if items:
            value = catalog.cells_of(items[0])[name]
            hint = f"; if its cells are lists, pass --list {name}=SEPARATOR" * (name in unsplit)
            yield (
                f"the {role}'s vocabulary lacks a value of {name!r} for {len(items):,} of the "
                f"items, as in {value!r:.100}{hint}"
            )
