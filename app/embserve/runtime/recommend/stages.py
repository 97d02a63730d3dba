"""The models with which one version recommends, and how their results fit together."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import SimpleNamespace as Spec

import numpy as np

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import ModelError, RequestError
from embserve.limits import Limits
from embserve.model.manifest import TOWER, Composition, Manifest
from embserve.model.parts import Parts
from embserve.model.sample_requests import sample_request
from embserve.retrieval.head import Head, head_of, query_parts
from embserve.retrieval.indexing import Queries, build_index
from embserve.retrieval.on_device import DeviceSearcher
from embserve.runtime import memory
from embserve.runtime.build import Compute, build_view
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.engine import Engine
from embserve.runtime.recommend.corpus import Corpus, Retrieval
from embserve.runtime.recommend.on_shards import ShardSearcher
from embserve.runtime.recommend.sources import ColumnSource, Source, TableSource, TowerSource
from embserve.runtime.recommend.table_items import TableItems
from embserve.runtime.renewal import Renewal

# Short histories give queries as varied as real ones. Long random ones would all be alike.
_SAMPLE_LENGTHS = 1, 2, 4, 8


@dataclass(frozen=True)
class QuerySide:
    """What follows from the query model's weights, and so changes with them."""

    head: Head | None
    table: TableItems | None
    view: Renewal | None = None  # For a head: the model up to its query.


class Stages:
    def __init__(self, manifest: Manifest, engines: Mapping[str, Engine], compute: Compute) -> None:
        self.compute, self.query_stage = compute, manifest.query_stage
        self.ranker = engines[""] if self.query_stage != "" else None
        self.tower = engines.get(TOWER)
        self.model = self.query = None if self.query_stage is None else engines[self.query_stage]
        self.plan = manifest.composition
        if not self.plan and (name := manifest.scored_table):
            width = engines[""].parts.tables[name].dim
            self.plan = Composition(table=name, width=width, index="exact")
        self.side = QuerySide(None, None)
        if self.model:
            self.side = self._side_of(self.model.parts)
            if head := self.side.head:
                self.query = build_view(self.model, query_parts(self.model.parts, head), compute)
        self.bind()

    def side_after(self, model: Renewal) -> QuerySide:
        side = self._side_of(model.parts)
        if not (side.head and self.query):
            return side
        view = Renewal.of(self.query).changed_to(query_parts(model.parts, side.head))
        return replace(side, view=view)

    def switch_to(self, side: QuerySide) -> None:
        if side.view and self.query:
            side.view.put_into(self.query)
        self.side = side

    def bind(self) -> None:
        """Call it whenever an engine has got another decoder."""
        plan, head, query, ranker = self.plan, self.side.head, self.query, self.ranker
        outputs = [output.name for output in query.manifest.outputs] if query else []
        own = head if self.model and self._scores_as_the_model(self.model.parts) else None
        spec = Spec(
            query_output=outputs.index(plan.query_output) if plan and plan.query_output else 0,
            retrieve=plan.retrieve if plan else 1,
            rank_by=(plan and plan.rank_by) or (ranker.manifest.outputs[0].name if ranker else ""),
            factor=own.factor if own else 1.0,
            finish=own.finish if own else "",
        )
        first, second = (own.decoder.schema if own else None for own in (query, ranker))
        self.native = _native.Stages(first, second, spec)

    def own_catalog(self) -> Catalog | None:
        """Lists the searched table's rows, for a model that has no stored catalog."""
        if not (table := self.side.table):
            return None
        inputs = {spec.name for spec in self.ranker.manifest.inputs} if self.ranker else set()
        alike = [own.name for own in table.inputs if own.name in inputs and not own.length]
        return table.catalog(alike[0] if alike and "item" not in inputs else "item")

    def corpus_of(self, catalog: Catalog) -> Corpus:
        """Raises ModelError if the catalog lacks a column that the vectors come from."""
        corpus = Corpus(
            catalog, self._retrieval(catalog) if self.plan else None, self.compute.threads
        )
        if self.ranker:
            corpus.native.check_inputs(self.ranker.decoder.schema, catalog.native.live())
        return corpus

    def _scores_as_the_model(self, parts: Parts) -> bool:
        """Whether a head's factor, biases and finish apply, and not only its query."""
        plan, scored = self.plan, parts.manifest.scored_table
        return bool(plan and scored and plan.table == scored and plan.metric == "dot")

    def _side_of(self, parts: Parts) -> QuerySide:
        plan = self.plan
        assert plan
        head = head_of(parts.graph) if parts.graph and not plan.query_output else None
        if not (head or plan.query_output):
            raise ModelError("its graph doesn't end by scoring the table that its manifest names")
        if not plan.table:
            return QuerySide(head, None)
        own = head if plan.table == parts.manifest.scored_table else None
        if own and not self._scores_as_the_model(parts):
            own = replace(own, biases=np.where(np.isinf(own.biases), own.biases, np.float32(0)))
        return QuerySide(head, TableItems(parts, plan.table, own))

    def _retrieval(self, catalog: Catalog) -> Retrieval:
        plan, device, table = self.plan, self.compute.device, self.side.table
        assert plan and self.model
        live, cosine = catalog.native.live(), plan.metric == "cosine"
        remote = self.model.parts.remote
        on_shards = bool(table and remote and table.name in remote.names)
        width = 0 if on_shards else plan.width
        memory.require_room(memory.index_bytes(len(live), width, bool(self.tower)))
        source: Source
        if table:
            source = TableSource(catalog, table)
            if remote and on_shards:
                return Retrieval(source, ShardSearcher(remote, source, cosine), None)
        elif self.tower:
            source = TowerSource(catalog, self.tower, plan.width)
        else:
            source = ColumnSource(catalog, plan.column or "", plan.width)
        if device.type == "cuda":
            searcher = DeviceSearcher(source.vectors, cosine, device)
            searcher.put(live, self.compute.threads)
            return Retrieval(source, searcher, None)
        made = build_index(
            source.vectors, live, cosine, plan.index, self._queries, self.compute.threads
        )
        return Retrieval(source, *made)

    def _queries(self, count: int) -> Queries:
        """Runs the query model on made-up contexts, which don't count in the statistics."""
        query, plan, head = self.query, self.plan, self.side.head
        assert query and plan
        apart = replace(query, decoder=Decoder(query.parts, query.name, query.version, Limits()))
        made = [np.empty((0, plan.width), np.float32)]
        for length in _SAMPLE_LENGTHS:
            request = sample_request(
                query.manifest, count // len(_SAMPLE_LENGTHS), length, seed=length
            )
            with suppress(RequestError):
                output = apart.infer(request)[plan.query_output or "query"]
                made.append(output.numpy().reshape(-1, plan.width))
        return np.concatenate(made) * np.float32(head.factor if head else 1)
