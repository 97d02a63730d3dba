"""A model as the Open Inference Protocol and Triton's extensions describe one."""

import json
import shlex
from typing import Any
from urllib.parse import quote

import numpy as np

from embserve.http.schemas import ModelMetadata, TensorMetadata
from embserve.model.engine import Engine
from embserve.model.examples import example_row, raw_examples
from embserve.model.manifest import Manifest, RowShape

PLATFORM = "embserve"


def metadata(engine: Engine) -> ModelMetadata:
    return ModelMetadata(
        name=engine.name,
        versions=[engine.version],
        platform=PLATFORM,
        inputs=[tensor for tensor, _ in inputs(engine.manifest)],
        outputs=outputs(engine.manifest),
    )


def config(engine: Engine) -> dict[str, Any]:
    def entry(tensor: TensorMetadata) -> dict[str, Any]:
        kind = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        return {"name": tensor.name, "data_type": f"TYPE_{kind}", "dims": tensor.shape}

    return {
        "name": engine.name,
        "platform": PLATFORM,
        # Flat ids and their lengths share no first axis, so to Triton's tools nothing is batched.
        "max_batch_size": 0,
        "input": [entry(tensor) | {"optional": spare} for tensor, spare in inputs(engine.manifest)],
        "output": [entry(tensor) for tensor in outputs(engine.manifest)],
    }


def statistics(engine: Engine) -> dict[str, Any]:
    totals = engine.stats.totals()
    answered = totals.requests_by_status.get(200, 0)
    stages = totals.stage_seconds

    def spent(*names: str) -> dict[str, int]:
        return {"count": answered, "ns": round(sum(stages[name].sum for name in names) * 1e9)}

    return {
        "name": engine.name,
        "version": engine.version,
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


def inputs(manifest: Manifest) -> list[tuple[TensorMetadata, bool]]:
    """Each input's usual form, and whether a request may leave it out."""
    listed = []
    for spec in manifest.inputs:
        shape = _shape(spec.shape)
        parts = [(spec.name, spec.sent_as, spec.optional or spec.default is not None)]
        if spec.kind == "bag":
            parts.append((f"{spec.name}.lengths", "INT64", True))
        if spec.weighted:
            parts.append((f"{spec.name}.weights", "FP32", True))
        for name, datatype, optional in parts:
            tensor = TensorMetadata(name=name, datatype=datatype, shape=shape)
            counts = [manifest.table_of(f).rows for f in manifest.features if f.ids == name]
            if spec.raw and name == spec.name:
                tensor.parameters = {"examples": raw_examples(spec)}
            elif counts:
                tensor.parameters = {"id_count": min(counts)}
            listed.append((tensor, optional))
    return listed


def outputs(manifest: Manifest) -> list[TensorMetadata]:
    dims = {feature.name: manifest.table_of(feature).dim for feature in manifest.features}
    return [
        TensorMetadata(
            name=output.name,
            datatype=output.datatype,
            shape=_shape((dims[output.name],) if output.shape is None else output.shape),
        )
        for output in manifest.outputs
    ]


def example_body(manifest: Manifest) -> dict[str, Any]:
    datatypes = {tensor.name: tensor.datatype for tensor, _ in inputs(manifest)}
    arrays = {name: np.array([value], object) for name, value in example_row(manifest).items()}
    return {
        "inputs": [
            {"name": name, "datatype": datatypes[name], "shape": a.shape, "data": [*a.flat]}
            for name, a in arrays.items()
        ]
    }


def example_instances(manifest: Manifest) -> dict[str, Any]:
    return {"instances": [example_row(manifest)]}


def curl_line(server: str, name: str, manifest: Manifest) -> str:
    body = json.dumps(example_instances(manifest), ensure_ascii=False)
    return shlex.join(["curl", f"{server}/v1/models/{quote(name)}:predict", "-d", body])


def _shape(row: RowShape | None) -> list[int]:
    return [-1, *(size if isinstance(size, int) else -1 for size in row or ())]
