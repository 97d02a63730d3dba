"""A model as the Open Inference Protocol and Triton's extensions describe one."""

import json
import shlex
from typing import Any

from embserve.http.schemas import ModelMetadata, TensorMetadata
from embserve.model.engine import Engine
from embserve.model.manifest import Manifest, RowShape
from embserve.model.samples import sample_request
from embserve.model.tensors import DATATYPES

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
        return {"name": tensor.name, "data_type": f"TYPE_{tensor.datatype}", "dims": tensor.shape}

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
        parts = [(spec.name, spec.datatype, spec.optional)]
        if spec.kind == "bag":
            parts.append((f"{spec.name}.lengths", "INT64", True))
        if spec.weighted:
            parts.append((f"{spec.name}.weights", "FP32", True))
        for name, datatype, optional in parts:
            listed.append((TensorMetadata(name=name, datatype=datatype, shape=shape), optional))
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
    return {
        "inputs": [
            {
                "name": name,
                "datatype": DATATYPES[tensor.dtype],
                "shape": list(tensor.shape),
                "data": [
                    round(x, 2) if isinstance(x, float) else x for x in tensor.flatten().tolist()
                ],
            }
            for name, tensor in sample_request(manifest, rows=1, length=1).items()
        ]
    }


def curl_line(url: str, manifest: Manifest) -> str:
    body = json.dumps(example_body(manifest), separators=(",", ":"))
    return shlex.join(["curl", url, "-d", body])


def _shape(row: RowShape | None) -> list[int]:
    return [-1, *(size if isinstance(size, int) else -1 for size in row or ())]
