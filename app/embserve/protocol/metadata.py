"""Describes a model in the formats of the Open Inference Protocol and of Triton's extensions."""

import json
import shlex
from collections.abc import Collection
from typing import Any
from urllib.parse import quote

import numpy as np
from pydantic import BaseModel, Field

from embserve import _native
from embserve.model.manifest import Manifest
from embserve.model.preprocessing import Vocabulary
from embserve.model.sample_requests import example_row, raw_examples
from embserve.protocol import signature
from embserve.protocol.signature import TensorForm

PLATFORM = "embserve"


class TensorMetadata(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    parameters: dict[str, Any] | None = Field(
        None,
        description="Which values are valid: ids below `id_count`, raw values like `examples`, or "
        "the entries of a `vocabulary`, which only the admin token is shown examples of. An input "
        "with `longer_by` is that much longer than the sequence that it runs beside. "
        "`ids_per_row` gives the fewest and the most ids that a bag's row may hold, and "
        "`as_long_as` names another bag that must have as many ids in each row.",
    )


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    context: list[TensorMetadata] | None = Field(
        None, description="What `:recommend` takes in its `context`, if the model has items."
    )
    composed: bool | None = Field(
        None,
        description="True if `embserve compose` wrote the model, to be called by `:recommend`.",
    )


def model_metadata(
    name: str,
    manifest: Manifest,
    versions: list[str],
    quoted: bool,
    columns: Collection[str] | None = None,
) -> ModelMetadata:
    """The result includes vocabulary entries, which may be users' ids, only if `quoted` is true.

    `columns` are those of the model's catalog, if it has items.
    """
    context = [
        TensorMetadata(**vars(tensor), parameters=_parameters(stage, tensor.name, quoted))
        for own, stage in context_inputs(manifest, columns or ()).items()
        for tensor in signature.inputs(stage)
        if tensor.name in (own, f"{own}.lengths", f"{own}.weights")
    ]
    return ModelMetadata(
        name=name,
        versions=versions,
        platform=PLATFORM,
        inputs=[
            TensorMetadata(**vars(tensor), parameters=_parameters(manifest, tensor.name, quoted))
            for tensor in signature.inputs(manifest)
        ],
        outputs=[TensorMetadata(**vars(tensor)) for tensor in signature.outputs(manifest)],
        context=None if columns is None else context,
        composed=True if manifest.composition else None,
    )


def model_config(name: str, manifest: Manifest) -> dict[str, Any]:
    def entry(tensor: TensorForm) -> dict[str, Any]:
        kind = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{kind}", "dims": tensor.shape}

    return {
        "name": name,
        "platform": PLATFORM,
        # To Triton, 0 means no batch axis. Flat ids and their lengths have no common first axis.
        "max_batch_size": 0,
        "input": [entry(t) | {"optional": t.optional} for t in signature.inputs(manifest)],
        "output": [entry(tensor) for tensor in signature.outputs(manifest)],
    }


def model_statistics(stats: _native.ModelStats) -> dict[str, Any]:
    totals = stats.totals()
    answered = sum(totals.stage_seconds["total"].counts)  # Only answered requests are timed.
    stages = totals.stage_seconds

    def spent(*names: str) -> dict[str, int]:
        return {"count": answered, "ns": round(sum(stages[name].sum for name in names) * 1e9)}

    return {
        "name": stats.model,
        "version": stats.version,
        "last_inference": totals.last_answer_ns // 1_000_000,
        "inference_count": totals.rows_answered,
        "execution_count": sum(totals.batch_rows.counts),
        "inference_stats": {
            "success": spent("total"),
            "fail": {
                "count": sum(totals.requests_by_status.values()) - answered,
                "ns": totals.failed_ns,
            },
            "queue": spent("queue"),
            "compute_input": spent("decode", "merge"),
            "compute_infer": spent("lookup", "dense"),
            "compute_output": spent("encode"),
            "cache_hit": {"count": 0, "ns": 0},
            "cache_miss": {"count": 0, "ns": 0},
        },
        "batch_stats": [],
    }


def _parameters(manifest: Manifest, name: str, quoted: bool) -> dict[str, Any] | None:
    parameters = _valid_values(manifest, name, quoted)
    for spec in (spec for spec in manifest.inputs if spec.name == name):
        parameters |= {
            key: own
            for key in ("longer_by", "ids_per_row", "as_long_as")
            if (own := getattr(spec, key))
        }
    return parameters or None


def _valid_values(manifest: Manifest, name: str, quoted: bool) -> dict[str, Any]:
    if spec := next((spec for spec in manifest.inputs if spec.name == name and spec.raw), None):
        is_hidden = isinstance(spec.raw, Vocabulary) and not quoted
        return {"vocabulary": True} if is_hidden else {"examples": raw_examples(spec)}
    return {"id_count": count} if (count := manifest.id_count(name)) else {}


def example_body(manifest: Manifest, quoted: bool) -> dict[str, Any]:
    datatypes = {tensor.name: tensor.datatype for tensor in signature.inputs(manifest)}
    row = example_row(manifest, quoted)
    arrays = {name: np.array([value], object) for name, value in row.items()}
    return {
        "inputs": [
            {"name": name, "datatype": datatypes[name], "shape": a.shape, "data": [*a.flat]}
            for name, a in arrays.items()
        ]
    }


def example_instances(manifest: Manifest, quoted: bool) -> dict[str, Any]:
    return {"instances": [example_row(manifest, quoted)]}


def context_inputs(manifest: Manifest, columns: Collection[str]) -> dict[str, Manifest]:
    """Maps each input that a `:recommend` request may have to send to a stage that takes it."""
    ranker = (
        [] if manifest.query_stage == "" else [o.name for o in manifest.inputs if not o.optional]
    )
    stages = {name: manifest for name in ranker if name not in columns}
    if manifest.query_stage is not None:
        query = manifest.stages[manifest.query_stage]
        stages |= {spec.name: query for spec in query.inputs if not spec.optional}
    return stages


def example_context(manifest: Manifest, columns: Collection[str], quoted: bool) -> dict[str, Any]:
    stages = context_inputs(manifest, columns or ["item"])
    return {name: example_row(stage, quoted)[name] for name, stage in stages.items()}


def curl_line(server: str, name: str, manifest: Manifest, recommend: Any = None) -> str:
    """Returns a `:predict` command, or a `:recommend` one if `recommend` holds its body."""
    body = json.dumps(recommend or example_instances(manifest, quoted=True), ensure_ascii=False)
    route = "recommend" if recommend else "predict"
    return shlex.join(["curl", f"{server}/v1/models/{quote(name)}:{route}", "-d", body])
