"""Tries a catalog with a version before it is published, as a server would use the two."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import ModelError, suggest
from embserve.machine import usable_cpus
from embserve.retrieval.indexing import Recall
from embserve.retrieval.searcher import ItemNumbers
from embserve.runtime.build import Compute
from embserve.runtime.loader import Loader
from embserve.runtime.recommend.corpus import Corpus
from embserve.runtime.recommend.sources import TableSource, TowerSource
from embserve.runtime.recommend.stages import Stages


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


def try_catalog(version: Path, name: str, catalog: Catalog | None) -> Trial | None:
    """Returns None if there are no items. Raises ModelError if none of them could be returned."""
    loader = Loader(Compute(threads=usable_cpus()), maps_tables=True)
    stages = loader.open(version, name, with_catalog=False).recommender.stages
    if not (catalog := catalog or stages.own_catalog()):
        return None
    corpus, names = stages.corpus_of(catalog), [column.name for column in catalog.layout.columns]
    inputs = [own.name for own in stages.ranker.manifest.inputs] if stages.ranker else []
    joined = [name for name in inputs if name in names]
    unjoined = [name for name in inputs if name not in names]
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
    unfit = corpus.native.unfit()
    lacking = corpus.native.without_vector() if corpus.retrieval else unfit[:0]
    reasons = [(lacking, _why_no_vector), (unfit, _why_unfit)]
    left_out = [
        f"{len(items):,} of the items, such as {_key_of(catalog, items)!r}: "
        + why(stages, corpus, items)
        for items, why in reasons
        if len(items)
    ]
    if corpus.count and len(np.union1d(lacking, unfit)) == corpus.count:
        raise ModelError(f"no item could be recommended, because of {left_out[0]}")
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
    )


def _key_of(catalog: Catalog, items: ItemNumbers) -> object:
    return json.loads(catalog.native.json_of(int(items[0])))[catalog.layout.key]


def _why_no_vector(stages: Stages, corpus: Corpus, items: ItemNumbers) -> str:
    assert corpus.retrieval and stages.plan
    source = corpus.retrieval.source
    if isinstance(source, TowerSource):
        return source.refusal_of(int(items[0]))
    if not isinstance(source, TableSource):
        return (
            f"its {stages.plan.column!r} is not {stages.plan.width} finite numbers, as the query is"
        )
    how = "the vocabulary lacks it" if source.table.vocabulary else "keys must be numbers of rows"
    return f"it has no row of its own in table {source.table.name!r} ({how}, or it is padding)"


def _why_unfit(stages: Stages, corpus: Corpus, items: ItemNumbers) -> str:
    assert stages.ranker
    reason = _native.why_unfit(stages.ranker.decoder.schema, corpus.catalog.native, int(items[0]))
    return f"the ranker refuses it, since {reason}"
