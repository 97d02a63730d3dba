"""A loaded model version, as the server and `Model.infer` both use it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from embserve import _native
from embserve.compiler.dense.precision import DenseDtype, usable_dense_dtype
from embserve.compiler.index_origins import indexed_by_weights
from embserve.compiler.interpreter import BadIndexError
from embserve.compiler.sample_values import sample_request
from embserve.errors import ModelError, RequestError, failure_of, first_line
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.model.remote import Distribute
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.runners.base import Runner
from embserve.runtime.runners.cpu import CpuRunner
from embserve.runtime.runners.cuda import CudaRunner
from embserve.runtime.tolerance import require_close
from embserve.telemetry.failures import FailureLog
from embserve.telemetry.quality import QualityMetrics

_failures = FailureLog("embserve.model")
_CHECK_ROWS = 5
_HEALTH_PROBES = 4


@dataclass(frozen=True)
class Options:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    threads: int = 1
    workers: int = 1
    lone_cpu: bool = False
    dense_dtype: DenseDtype = "fp32"
    limits: Limits = field(default_factory=Limits)
    map_tables: bool = False
    gpu_table_bytes: int | None = None
    quality_window_seconds: float = 3600
    distribute: Distribute | None = None


class Engine:
    """Any thread may call anything. Whoever writes to `tables` must first pause every queue."""

    def __init__(
        self,
        parts: Parts,
        name: str,
        version: str,
        options: Options,
        on_gpu: frozenset[str],
        check: Callable[["Engine"], None] = lambda _: None,
    ) -> None:
        """Copies the tables named in `on_gpu` to the device; the rest stay where they are.

        `check` may run requests of its own on the finished engine, which count as warming up.
        """
        self.name, self.version, self.options = name, version, options
        self.manifest, self.tables = parts.manifest, parts.tables
        self.remote = parts.remote
        # Set by a failed batch. `check_health` then finds whether the model itself has failed.
        self.suspect = False
        self._failure = ""
        self._own_indexing = indexed_by_weights(parts.graph.dense) if parts.graph else frozenset()
        places = dict.fromkeys(on_gpu, str(options.device))
        places |= dict.fromkeys(parts.remote.names if parts.remote else (), "shards")
        self.table_devices = [places.get(table.name, "cpu") for table in self.manifest.tables]
        self.quality = QualityMetrics(options.quality_window_seconds)
        self.dense_dtype = usable_dense_dtype(options.dense_dtype, options.device)
        on_cpu = CpuRunner(parts, options.threads, self.dense_dtype)
        self._runner: Runner = on_cpu
        # The rows and ids of a batch that is sure to end soon. A mapped page might come from disk.
        may_wait = options.map_tables or options.device.type != "cpu"
        self.brief_work = (0, 0) if may_wait else on_cpu.brief_work

        # Warming up is not traffic: it has its own counts, and isn't held to the users' limits.
        self._build_request_checks(parts, Limits())
        sample, self._one_row = self._warm_up(_CHECK_ROWS), self._warm_up(1)
        others = (self._warm_up(1, seed) for seed in range(1, _HEALTH_PROBES))
        self._probes = [probe for probe in (self._one_row, *others) if probe]
        if options.device.type == "cuda":
            if not sample:
                raise ModelError("no made-up input suits the model, so the GPU can't be checked")
            expected = self._try(sample)
            self._move_to_gpu(parts, on_gpu)
            require_close(expected, self._try(sample), "on the GPU, against the CPU")
        check(self)
        self._build_request_checks(parts, options.limits)

    @property
    def failure(self) -> str:
        return (self.remote.problem if self.remote else "") or self._failure

    def new_queue(self) -> _native.Queue:
        limits = self.options.limits
        return _native.Queue(
            limits.max_batch_rows, limits.max_batch_ids, limits.max_queue_rows, limits.max_queue_ids
        )

    def run(self, batch: _native.Batch) -> list[int]:
        """Ends the batch whatever happens, and returns the tickets of the requests that ended."""
        try:
            return self._runner.run(batch)
        except Exception as error:
            if batch.piece_count == 1:
                refusal = self._explain(error)
                return batch.fail(str(refusal), refusal.status)
        # So that only the request at fault fails.
        return [ticket for i in range(batch.piece_count) for ticket in self.run(batch.piece(i))]

    def run_here(self, call: _native.Call) -> dict[str, torch.Tensor]:
        """Runs one request on this thread, in pieces if need be."""
        if call.rows:
            queue = self.new_queue()
            queue.push(call, 0)
            while (batch := queue.take(False)) and not self.run(batch):
                pass
        outputs = zip(self.manifest.outputs, call.take_outputs(), strict=True)
        self.count_labels(call)
        return {output.name: torch.from_numpy(array) for output, array in outputs}

    def check_health(self) -> None:
        """Runs requests that passed at load, so that no caller's own input can fail readiness.

        One that still passes is enough, since a few bad rows don't make a broken model.
        """
        failure = ""
        for probe in self._probes:
            try:
                self.run_here(self.accept(probe))
                failure = ""
            except Exception as error:
                # The server's limits may be too tight even for one row, which is no failure.
                is_too_large = isinstance(error, RequestError) and error.status == 413
                failure = "" if is_too_large else first_line(error)
            if not failure:
                break
        if failure and not failure.startswith(f"model {self.name!r}"):
            failure = f"model {self.name!r} fails on a request that it answered at load: {failure}"
        self._failure, self.suspect = failure, bool(failure)

    def count_labels(self, call: _native.Call) -> None:
        """Call it once the outputs are taken. Dropped labels may come again as feedback."""
        if labelled := call.labelled_scores():
            scores, labels, weights = labelled
            if self.quality.update(scores, labels, weights or None):
                call.mark_labelled()

    def _explain(self, error: Exception) -> RequestError:
        """The refusal for a request that has failed by itself."""
        self.suspect, problem = True, first_line(error)
        if (
            isinstance(error, BadIndexError)
            and error.node not in self._own_indexing
            and not self._failure
        ):
            return RequestError(f"an input is too long or too large for what it indexes: {problem}")
        refusal = failure_of(error, f"model {self.name!r} failed: {problem}")
        _failures.write("a batch failed", refusal, error, model=self.name, version=self.version)
        return refusal

    def _build_request_checks(self, parts: Parts, limits: Limits) -> None:
        """With new statistics, which the schema counts into."""
        tables = [table.name for table in self.manifest.tables]
        self.stats = _native.ModelStats(self.name, self.version, tables)
        decoder = Decoder(parts, limits, self.stats)
        self.decode, self.accept = decoder.decode, decoder.accept

    def _warm_up(self, rows: int, seed: int = 0) -> dict[str, torch.Tensor] | None:
        """Returns the made-up request that ran, unless the model refused them all."""
        for filler in 1, 0:
            sample = sample_request(self.manifest, rows, filler=filler, seed=seed)
            try:
                self.run_here(self.accept(sample))
            except RequestError as error:
                if error.status >= 500:
                    raise ModelError(str(error)) from error
            else:
                return sample
        return None

    def _try(self, sample: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        try:
            return self.run_here(self.accept(sample))
        except RequestError as error:
            raise ModelError(f"a test batch was refused: {error}") from error

    def _move_to_gpu(self, parts: Parts, on_gpu: frozenset[str]) -> None:
        options, one_row = self.options, self._one_row

        def sample_batch() -> _native.Batch:
            assert one_row
            queue = self.new_queue()
            queue.push(self.accept(one_row), 0)
            batch = queue.take(False)
            assert batch
            return batch

        moved = {name: parts.tables[name].to(options.device) for name in on_gpu}
        self.tables = parts.tables | moved
        runner = CudaRunner(replace(parts, tables=self.tables), options.device, options.threads)
        runner.prepare(sample_batch, options.limits, options.workers)
        self._runner = runner
