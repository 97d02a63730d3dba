"""The two things to ask of a model about each row: its outputs, or its best items."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import torch

from embserve import _native
from embserve.catalog.files import Catalog
from embserve.errors import EmbserveError, RequestError
from embserve.experiments.log.format import ARROW_TYPES
from embserve.experiments.scoring.sources.prediction_log import Selection
from embserve.experiments.scoring.text_cells import Knows
from embserve.model.manifest import Input, Output
from embserve.model.preprocessing import Vocabulary
from embserve.model.tensors import Strings, describe
from embserve.runtime.decode.plain_values import as_json
from embserve.runtime.decode.table.cells import Cells
from embserve.runtime.decode.table.fields import Faults, Field, fields_of
from embserve.runtime.decode.table.values import Kind
from embserve.runtime.engine import Engine
from embserve.runtime.loader import Opened
from embserve.runtime.recommend.pipeline import Job
from embserve.runtime.recommend.recommender import no_catalog
from embserve.runtime.tabular import TableRunner, fault_of

_MOST_ROWS, _MOST_CONTEXTS = 16_384, 1024  # In one block.
_MOST_OUTPUT_VALUES = 4 << 20
_FREE_SIZE = 128  # A guess, which only sets the size of a block.


class Question(Protocol):
    """Any thread may ask a question."""

    fields: dict[str, Field]
    knows: dict[str, Knows]  # For the fields that have a vocabulary, or hold keys of items.
    key: str | None  # The field that names a row's item, from which the catalog fills inputs.
    selection: Selection
    results: pa.Schema
    most_rows: int

    def answer(
        self, given: Mapping[Field, Cells], count: int, faults: Faults, *, go_on: bool
    ) -> list[pa.Array]:
        """Returns the `results`, which are null for a row in `faults`. It adds refused rows there.

        Unless `go_on` is set, the rows after the first bad one may have no result either.
        """


class Outputs:
    """Answers each row as `:predict` does."""

    def __init__(self, opened: Opened, logged_as: str) -> None:
        catalog, self._outputs = opened.recommender.catalog, opened.engine.manifest.outputs
        self._runner = TableRunner(opened.engine, catalog.layout if catalog else None)
        self.fields, self.key = self._runner.fields, self._runner.key
        self.knows = _vocabularies([opened.engine])
        if catalog and not self.fields[catalog.layout.key].spec:
            self.knows[catalog.layout.key] = partial(_in_catalog, catalog)
        self.selection = Selection(logged_as, self.key or "item")
        self.results = pa.schema({output.name: _type_of(output) for output in self._outputs})
        shapes = [_row_shape(output) for output in self._outputs]
        values = sum(prod(n if isinstance(n, int) else _FREE_SIZE for n in own) for own in shapes)
        self.most_rows = max(1, min(_MOST_ROWS, _MOST_OUTPUT_VALUES // max(values, 1)))

    def answer(
        self, given: Mapping[Field, Cells], count: int, faults: Faults, *, go_on: bool
    ) -> list[pa.Array]:
        answers = self._runner.run(given, count, faults, go_on=go_on)
        if not answers:
            return [pa.nulls(count, own.type) for own in self.results]
        rows = np.concatenate([answer.rows for answer in answers])
        places = np.full(count, -1)
        places[rows] = np.arange(len(rows))
        order = pa.array(places, mask=places < 0)
        return [
            pa.concat_arrays([_cells(a.outputs[out.name], out) for a in answers]).take(order)
            for out in self._outputs
        ]


class BestItems:
    """Takes each row as the context of a `:recommend` request."""

    def __init__(self, opened: Opened, logged_as: str, top_k: int) -> None:
        self._recommender, self._top_k = opened.recommender, top_k
        self._manifest = opened.engine.manifest
        if not (corpus := self._recommender.corpus):
            raise no_catalog(opened.engine.name)
        query, ranker = self._recommender.stages.query, self._recommender.stages.ranker
        if top_k > (most := opened.engine.executor.limits.max_rows):
            raise EmbserveError(f"--recommend takes at most {most}")
        layout = corpus.catalog.layout
        ranked = fields_of(ranker.manifest.inputs if ranker else (), layout)
        ranked = {
            name: own for name, own in ranked.items() if own.spec and own.spec.name != layout.key
        }
        self._exclude = Field("exclude", Kind.KEY, Input("exclude", "bag", optional=True))
        asked = fields_of(query.manifest.inputs if query else (), None)
        self.fields = {"exclude": self._exclude} | ranked | asked
        self.knows: dict[str, Knows] = {"exclude": partial(_in_catalog, corpus.catalog)}
        self.knows |= _vocabularies(stage for stage in (ranker, query) if stage)
        of_items = [name for name, own in self.fields.items() if own.in_catalog]
        of_items += [f"{name}.weights" for name in of_items]
        self.key: str | None = None
        self.selection = Selection(logged_as, contexts=True, of_items=of_items)
        is_text = any(own.name == layout.key and own.kind == "text" for own in layout.columns)
        keys = pa.list_(pa.string() if is_text else pa.int64())
        self.results = pa.schema({"items": keys, "scores": pa.list_(pa.float32())})
        self.most_rows = max(1, min(_MOST_CONTEXTS, 64 * _MOST_CONTEXTS // top_k))

    def answer(
        self, given: Mapping[Field, Cells], count: int, faults: Faults, *, go_on: bool
    ) -> list[pa.Array]:
        contexts = {field: cells.to_python() for field, cells in given.items()}
        excluded = given[self._exclude].lists.to_pylist() if self._exclude in given else None
        contexts.pop(self._exclude, None)
        found: list[list[dict[str, Any]] | None] = [None] * count
        rows, step = [row for row in range(count) if row not in faults], self._recommender.most_jobs
        for first in range(0, len(rows), step):
            if faults and not go_on and min(faults) < rows[first]:
                break
            jobs: dict[int, Job] = {}
            for row in rows[first : first + step]:
                context = {field.name: values[row] for field, values in contexts.items()}
                body = {
                    "context": context,
                    "top_k": self._top_k,
                    "exclude": excluded and excluded[row],
                }
                with self._noting(faults, row):
                    jobs[row] = self._recommender.decode(None, as_json(body))
            self._recommender.run(list(jobs.values()))
            for row, job in jobs.items():
                with self._noting(faults, row):
                    found[row] = job.items()
        return [
            pa.array([items and [own[key] for own in items] for items in found], result.type)
            for key, result in zip(("item", "score"), self.results, strict=True)
        ]

    @contextmanager
    def _noting(self, faults: Faults, row: int) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            if not error.may_be_inputs_fault:
                raise
            faults[row] = fault_of(error, self._manifest)


def _row_shape(output: Output) -> tuple[int | str, ...]:
    """An output without a shape is an unpooled feature's vectors. One value needs no list."""
    return (
        ("ids", "width") if output.shape is None else () if output.shape == (1,) else output.shape
    )


