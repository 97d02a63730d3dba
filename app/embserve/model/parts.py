"""The contents of a version's files, read into memory and checked against each other."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from embserve import _native
from embserve.errors import ModelError
from embserve.model.graph import Graph, Ref
from embserve.model.manifest import Input, Manifest
from embserve.model.remote import RemoteTables
from embserve.tables.lookup import Feature
from embserve.tables.rows import Table


@dataclass(frozen=True)
class Parts:
    manifest: Manifest
    tables: dict[str, Table]
    graph: Graph | None
    vocabularies: dict[str, _native.IdMapping] = field(default_factory=dict)  # By file name.
    remote: RemoteTables | None = None
    # Memory maps of the tables that are scored or searched, but that lie on a GPU or on shards.
    host_copies: dict[str, Table] = field(default_factory=dict)

    def __post_init__(self) -> None:
        manifest = self.manifest
        if self.graph and (name := manifest.scored_table):
            table = self.on_host(name) if self.tables[name].data.is_meta else self.tables[name]
            object.__setattr__(self, "graph", self.graph.scoring(table))
        features = [feature.name for feature in manifest.features]
        given = list(self.graph.dense.outputs) if self.graph else features
        if given != [output.name for output in manifest.outputs]:
            raise ModelError(f"the manifest's outputs must be {given}, in that order")
        if self.graph:
            required = [spec for spec in manifest.graph_inputs if not spec.optional]
            inputs = [Ref("input", spec.name) for spec in required]
            inputs += [Ref("weights", spec.name) for spec in required if spec.weighted]
            self.graph.check(inputs, [Ref("feature", name) for name in features])
            if self.graph.dense.reads("weights") or any(i.kind == "bag" for i in self.dense_inputs):
                raise ModelError("only the graph's ids stage may read a bag's own ids and weights")
            if any(output.shape is None for output in manifest.outputs):
                raise ModelError("each output of a graph needs a shape")

    def with_remote(self, remote: RemoteTables) -> "Parts":
        """Returns a copy in which the tables that `remote` holds have a shape but no data."""
        absent = {name: self.tables[name].to(torch.device("meta")) for name in remote.names}
        return replace(self, tables=self.tables | absent, remote=remote)

    def on_host(self, table: str) -> Table:
        return self.host_copies.get(table) or self.tables[table]

    def copies_of(self, table: str) -> list[Table]:
        """Returns each copy of a table that this process holds, and that an update must reach."""
        copies = self.tables[table], self.host_copies.get(table)
        return [own for own in copies if own and not own.data.is_meta]

    @cached_property
    def dense_inputs(self) -> list[Input]:
        """The inputs that the dense stage reads, in the order in which batches hold them."""
        read = {ref.name for ref in self.graph.dense.reads("input")} if self.graph else set()
        return [spec for spec in self.manifest.graph_inputs if spec.name in read]

    @property
    def features(self) -> list[Feature]:
        return [Feature(self.tables[f.table], f.pooling) for f in self.manifest.features]
