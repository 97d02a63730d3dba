"""Cuts an exported model into `dense(inputs, lookup(ids(inputs)))`."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram

from embserve.convert.converted import Converted
from embserve.convert.exported import (
    count_rows_directly,
    input_names,
    is_fixed,
    lower,
    output_names,
)
from embserve.errors import ModelError
from embserve.model import operations
from embserve.model.graph import Graph, Node, Ref, Stage
from embserve.model.manifest import (
    TORCH_TYPES,
    Datatype,
    Feature,
    Input,
    Manifest,
    Output,
    RowShape,
    TableInfo,
)
from embserve.tables.lookup import Pooling
from embserve.tables.rows import row_type_of

_BAG_MODES: dict[int, Pooling] = {0: "sum", 1: "mean"}


@dataclass(frozen=True)
class Bag:
    """The module's inputs that together are one bag input of the model."""

    name: str
    values: Ref
    offsets: Ref
    weights: Ref | None
    has_last_offset: bool


@dataclass(frozen=True)
class _Site:
    """One call of `embedding` or `embedding_bag`."""

    result: Ref
    table: Ref
    pooling: Pooling
    ids: Ref
    weights: Ref | None = None
    bag: Bag | None = None
    padding_id: int | None = None


class Cut:
    def __init__(self, exported: ExportedProgram) -> None:
        self.inputs = [Ref("input", name) for name in input_names(exported)]
        self._output_names = output_names(exported)
        self._ranges = {
            str(symbol): bounds for symbol, bounds in exported.range_constraints.items()
        }
        self._program = lower(exported, self.inputs)
        self._nodes = {node.ref: node for node in self._program.nodes}
        self._sites = [site for node in self._program.nodes if (site := self._find_site(node))]
        if not self._sites:
            raise ModelError("the model has no embedding or embedding_bag that its inputs feed")
        self.bags: dict[Ref, Bag] = {}
        for bag in (site.bag for site in self._sites if site.bag):
            known = self.bags.setdefault(bag.values, bag)
            if known.offsets != bag.offsets or len({known.weights, bag.weights} - {None}) > 1:
                raise ModelError(f"input {bag.values.name!r} is divided into bags in two ways")
            self.bags[bag.values] = replace(known, weights=known.weights or bag.weights)

    def converted(self) -> Converted:
        program = self._program
        renamed = {bag.values: Ref("input", bag.name) for bag in self.bags.values()}
        renamed |= {b.weights: Ref("weights", b.name) for b in self.bags.values() if b.weights}
        offsets = {bag.offsets: int(bag.has_last_offset) for bag in self.bags.values()}
        tensors = [ref for ref in self.inputs if ref not in renamed and ref not in offsets]

        features: list[Feature] = []
        computed: dict[str, Ref] = {}
        for site in self._sites:
            features.append(self._feature(site, renamed, computed, {f.name for f in features}))
            renamed[site.result] = Ref("feature", features[-1].name)

        nodes = count_rows_directly(program.nodes, offsets | dict.fromkeys(tensors, 0))
        nodes = [node.with_refs(lambda ref: renamed.get(ref, ref)) for node in nodes]
        results = [renamed.get(ref, ref) for ref in program.outputs]
        ids = Stage(nodes, computed).pruned()
        dense = Stage(nodes, dict(zip(self._output_names, results, strict=True))).pruned()
        _check_stages(ids, dense, offsets, self.bags.values())

        used = {ref.name for stage in (ids, dense) for ref in stage.reads("input")}
        used |= {name for f in features for name in (f.ids, f.weights) if name}
        weights = {
            _table_name(site.table): program.constants[site.table.name] for site in self._sites
        }
        manifest = Manifest(
            inputs=tuple(
                self._input(ref, used) for ref in self.inputs if ref in tensors or ref in self.bags
            ),
            features=tuple(features),
            tables=tuple(
                TableInfo(n, len(w), w.shape[1], row_type_of(w)) for n, w in weights.items()
            ),
            outputs=tuple(
                Output(name, *self._describe(ref, f"output {name!r}"))
                for name, ref in zip(self._output_names, program.outputs, strict=True)
            ),
        )
        constants = {
            r.name: program.constants[r.name] for s in (ids, dense) for r in s.reads("constant")
        }
        return Converted(manifest, Graph(ids, dense, constants), weights)

    def _inputs_behind(self, ref: Ref) -> list[Ref]:
        """The inputs whose values, and not just sizes, reach `ref`."""
        nodes = [
            node for node in self._program.nodes if node.family not in ("sym_size", "sym_numel")
        ]
        return Stage(nodes, {"": ref}).pruned().reads("input")

    def _find_site(self, node: Node) -> _Site | None:
        if node.family == "embedding":
            table, ids = node.args[:2]
            # Positions and the like have no rows of a batch, and stay in the dense graph.
            has_rows = table.kind == "constant" and self._inputs_behind(ids)
            return _Site(node.ref, table, "none", ids) if has_rows else None
        call = self._nodes.get(node.args[0]) if node.op == "operator.getitem" else None
        if not call or call.family != "embedding_bag" or node.args[1] != 0:
            return None

        table, ids, offsets = call.args[:3]
        mode, weights = call.argument(4, "mode", 0), call.argument(6, "per_sample_weights")
        if mode not in _BAG_MODES or table.kind != "constant":
            raise ModelError("an embedding_bag must take a sum or a mean, from a plain table")
        padding = call.argument(8, "padding_idx")
        if padding is not None:
            padding %= len(self._program.constants[table.name])
        site = _Site(node.ref, table, _BAG_MODES[mode], ids, weights, padding_id=padding)
        if offsets.kind == "input":
            return replace(
                site, bag=self._bag(site, offsets, call.argument(7, "include_last_offset", False))
            )
        if self._nodes[offsets].family != "arange" or ids not in self._nodes:
            raise ModelError("an embedding_bag's offsets must be an input, or its ids a matrix")
        # torch flattens a matrix of ids, and makes the offsets itself.
        return replace(
            site, ids=self._unflattened(ids), weights=weights and self._unflattened(weights)
        )

    def _unflattened(self, ref: Ref) -> Ref:
        node = self._nodes.get(ref)
        if (
            not node
            or node.family not in operations.RESHAPES
            or self._program.traced[node.args[0]].dim() != 2
        ):
            raise ModelError("an embedding_bag's offsets must be an input, or its ids a matrix")
        matrix: Ref = node.args[0]
        return matrix

    def _bag(self, site: _Site, offsets: Ref, has_last_offset: bool) -> Bag:
        values = self._inputs_behind(site.ids)
        weights = [
            r
            for r in (self._inputs_behind(site.weights) if site.weights else [])
            if r not in values
        ]
        if len(values) != 1 or len(weights) > 1:
            raise ModelError(
                f"the bags that {offsets.name!r} divides must come from one input of ids"
            )
        name = values[0].name.removesuffix("_values")
        return Bag(name, values[0], offsets, weights[0] if weights else None, has_last_offset)

    def _feature(
        self, site: _Site, renamed: dict[Ref, Ref], computed: dict[str, Ref], taken: set[str]
    ) -> Feature:
        stem = (
            renamed.get(site.ids, site.ids).name
            if site.ids.kind == "input"
            else _table_name(site.table)
        )
        name = next(
            n for n in [stem, *(f"{stem}_{i}" for i in range(2, len(taken) + 2))] if n not in taken
        )

        def source(ref: Ref, part: str) -> str:
            ref = renamed.get(ref, ref)
            if ref.kind in ("input", "weights"):
                return ref.name + ".weights" * (ref.kind == "weights")
            computed[f"{name}:{part}"] = ref
            return f"{name}:{part}"

        return Feature(
            name,
            _table_name(site.table),
            site.pooling,
            ids=source(site.ids, "ids"),
            weights=source(site.weights, "weights") if site.weights else None,
            bag=site.bag.name if site.bag else None,
            padding_id=site.padding_id,
        )

    def _input(self, ref: Ref, used: set[str]) -> Input:
        if bag := self.bags.get(ref):
            return Input(bag.name, "bag", weighted=bag.weights is not None)
        datatype, shape = self._describe(ref, f"input {ref.name!r}")
        return Input(ref.name, "tensor", datatype, shape, optional=ref.name not in used)

    def _describe(self, ref: Ref, what: str) -> tuple[Datatype, RowShape]:
        traced = self._program.traced[ref]
        datatypes = {dtype: name for name, dtype in TORCH_TYPES.items()}
        if not isinstance(traced, torch.Tensor) or traced.dtype not in datatypes:
            raise ModelError(f"{what} must be a tensor of fp32, fp64, int32, int64 or bool")
        if traced.dim() == 0 or is_fixed(traced.shape[0]):
            raise ModelError(f"{what} must have the batch first: export it with that axis dynamic")
        return datatypes[traced.dtype], tuple(self._size(size) for size in traced.shape[1:])

    def _size(self, size: Any) -> int | str:
        if is_fixed(size):
            return int(size)
        bounds = self._ranges.get(str(size))
        # A size that must be large is a matrix of fields, which the model reads column by column.
        fields = bounds and bounds.lower > 2
        return int(size.node.hint or bounds.lower) if bounds and fields else str(size)


def _table_name(table: Ref) -> str:
    return table.name.removesuffix(".weight")


def _check_stages(
    ids: Stage, dense: Stage, offsets: Collection[Ref], bags: Collection[Bag]
) -> None:
    if ids.reads("feature"):
        raise ModelError("the model computes ids from the result of another lookup")
    names = {bag.name for bag in bags}
    misread = [ref for ref in dense.reads("input", "weights") if ref.name in names]
    misread += [ref for stage in (ids, dense) for ref in stage.reads("input") if ref in offsets]
    if misread:
        raise ModelError(f"the model reads the bag input {misread[0].name!r} outside its lookup")
    for node in ids.nodes + dense.nodes:
        if "dropout" in node.family:
            raise ModelError("a dropout is active in eval mode: pass it `training=self.training`")
        operations.resolve(node.op)
