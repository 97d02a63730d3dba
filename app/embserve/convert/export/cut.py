"""Cuts an exported model into three stages that run as `dense(inputs, lookup(ids(inputs)))`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import replace
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from embserve.convert.checkpoints.matrices import Matrix
from embserve.convert.converted import Converted
from embserve.convert.expected_outputs import TOLERANCE
from embserve.convert.export.bags import Jagged, find_jagged
from embserve.convert.export.batch_safety import refuse_unservable
from embserve.convert.export.feature_names import Key, Section, bind
from embserve.convert.export.lookups import Site, SiteFinder, restoring
from embserve.convert.export.lowering import (
    as_function,
    input_names,
    lower,
    output_names,
    weight_name,
)
from embserve.convert.export.program import HALF_TYPES, widened
from embserve.convert.export.rewrites import (
    with_plain_bags,
    with_rows_in_ids,
    with_rows_in_outputs,
    with_selections_as_lookups,
)
from embserve.convert.export.scored_table import Embeddings, scored_table
from embserve.convert.export.symbolic_sizes import Sizes, is_fixed, symbol_and_offset
from embserve.errors import ModelError, as_model_error, first_line
from embserve.model.graph import ROWS, Graph, Node, Ref, Stage, find_all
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
from embserve.model.table_product import TABLE_CONSTANT
from embserve.tables.rows import row_type_of

_DATATYPES: dict[torch.dtype, Datatype] = {dtype: name for name, dtype in TORCH_TYPES.items()}
_DATATYPES |= dict.fromkeys(HALF_TYPES, "FP32")
# A half-precision model's own rounding error is about this large.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}


class Length(NamedTuple):
    """A length that each request might choose. Its numbers are those of its shortest axis."""

    seen: int
    lowest: float  # Export's bounds.
    highest: float
    axes: dict[tuple[Ref, int], int]  # Each input's axis, and how much longer that axis is.


class Cut:
    def __init__(self, exported: ExportedProgram, sections: Sequence[Section] = ()) -> None:
        """`sections` name the keys of a KeyedJaggedTensor, because export drops those names."""
        if exported.example_inputs is None:
            raise ModelError("the exported program has no example inputs to check the import with")
        inputs = [Ref("input", name) for name in input_names(exported)]
        program, names = lower(exported, inputs), output_names(exported)
        self.weight_names = [
            weight_name(key) for key in (*exported.state_dict, *exported.constants)
        ]
        # An output of a fixed size, such as an auxiliary loss, has nothing to say about a row.
        self._kept = [not all(map(is_fixed, program.traced[ref].shape)) for ref in program.outputs]
        if not any(self._kept):
            raise _not_batch_first(f"output {names[0]!r}", program.line(program.outputs[0]))
        self._output_names = list(compress(names, self._kept))
        self.left_out = [name for name in names if name not in self._output_names]
        program = replace(program, outputs=list(compress(program.outputs, self._kept))).pruned()
        program = with_rows_in_ids(with_plain_bags(with_selections_as_lookups(program)))
        program = with_rows_in_outputs(program, self._output_names)
        for name, ref in zip(self._output_names, program.outputs, strict=True):
            if is_fixed(program.traced[ref].shape[0]):
                raise _not_batch_first(f"output {name!r}", program.line(ref))
        self.program = program
        traced = find_all(torch.Tensor, list(program.traced.values()))
        self.tolerance = max(_TOLERANCES.get(tensor.dtype, TOLERANCE) for tensor in traced)

        # The example value of every argument. Export turns non-tensor arguments into constants.
        self.example = dict(zip(inputs, pytree.tree_leaves(exported.example_inputs), strict=True))
        results = self.served(_run_example(exported, list(self.example.values())))
        self._results = [
            result.unflatten(0, (shape[0].node.hint, -1)) if result.dim() < len(shape) else result
            for result, ref in zip(results, program.outputs, strict=True)
            for shape in [program.traced[ref].shape]
        ]
        on_host = {r: t.cpu() for r, t in self.example.items() if isinstance(t, torch.Tensor)}
        self.rows = len(self._results[0])
        self.jagged = find_jagged(program, on_host, self.rows)
        in_bags = {ref for jagged in self.jagged for ref in jagged.inputs}
        self.tensors = [
            ref for ref, t in on_host.items() if ref not in in_bags and t.shape[:1] == (self.rows,)
        ]
        # Maps an input to (a, b), where the input's length is a * rows + b.
        self._per_row = dict.fromkeys(self.tensors, (1, 0))
        self._per_row |= {j.divider: (j.features, int(j.form == "offsets")) for j in self.jagged}
        self.sizes = Sizes(
            [(program.traced[ref].shape[0], *rule) for ref, rule in self._per_row.items()],
            {
                str(size): seen
                for ref in self.tensors
                for size, seen in zip(program.traced[ref].shape, on_host[ref].shape, strict=True)
            },
        )

        self.lengths = self._find_lengths(exported)

        self._table_names = _name_tables(program.constants)
        # Maps each argument of flat ids to the names of the bag inputs that it holds.
        self.bag_names = self._name_bags(sections)
        bags = {c: self.bag_names[j.values][i] for j in self.jagged for c, i in j.calls.items()}
        finder = SiteFinder(program, self.sizes, bags)
        self._sites = finder.find_all()
        if not self._sites:
            raise ModelError("the model has no embedding or embedding_bag that its inputs feed")
        # A table that is computed from another has that one's name too.
        taken: set[str] = set()
        for key in sorted(
            dict.fromkeys(s.table.name for s in self._sites), key=program.sources.__contains__
        ):
            taken.add(name := unlike(self._table_names[key], taken))
            self._table_names[key] = name
        self.behind_ids = {r.name for site in self._sites for r in program.inputs_behind(site.ids)}

    @property
    def lengths_from_two(self) -> set[str]:
        """The lengths for which export vouches. One that must be above 2 counts fields."""
        return {symbol for symbol, length in self.lengths.items() if length.lowest <= 2}

    def served(self, results: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Leaves out the model's results that have no rows."""
        return list(compress(results, self._kept))

    def converted(self, free: Set[str] | None = None) -> Converted:
        """Builds the model. `free` has the symbols of the lengths that each request may choose."""
        with as_model_error():
            return self._converted(self.lengths_from_two if free is None else free)

    def _converted(self, free: Set[str]) -> Converted:
        program = self.program
        renamed: dict[Ref, Ref] = {}
        casts: list[Node] = []
        for jagged in self.jagged:
            names = self.bag_names[jagged.values]
            renamed |= {ref: Ref("input", names[i]) for ref, i in jagged.own_values.items()}
            for ref, index in jagged.own_weights.items():
                renamed[ref] = Ref("weights", names[index])
                # A request's weights are floats, but the model may use them as ids of its weights.
                if not (dtype := program.traced[ref].dtype).is_floating_point:
                    casts.append(
                        Node(
                            f"{ref.name}:whole",
                            "aten._to_copy.default",
                            [renamed[ref]],
                            {"dtype": dtype},
                        )
                    )
                    renamed[ref] = casts[-1].ref

        features: list[Feature] = []
        computed: dict[str, Ref] = {}
        rewritten: dict[Ref, list[Node]] = {}
        for site in self._sites:
            features.append(self._feature(site, renamed, computed, {f.name for f in features}))
            looked_up = Ref("feature", features[-1].name)
            rewritten[site.result] = restoring(site, looked_up, program)
            if not rewritten[site.result]:
                renamed[site.result] = looked_up

        nodes = casts + [
            new.with_refs(lambda ref: renamed.get(ref, ref))
            for node in program.nodes
            for new in rewritten.get(node.ref) or self._count_rows_directly(node)
        ]
        results = [renamed.get(ref, ref) for ref in program.outputs]
        ids = Stage(nodes, computed).pruned()
        dense = Stage(nodes, dict(zip(self._output_names, results, strict=True))).pruned()
        self._check_stages(ids, dense, renamed)

        used = {ref.name for stage in (ids, dense) for ref in stage.reads("input")}
        used |= {name for f in features for name in (f.ids, f.weights, f.bag) if name}
        tables = {s.table.name: program.constants[s.table.name] for s in self._sites}
        manifest = Manifest(
            inputs=tuple(self._inputs(used, free)),
            features=tuple(features),
            tables=tuple(_table_info(self._table_names[key], own) for key, own in tables.items()),
            outputs=tuple(
                Output(name, *self._describe(ref, result, free, "output", name))
                for name, ref, result in zip(
                    self._output_names, program.outputs, self._results, strict=True
                )
            ),
        )
        return self._with_weights(manifest, ids, dense, tables)

    def with_scored_table(self, model: Converted, embeddings: Embeddings | None) -> Converted:
        """If the model ends by scoring a table's rows, makes it read the stored table for that."""
        assert model.graph
        tables = {s.table.name: self.program.constants[s.table.name] for s in self._sites}
        if not (found := scored_table(model.graph.dense, self.program, tables, embeddings)):
            return model
        infos = model.manifest.tables
        if found.table not in tables:
            name = unlike(self._table_names[found.table], [table.name for table in infos])
            self._table_names[found.table], tables[found.table] = (
                name,
                self.program.constants[found.table],
            )
            infos = *infos, _table_info(name, tables[found.table])
        manifest = replace(
            model.manifest, tables=infos, scored_table=self._table_names[found.table]
        )
        return self._with_weights(manifest, model.graph.ids, found.dense, tables, found.data)

    def _with_weights(
        self,
        manifest: Manifest,
        ids: Stage,
        dense: Stage,
        tables: dict[str, torch.Tensor],
        scored: torch.Tensor | None = None,
    ) -> Converted:
        program = self.program
        names = [ref.name for ref in ids.reads("constant") + dense.reads("constant")]
        constants = {n: widened(program.constants[n]) for n in names if n != TABLE_CONSTANT}
        folded = {key for name in (*constants, *tables) for key in program.sources.get(name, ())}
        copied = {self._table_names[key] for key in tables if key in {*constants, *folded}}
        infos = tuple(replace(own, copied_in_graph=own.name in copied) for own in manifest.tables)
        read = {*constants, *tables, *folded}
        # Export gives this name to a tensor that the model's code makes, which is no weight.
        unused = tuple(
            key
            for key, weight in program.constants.items()
            if weight.is_floating_point()
            and key not in read
            and "lifted_tensor_" not in key
            and not (scored is not None and key in program.sources)
        )
        graph = Graph(ids, dense, constants | ({} if scored is None else {TABLE_CONSTANT: scored}))
        weights: dict[str, Matrix] = {self._table_names[key]: own for key, own in tables.items()}
        return Converted(replace(manifest, tables=infos), graph, weights, unused)

    def _name_bags(self, sections: Sequence[Section]) -> dict[Ref, list[str]]:
        lone = [jagged.values for jagged in self.jagged if jagged.features == 1]
        names = {ref: [ref.name.removesuffix("_values")] for ref in lone}
        inputs = [ref.name for ref in self.tensors] + [name for (name,) in names.values()]
        places = [(j, i) for j in self.jagged if j.features > 1 for i in range(j.features)]
        keys: list[Key] = []
        for jagged, index in places:
            tables = self._tables_pooled(jagged, index)
            stem = tables[-1] if tables else jagged.values.name
            keys.append(Key(unlike(stem, [key.default for key in keys]), tables))
        bound = bind(keys, sections, inputs, self._table_names.values())
        for position, (jagged, _) in enumerate(places):
            if position not in bound:
                bound[position] = unlike(keys[position].default, bound.values())
            names.setdefault(jagged.values, []).append(bound[position])
        return names

    def _tables_pooled(self, jagged: Jagged, index: int) -> tuple[str, ...]:
        calls = [node for node in self.program.nodes if jagged.calls.get(node.ref) == index]
        return tuple(name for call in calls if (name := self._table_names.get(call.args[0].name)))

    def _count_rows_directly(self, node: Node) -> list[Node]:
        """Replaces a read of an input's length by the batch size, so the input can be optional."""
        if node.family != "sym_size" or node.args[0] not in self._per_row or node.args[1] != 0:
            return [node]
        per_row, extra = self._per_row[node.args[0]]
        if per_row == 1:
            return [Node(node.name, "operator.add", [ROWS, extra])]
        product = Node(f"{node.name}:bags", "operator.mul", [ROWS, per_row])
        return [product, Node(node.name, "operator.add", [product.ref, extra])]

    def _feature(
        self, site: Site, renamed: dict[Ref, Ref], computed: dict[str, Ref], taken: set[str]
    ) -> Feature:
        table = self._table_names[site.table.name]
        name = unlike(site.bag or (site.ids.name if site.ids.kind == "input" else table), taken)

        def source(ref: Ref, part: str) -> str:
            ref = renamed.get(ref, ref)
            if ref.kind in ("input", "weights"):
                return ref.name + ".weights" * (ref.kind == "weights")
            computed[f"{name}:{part}"] = ref
            return f"{name}:{part}"

        return Feature(
            name,
            table,
            site.pooling,
            ids=source(site.ids, "ids"),
            weights=source(site.weights, "weights") if site.weights else None,
            bag=site.bag,
            padding_id=site.padding_id,
        )

    def _check_stages(self, ids: Stage, dense: Stage, renamed: dict[Ref, Ref]) -> None:
        if ids.reads("feature"):
            node = next(n for n in ids.nodes if any(ref.kind == "feature" for ref in n.reads()))
            raise ModelError(
                "the model computes ids from the result of another lookup, for a table that its "
                f"inputs also index: serve the lookups as two models{self.program.line(node.ref)}"
            )
        bags = {Ref("input", name) for names in self.bag_names.values() for name in names}
        in_bags = bags | {ref for jagged in self.jagged for ref in jagged.inputs}
        read = dense.reads("input", "weights") + [r for r in ids.reads("input") if r not in bags]
        for ref in read:
            if ref in in_bags or ref.kind == "weights":
                raise ModelError(f"the model reads the bag input {ref.name!r} outside its lookup")
            if ref not in self.tensors:
                raise _not_batch_first(f"input {ref.name!r}")
        traced = self.program.traced
        traced = traced | {new: traced[old] for old, new in renamed.items()}
        refuse_unservable(ids.nodes + dense.nodes, traced, self.sizes, self.program.lines)

    def _inputs(self, used: set[str], free: Set[str]) -> Iterator[Input]:
        jagged = {known.values: known for known in self.jagged}
        for ref, example in self.example.items():
            if ref in jagged:
                weighted = jagged[ref].weights is not None
                for name in self.bag_names[ref]:
                    yield Input(name, "bag", weighted=weighted, optional=name not in used)
            elif ref in self.tensors:
                optional = ref.name not in used
                traced = self.program.traced[ref]
                sendable = self.sizes.has_rows_first(traced) and traced.dtype in _DATATYPES
                if optional and not sendable:
                    continue
                datatype, shape = self._describe(ref, example, free, "input", ref.name)
                _, extra = self.free_axes(free).get((ref, 1), ("", 0))
                yield Input(ref.name, "tensor", datatype, shape, optional=optional, longer_by=extra)

    def _find_lengths(self, exported: ExportedProgram) -> dict[str, Length]:
        offsets: dict[str, dict[tuple[Ref, int], int]] = defaultdict(dict)
        seen, tied = {}, set()
        for ref in self.tensors:
            for axis, size in list(enumerate(self.program.traced[ref].shape))[1:]:
                if found := symbol_and_offset(size):
                    name, offset = found
                    offsets[name][ref, axis] = offset
                    seen[name] = self.example[ref].shape[axis] - offset
                else:
                    tied |= set(map(str, self.sizes.free_symbols(size)))
        lengths = {}
        for symbol, span in exported.range_constraints.items():
            if (own := offsets.get(name := str(symbol))) and name not in tied:
                least = min(own.values())
                axes = {place: offset - least for place, offset in own.items()}
                # A manifest can state a surplus only for an input's first size.
                if not any(surplus for (_, axis), surplus in axes.items() if axis > 1):
                    bounds = float(span.lower) + least, float(span.upper) + least
                    lengths[name] = Length(seen[name] + least, *bounds, axes)
        return {name: own for name, own in lengths.items() if not self._is_rows(own)}

    def _is_rows(self, length: Length) -> bool:
        return any(self.sizes.is_rows(self.program.traced[r].shape[a]) for r, a in length.axes)

    def free_axes(self, free: Collection[str]) -> dict[tuple[Ref, int], tuple[str, int]]:
        """Maps each axis that has one of these lengths to its symbol, and to its surplus."""
        return {place: (s, n) for s in free for place, n in self.lengths[s].axes.items()}

    def _describe(
        self, ref: Ref, example: torch.Tensor, free: Set[str], kind: str, name: str
    ) -> tuple[Datatype, RowShape]:
        what = f"{kind} {name!r}"
        traced = self.program.traced[ref]
        if traced.dtype not in _DATATYPES:
            raise ModelError(f"{what} must be a tensor of floats, int32, int64 or bool")
        if not self.sizes.has_rows_first(traced):
            raise _not_batch_first(what, self.program.line(ref))

        axes = self.free_axes(free)
        shortest = {
            str(self.program.traced[r].shape[a]): s for (r, a), (s, n) in axes.items() if not n
        }

        def described(axis: int) -> int | str:
            size = traced.shape[axis]
            if kind == "input" and (ref, axis) in axes:
                return axes[ref, axis][0]
            if not any(str(symbol) in free for symbol in self.sizes.free_symbols(size)):
                return example.shape[axis]
            # An output's size may be computed from a length, and then gets a name of its own.
            return shortest.get(str(size), f"{name}_{axis}")

        return _DATATYPES[traced.dtype], tuple(map(described, range(1, traced.dim())))


