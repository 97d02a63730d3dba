"""The ways in which Triton and mosec can run a model, each on one thread."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

# An engine maps dense [rows, n] and ids [rows, sum of lengths] to probabilities [rows, 1].
Engine = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Spec:
    folder: Path
    tables: str
    rows: int
    dim: int
    dense: int
    lengths: list[int]
    top_k: int | None

    @staticmethod
    def read(folder: Path) -> "Spec":
        return Spec(folder, **json.loads((folder / "spec.json").read_text()))

    def table(self) -> np.ndarray:
        """Returns all the tables, concatenated into one matrix."""
        return np.fromfile(self.tables, np.float32).reshape(-1, self.dim)


def whole_in_onnx_runtime(spec: Spec) -> Engine:
    run, table = _session(spec.folder / "whole.onnx"), spec.table()
    return lambda dense, ids: run(None, {"dense": dense, "ids": ids, "table": table})[0]


def embedding_bag_and_onnx_runtime(spec: Spec) -> Engine:
    """Uses one `embedding_bag`, which beats FBGEMM on fp32 at every shape of `loadtest.lookup`."""
    import torch

    torch.set_num_threads(1)
    run, table = _session(spec.folder / "dense.onnx"), torch.from_numpy(spec.table())
    features = len(spec.lengths)
    starts = np.repeat(np.arange(features, dtype=np.int32) * spec.rows, spec.lengths)

    @cache
    def offsets(rows: int) -> torch.Tensor:
        return torch.tensor([0, *spec.lengths * rows]).cumsum(0)[:-1].int()

    def engine(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        flat = torch.from_numpy((ids + starts).ravel())
        pooled = torch.embedding_bag(table, flat, offsets(len(ids)))[0].numpy()
        return run(None, {"dense": dense, "pooled": pooled.reshape(-1, features, spec.dim)})[0]

    return engine


ENGINES = {"onnx": whole_in_onnx_runtime, "embedding_bag+onnx": embedding_bag_and_onnx_runtime}


def answer(
    engine: Engine, spec: Spec, requests: Sequence[tuple[np.ndarray, np.ndarray]]
) -> list[dict[str, np.ndarray]]:
    """Runs the requests as one batch, and returns each request's outputs."""
    if len(requests) == 1:
        return [outputs(engine(*requests[0]), spec.top_k)]
    merged = engine(*map(np.concatenate, zip(*requests, strict=True)))
    answers, start = [], 0
    for dense, _ in requests:
        answers.append(outputs(merged[start : start + len(dense)], spec.top_k))
        start += len(dense)
    return answers


def outputs(probability: np.ndarray, top_k: int | None) -> dict[str, np.ndarray]:
    if not top_k:
        return {"probability": probability}
    index = np.argsort(-probability[:, 0])[:top_k, None]
    return {"probability": probability[index[:, 0]], "index": index}


def _session(path: Path) -> Callable[..., list[np.ndarray]]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run
