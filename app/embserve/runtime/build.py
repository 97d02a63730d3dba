"""Builds an engine from a version's parts, and tests it before it takes traffic."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial

import torch

from embserve import _native
from embserve.compiler.dense.precision import DenseDtype, Precision, usable_dense_dtype
from embserve.compiler.index_origins import indexed_by_weights
from embserve.errors import ModelError, RequestError
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.sample_requests import sample_request
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.drift import Request
from embserve.runtime.engine import Engine
from embserve.runtime.executor import Executor
from embserve.runtime.health import Health, Probe
from embserve.runtime.int8 import switch_to_int8
from embserve.runtime.runners.cpu import CpuRunner
from embserve.runtime.runners.cuda.runner import CudaRunner
from embserve.runtime.tolerance import require_close

_CHECK_ROWS = 5
_HEALTH_PROBES = 4
_DEFAULT_LIMITS = Limits()
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Compute:
    """Where and how a version's batches run."""

    device: torch.device = _CPU
    threads: int = 1
    workers: int = 1  # How many batches may run at once.
    dense_dtype: DenseDtype = "fp32"


def build_engine(
    parts: Parts,
    name: str,
    version: str,
    compute: Compute = Compute(),
    limits: Limits = _DEFAULT_LIMITS,
    on_gpu: Set[str] = frozenset(),
    check: Callable[[Engine], Sequence[Request]] = lambda _: (),
) -> Engine:
    """Returns a warmed-up engine, with the tables named in `on_gpu` copied to the GPU.

    `check` may run its own requests on the engine, and returns those on which to measure int8's
    drift. Those requests and the warm-up don't count in the statistics, and the configured limits
    on a request's size don't apply to them.
    """
    usable = usable_dense_dtype(compute.dense_dtype, compute.device)
    # An int8 version is first checked in fp32, so that its drift can't hide a damaged file.
    dense_dtype: DenseDtype = "fp32" if usable == "int8" else usable
    health = Health(name, parts.remote)
    runner = CpuRunner(parts, compute.threads, Precision(dense_dtype))
    own_indexing = indexed_by_weights(parts.graph.dense) if parts.graph else frozenset()
    engine = Engine(
        name=name,
        version=version,
        parts=parts,
        device=compute.device,
        dense_dtype=dense_dtype,
        decoder=Decoder(parts, name, version, _DEFAULT_LIMITS),
        executor=Executor(name, version, runner, limits, health, own_indexing),
        health=health,
    )
    sample = _warm_up(engine, _CHECK_ROWS)
    probes = (_warm_up(engine, 1, seed) for seed in range(_HEALTH_PROBES))
    health.probes = [probe for probe in probes if probe]
    if compute.device.type == "cuda":
        if not (sample and health.probes):
            raise ModelError("no made-up input suits the model, so the GPU can't be checked")
        expected = _answer(engine, sample)
        moved = {table: parts.tables[table].to(compute.device) for table in on_gpu}
        placed = replace(parts, tables=parts.tables | moved)
        cuda = CudaRunner(placed, compute.device, compute.threads)
        cuda.prepare(partial(_batch_of, engine, health.probes[0]), limits, compute.workers)
        engine.executor.runner = cuda
        engine.parts = placed
        require_close(expected, _answer(engine, sample), "on the GPU, against the CPU")
    cases = check(engine)
    if usable == "int8":
        switch_to_int8(engine, cases)
    return replace(engine, decoder=Decoder(parts, name, version, limits))


def build_view(engine: Engine, parts: Parts, compute: Compute) -> Engine:
    """Returns an engine for a part of another's graph. They share tables and statistics."""
    health = Health(engine.name, parts.remote)
    health.probes = engine.health.probes
    runner: CpuRunner | CudaRunner
    if isinstance(whole := engine.executor.runner, CpuRunner):
        runner = CpuRunner(parts, compute.threads, whole.precision)
    else:
        runner = CudaRunner(parts, compute.device, compute.threads)
    view = replace(
        engine,
        parts=parts,
        decoder=Decoder(parts, engine.name, engine.version, _DEFAULT_LIMITS),
        executor=replace(engine.executor, runner=runner, health=health),
        health=health,
    )
    if isinstance(runner, CudaRunner):
        sample = partial(_batch_of, view, health.probes[0])
        runner.prepare(sample, engine.executor.limits, compute.workers)
    _warm_up(view, 1)
    return replace(view, decoder=engine.decoder.renewed(parts))


def _warm_up(engine: Engine, rows: int, seed: int = 0) -> Probe | None:
    """Returns a sample request that the model answered, or None if it refused every sample."""
    for filler in 1, 0:
        sample = sample_request(engine.manifest, rows, filler=filler, seed=seed)
        try:
            engine.infer(sample)
        except RequestError as error:
            if error.is_servers_fault:
                raise ModelError(str(error)) from error
        else:
            return sample
    return None


def _answer(engine: Engine, sample: Probe) -> dict[str, torch.Tensor]:
    try:
        return engine.infer(sample)
    except RequestError as error:
        raise ModelError(f"a test batch was refused: {error}") from error


def _batch_of(engine: Engine, request: Probe) -> _native.Batch:
    queue = engine.executor.new_queue()
    queue.push(engine.decoder.accept(request), 0)
    batch = queue.take()
    assert batch
    return batch