def _table_info(name: str, weight: torch.Tensor) -> TableInfo:
    return TableInfo(name, len(weight), weight.shape[1], row_type_of(weight))


def _run_example(exported: ExportedProgram, leaves: list[Any]) -> list[torch.Tensor]:
    try:
        with torch.no_grad():
            return as_function(exported)(pytree.tree_map_only(torch.Tensor, torch.clone, leaves))
    except Exception as error:
        raise ModelError(f"the model fails on its own example: {first_line(error)}") from error


def _name_tables(keys: Collection[str]) -> dict[str, str]:
    """Names each table by its name in a TorchRec collection if unique, else by its module path."""
    paths = {key: key.removesuffix(".weight") for key in keys}
    short = {key: re.sub(r"^(.*\.)?embedding_bags\.", "", path) for key, path in paths.items()}
    counts = Counter(short.values())
    return {key: name if counts[name] == 1 else paths[key] for key, name in short.items()}


def unlike(stem: str, taken: Collection[str]) -> str:
    names = (f"{stem}_{index}" if index > 1 else stem for index in count(1))
    return next(name for name in names if name not in taken)


def _not_batch_first(what: str, line: str = "") -> ModelError:
    return ModelError(
        f"{what} must have the batch first, with one entry for each row: move the batch to axis 0, "
        f"and export with that axis dynamic{line}"
    )
