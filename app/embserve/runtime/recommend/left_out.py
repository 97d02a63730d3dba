"""Explains why a version can't return some of a catalog's items."""

import numpy as np

from embserve import _native
from embserve.errors import ModelError
from embserve.retrieval.searcher import ItemNumbers
from embserve.runtime.recommend.corpus import Corpus
from embserve.runtime.recommend.sources import TableSource, TowerSource
from embserve.runtime.recommend.stages import Stages


def explain_left_out(stages: Stages, corpus: Corpus) -> list[str]:
    """Gives a count and an example for each reason. Raises ModelError if no item is left."""
    unfit = corpus.native.unfit()
    lacking = corpus.native.without_vector() if corpus.retrieval else unfit[:0]
    reasons = [
        f"{len(items):,} of the items, such as {_key_of(corpus, items)!r}: "
        + why(stages, corpus, items)
        for items, why in [(lacking, _why_no_vector), (unfit, _why_unfit)]
        if len(items)
    ]
    if corpus.count and len(np.union1d(lacking, unfit)) == corpus.count:
        raise ModelError(f"no item could be recommended, because of {reasons[0]}")
    return reasons


def _key_of(corpus: Corpus, items: ItemNumbers) -> object:
    return corpus.catalog.cells_of(int(items[0]))[corpus.catalog.layout.key]


def _why_no_vector(stages: Stages, corpus: Corpus, items: ItemNumbers) -> str:
    assert corpus.retrieval and stages.plan
    source = corpus.retrieval.source
    if isinstance(source, TowerSource):
        return source.refusal_of(int(items[0]))
    if not isinstance(source, TableSource):
        return (
            f"its {stages.plan.column!r} is not {stages.plan.width} finite numbers, as the query is"
            " (to change the width, add the vectors as another column, and compose with that)"
        )
    how = "the vocabulary lacks it" if source.table.vocabulary else "keys must be numbers of rows"
    return f"it has no row of its own in table {source.table.name!r} ({how}, or it is padding)"


def _why_unfit(stages: Stages, corpus: Corpus, items: ItemNumbers) -> str:
    assert stages.ranker
    reason = _native.why_unfit(stages.ranker.decoder.schema, corpus.catalog.native, int(items[0]))
    return f"the ranker refuses it, since {reason}"
