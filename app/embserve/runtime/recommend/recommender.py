"""One version's side of `:recommend`: its stages, its corpus, and every change to the two."""

import json
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

import numpy as np

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import ErrorKind, RequestError
from embserve.machine import return_free_memory
from embserve.model.manifest import TOWER, Manifest
from embserve.runtime.build import Compute
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.corpus import Corpus
from embserve.runtime.recommend.left_out import explain_left_out
from embserve.runtime.recommend.pipeline import Job, Pipeline
from embserve.runtime.recommend.sources import TableSource, TowerSource
from embserve.runtime.recommend.stages import Stages
from embserve.runtime.updater import Change, Pause

_log = logging.getLogger("embserve.retrieval")
# The searches of this many requests share one pass over the codes.
_MOST_JOBS_TOGETHER = 16


class Recommender:
    """Any thread may decode and run requests. The other methods need the lock `changing`."""

    def __init__(
        self,
        manifest: Manifest,
        engines: Mapping[str, Engine],
        compute: Compute,
        changing: threading.Lock,
    ) -> None:
        self.stages = Stages(manifest, engines, compute)
        self.corpus: Corpus | None = None
        self.changing = changing
        self.editing = threading.Lock()  # Held while the catalog's cells change.
        self.pause: Pause = lambda _: nullcontext()
        self.most_jobs = _MOST_JOBS_TOGETHER if self.stages.query else 1
        self._main = engines[""]

    @property
    def catalog(self) -> Catalog | None:
        """The stored catalog, if the model has one."""
        return self.corpus.catalog if self.corpus and self.corpus.catalog.is_stored else None

    def decode(self, context: _native.Context | None, body: bytes) -> Job:
        if not self.corpus:
            raise no_catalog(self._main.name)
        asked = _native.Recommendation(self.stages.native, self.corpus.native, context, body)
        if self.stages.query and (call := asked.query_call):
            self.stages.query.decoder.bind(call)
        return Job(asked, needs_json=context is not None)

    def run(self, jobs: Sequence[Job]) -> None:
        self._pipeline.run(jobs)

    def replace_catalog(self, catalog: Catalog | None) -> None:
        """Builds the new corpus while requests still use the old one."""
        if not (catalog := catalog or self.stages.own_catalog()):
            return
        corpus, old = self.stages.corpus_of(catalog), self.corpus
        if corpus.retrieval:  # A ranker alone still answers callers who send every input.
            explain_left_out(self.stages, corpus)
        with self.pause(True):
            self._use(corpus)
        del old  # It is freed only now, so that requests don't wait for that.
        return_free_memory()
        if corpus.retrieval and (recall := corpus.retrieval.recall):
            about = {"model": self._main.name, "version": self._main.version, "items": corpus.count}
            _log.info("indexed", extra=about | {"recall": round(recall.found, 3)})

    def prepare_items(self, changes: _native.ItemChanges) -> Callable[[], None]:
        """Returns the step that applies the changes. Requests must wait while it runs."""
        corpus, ranker = self.corpus, self.stages.ranker
        assert corpus
        new_vectors = corpus.retrieval.source.prepare(changes) if corpus.retrieval else None

        def commit() -> None:
            with self.editing:
                changed, removed = changes.apply_to(corpus.catalog.native)
            corpus.note_items(changed, removed)
            if new_vectors:
                corpus.note_vectors(new_vectors(changed))
            if ranker:
                corpus.native.check_inputs(ranker.decoder.schema, changed)
            self._main.decoder.join(self._main.decoder.catalog)

        return commit

    def prepare_rows(self, change: Change) -> Callable[[], None]:
        """Follows an update of rows or weights. The tower has taken its part of it already."""
        stages, corpus = self.stages, self.corpus
        source = corpus.retrieval.source if corpus and corpus.retrieval else None
        model = change.renewed.get(stages.query_stage) if stages.query_stage is not None else None
        side = stages.side_after(model) if model else None
        from_tower = None
        if isinstance(source, TowerSource) and change.touches(TOWER):
            from_tower = source.prepare_for_new_rows()
        old_maps = stages.ranker and stages.ranker.parts.vocabularies

        def follow(corpus: Corpus) -> None:
            if stages.ranker and "" in change.renewed:
                is_remapped = stages.ranker.parts.vocabularies != old_maps
                items = corpus.catalog.native.live() if is_remapped else corpus.native.unfit()
                corpus.native.check_inputs(stages.ranker.decoder.schema, items)
            if from_tower:
                corpus.note_vectors(from_tower())
            if isinstance(source, TableSource):
                self._follow_table(corpus, source, change)

        def commit() -> None:
            if side:
                stages.switch_to(side)
            if change.renewed:
                stages.bind()
            if corpus:
                try:
                    follow(corpus)
                except BaseException:
                    corpus.is_torn = True
                    raise

        return commit

    def _follow_table(self, corpus: Corpus, source: TableSource, change: Change) -> None:
        old, new, stage = source.table, self.stages.side.table, self.stages.query_stage or ""
        assert new
        is_remapped = new.vocabulary and new.mapping is not old.mapping
        if is_remapped or new.may_have_biases > source.vectors.biased:
            catalog = self.catalog or self.stages.own_catalog()
            self._use(self.stages.corpus_of(catalog or corpus.catalog))
            return
        rows = [patch.ids for patch in change.patches if patch.table == stage + new.name]
        moved = np.empty(0, np.int32)
        if new is not old:
            source.use(new)
            rows.append(np.flatnonzero(new.biases != old.biases))
            if entries := change.added.get(stage + (new.vocabulary or "")):
                self._list_new_keys(corpus, list(entries.ids))
                moved = source.find_rows(corpus.native.without_vector())
        if rows:
            moved = np.union1d(moved, source.vectors.items_at(np.concatenate(rows)))
            corpus.note_vectors(moved)

    def _list_new_keys(self, corpus: Corpus, keys: list[str]) -> None:
        """Without a stored catalog, each new key of the table is a new item."""
        catalog = corpus.catalog
        for start in range(0, 0 if catalog.is_stored else len(keys), _native.MOST_KEYS):
            items = [{catalog.layout.key: key} for key in keys[start : start + _native.MOST_KEYS]]
            self.prepare_items(catalog.native.read_changes(json.dumps({"items": items}).encode()))()

    def _use(self, corpus: Corpus) -> None:
        stages, searcher = self.stages, corpus.retrieval.searcher if corpus.retrieval else None
        self._pipeline = Pipeline(stages.query, searcher, stages.ranker, stages.compute.threads)
        self.corpus = corpus
        self._main.decoder.join(corpus.catalog.native if corpus.catalog.is_stored else None)


def no_catalog(model: object) -> RequestError:
    return RequestError(
        f"model {str(model)!r} has no catalog of items: give it one with `embserve catalog`",
        ErrorKind.NOT_FOUND,
    )