def _type_of(output: Output) -> pa.DataType:
    kind = ARROW_TYPES[output.datatype]
    for _ in _row_shape(output):
        kind = pa.list_(kind)
    return kind


def _cells(tensor: torch.Tensor, output: Output) -> pa.Array:
    depth = len(_row_shape(output))
    shape = (tensor[:, None] if tensor.ndim == depth else tensor).shape[: depth + 1]
    cells = pa.array(tensor.numpy().reshape(-1))
    for axis in range(depth, 0, -1):
        offsets = np.arange(prod(shape[:axis]) + 1, dtype=np.int32) * shape[axis]
        cells = pa.ListArray.from_arrays(offsets, cells)
    return cells


def _vocabularies(engines: Iterable[Engine]) -> dict[str, Knows]:
    return {
        spec.name: partial(_in_vocabulary, engine.parts.vocabularies[spec.raw.file])
        for engine in engines
        for spec in engine.manifest.inputs
        if isinstance(spec.raw, Vocabulary)
    }


def _in_vocabulary(vocabulary: _native.IdMapping, texts: Sequence[str]) -> Sequence[bool]:
    values, ids = Strings((len(texts),), map(str.encode, texts)), np.empty(len(texts), np.int64)
    _native.map_ids(vocabulary, describe({"values": values})[0], ids.ctypes.data)
    return [row >= 0 for row in ids.tolist()]


def _in_catalog(catalog: Catalog, texts: Sequence[str]) -> Sequence[bool]:
    return [catalog.native.find(text) >= 0 for text in texts]
