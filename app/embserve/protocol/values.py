"""Says which raw values a model's inputs take, and draws random samples of them for load tests."""

from collections.abc import Collection
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from embserve import _native
from embserve.model.manifest import Input, Manifest
from embserve.model.preprocessing import Buckets, Modulus, Vocabulary
from embserve.protocol.metadata import context_inputs

# The two lists of the metadata that describe what a request sends.
Listing = Literal["inputs", "context"]


class Domain(BaseModel):
    kind: Literal["vocabulary", "hash", "modulus", "hex", "buckets"]
    count: int = Field(description="The entries at import, or else the rows that values map to.")
    boundaries: list[float] | None = None
    names_items: bool = Field(description="Whether the input's values are the keys of items.")


class Domains(BaseModel):
    inputs: dict[str, Domain]
    context: dict[str, Domain]
    items: int | None = Field(description="The number of items, if the model has any.")
    key: str | None = Field(description="The name under which a row sends its item's key.")


class Sample(BaseModel):
    total: int = Field(description="How many values the sample was drawn from.")
    values: list[str] = Field(description="Distinct values in random order, all of them as text.")


def raw_inputs(
    manifest: Manifest, listing: Listing, columns: Collection[str] = ()
) -> dict[str, tuple[str, Input]]:
    """Maps the name of each input that takes raw values to its stage's prefix and its spec."""
    takers = context_inputs(manifest, columns) if listing == "context" else {}
    return {
        spec.name: (prefix, spec)
        for prefix, stage in manifest.stages.items()
        for spec in stage.inputs
        if spec.raw and (takers.get(spec.name) if listing == "context" else manifest) is stage
    }


def domains(
    manifest: Manifest,
    items: int | None = None,
    key: str | None = None,
    columns: Collection[str] = (),
    naming: Collection[Input] = (),
) -> Domains:
    """`key` is the catalog's key column, and `naming` the inputs that name a searched table's rows.

    An input also names items if it has the same vocabulary as the key, as a history often does.
    """
    keyed = [
        spec for stage in manifest.stages.values() for spec in stage.inputs if spec.name == key
    ]
    listed = {(r.entries, r.examples) for own in keyed if isinstance(r := own.raw, Vocabulary)}

    def domain(spec: Input) -> Domain:
        raw, named = spec.raw, spec.name == key or spec in naming
        assert raw
        match raw:
            case Vocabulary():
                named |= (raw.entries, raw.examples) in listed
                return Domain(kind=raw.kind, count=raw.entries, names_items=named)
            case Buckets():
                bounds = list(raw.boundaries)
                return Domain(kind=raw.kind, count=raw.size, boundaries=bounds, names_items=False)
            case Modulus(parse="hex"):
                return Domain(kind="hex", count=raw.size, names_items=named)
        return Domain(kind=raw.kind, count=raw.size, names_items=named)

    def listing(name: Listing) -> dict[str, Domain]:
        found = raw_inputs(manifest, name, columns)
        return {own: domain(spec) for own, (_, spec) in found.items()}

    context = {} if items is None else listing("context")
    return Domains(inputs=listing("inputs"), context=context, items=items, key=key)


def sample_entries(vocabulary: _native.IdMapping, count: int, seed: int) -> Sample:
    text, lengths, _ = vocabulary.entries()
    return Sample(
        total=len(lengths), values=texts_at(text, lengths, choose(len(lengths), count, seed))
    )


def choose(total: int, count: int, seed: int) -> NDArray[np.int64]:
    """Returns up to `count` distinct positions below `total`, in random order."""
    return np.random.default_rng(seed).choice(total, min(count, total), replace=False)


def texts_at(text: NDArray[np.uint8], lengths: NDArray[np.int32], at: NDArray[Any]) -> list[str]:
    """Returns the texts at these positions, of those that are concatenated in `text`."""
    ends, joined = lengths.cumsum(dtype=np.int64)[at], text.data
    spans = zip((ends - lengths[at]).tolist(), ends.tolist(), strict=True)
    return [str(joined[start:end], "utf-8", "replace") for start, end in spans]
