"""Compares the CUDA lookup with its peers: `python -m loadtest.lookup_gpu`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch
from torch.nn.functional import embedding_bag

from embserve.tables.rows import FLOAT_TYPES, Table
from loadtest.harness.timing import interleaved, print_header, print_row, require_equal
from loadtest.workloads import lookups
from loadtest.workloads.lookups import Shape

ROWS = 1_000_000  # With this many rows, even one int4 table would fill most of the L2 cache.
BATCHES = (256, 2048, 16_384)
PEERS = ("loop", "concatenated", "Triton", "FBGEMM")
ROUNDS = 5


@dataclass(frozen=True)
class Contender:
    # Takes ids, and returns the call to time.
    prepare: Callable[[torch.Tensor], Callable[[], torch.Tensor]]
    by_row: Callable[[torch.Tensor], torch.Tensor] = lambda result: result


def device_microseconds(calls: Sequence[Callable[[], object]]) -> Callable[[], float]:
    """Returns a timer that replays the calls from a CUDA graph, which leaves out Python's time."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def measure() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(calls)

    return measure


def eager_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """Times the calls from Python. Like a server, it waits for each result before going on."""
    started = time.perf_counter()
    for call in calls:
        call()
        torch.cuda.current_stream().synchronize()
    return (time.perf_counter() - started) * 1e6 / len(calls)


def copy_bytes_per_microsecond() -> float:
    source = torch.rand(1 << 29, device="cuda")
    target = torch.empty_like(source)
    # In a CUDA graph, a plain copy is much slower than a kernel. The faster one gives the
    # bandwidth.
    copies = {"copy": lambda: target.copy_(source), "kernel": lambda: torch.neg(source, out=target)}
    for copy in copies.values():
        copy()
    times = interleaved(
        {name: device_microseconds([copy]) for name, copy in copies.items()}, ROUNDS
    )
    return 2 * source.nbytes / min(times.values())


def has_cuda_fbgemm() -> bool:
    return bool(find_spec("fbgemm_gpu")) and import_module("fbgemm_gpu").__variant__ == "cuda"


class Field:
    """Holds the same tables in each contender's format."""

    def __init__(self, tables: list[Table]) -> None:
        self.tables = tables
        self.ours = lookups.as_embserve(tables)
        self.fbgemm = lookups.as_fbgemm(tables) if has_cuda_fbgemm() else None
        self.whole = lookups.concatenated(tables) if tables[0].dtype in FLOAT_TYPES else None

    def contenders(self, shape: Shape) -> dict[str, Contender]:
        offsets, count = shape.offsets("cuda"), len(self.tables)
        found = {"embserve": Contender(lambda ids: partial(self.ours, ids, offsets))}
        if self.fbgemm:
            found["FBGEMM"] = Contender(lambda ids: partial(self.fbgemm, ids, offsets))
        if self.whole is None:
            return found
        whole, first_rows = self.whole, shape.first_rows("cuda")
        own_offsets = [torch.arange(shape.batch, device="cuda").int() * n for n in shape.lengths]

        def loop(ids: torch.Tensor) -> Callable[[], torch.Tensor]:
            own_ids = ids.split([shape.batch * length for length in shape.lengths])
            calls = list(zip(own_ids, whole.chunk(count), own_offsets, strict=True))
            return lambda: torch.cat([embedding_bag(*call, mode="sum") for call in calls], dim=1)

        found["loop"] = Contender(loop)
        found["concatenated"] = Contender(
            lambda ids: partial(embedding_bag, ids + first_rows, whole, offsets[:-1], mode="sum"),
            partial(lookups.by_row, shape=shape),
        )
        if find_spec("triton"):
            from loadtest.peers import triton_lookup

            found["Triton"] = Contender(
                lambda ids: partial(triton_lookup.lookup, whole, count, ids, offsets)
            )
        return found

    def exact(self, shape: Shape, ids: torch.Tensor) -> torch.Tensor:
        own_ids = ids.long().split([shape.batch * length for length in shape.lengths])
        rows = [
            replace(t, data=t.data[own]).dequantize()
            for t, own in zip(self.tables, own_ids, strict=True)
        ]
        return torch.cat(
            [r.view(shape.batch, -1, shape.dim).sum(1, dtype=torch.float64) for r in rows], dim=1
        )


def compare(field: Field, shape: Shape, copy_rate: float) -> None:
    table, count = field.tables[0], shape.batch * sum(shape.lengths)
    moved = (
        count * (table.data.shape[1] + 4) + shape.batch * len(shape.lengths) * (shape.dim + 1) * 4
    )
    # Use enough different ids that a round evicts its own first rows from the cache.
    ids = shape.fresh_ids(min(max(300_000_000 // moved, 4), 64), "cuda")
    exact = field.exact(shape, ids[0])
    calls = {}
    for name, contender in field.contenders(shape).items():
        calls[name] = [contender.prepare(own) for own in ids]
        result = contender.by_row(calls[name][0]())
        # Some peers round intermediate values to fp16.
        require_equal(name, result, exact, 1e-5 if name == "embserve" else 2e-3)

    flush = torch.empty(1 << 28, dtype=torch.uint8, device="cuda")

    def cold(measure: Callable[[], float]) -> float:
        # Reading this buffer evicts the rows from the cache, and leaves nothing to write back.
        flush.sum()
        torch.cuda.synchronize()
        return measure()

    device = interleaved(
        {name: partial(cold, device_microseconds(own)) for name, own in calls.items()}, ROUNDS
    )
    eager = interleaved(
        {name: partial(cold, partial(eager_microseconds, own)) for name, own in calls.items()},
        ROUNDS,
    )

    def lead(times: dict[str, float]) -> str:
        peers = [times[name] for name in PEERS if name in times]
        return f"{min(peers) / times['embserve']:.2f}x" if peers else ""

    print_row(
        [
            shape.name,
            shape.batch,
            table.dtype,
            *(device.get(name, "") for name in ("embserve", *PEERS)),
            lead(device),
            f"{moved / device['embserve'] / copy_rate:.0%}",
            eager["embserve"],
            lead(eager),
        ]
    )


def main() -> None:
    name, copy_rate = torch.cuda.get_device_name(), copy_bytes_per_microsecond()
    print(f"{name}, torch {torch.__version__}, copies {copy_rate / 1e3:,.0f} GB/s")
    print_header(
        [
            "Shape",
            "Batch",
            "Rows",
            "embserve, µs",
            *PEERS,
            "Lead",
            "Of copy",
            "Eager, µs",
            "Eager lead",
        ]
    )
    for shape in lookups.SHAPES:
        # Three copies of the tables must fit (embserve's, FBGEMM's and the concatenated one), with
        # room left to check the results.
        room = torch.cuda.mem_get_info()[0] // (5 * len(shape.lengths) * shape.dim * 4)
        shape = replace(shape, rows=min(ROWS, room))
        if shape.rows < ROWS:
            print(f"{shape.name} has only {shape.rows:,} rows in each table, to fit this GPU")
        for dtype in lookups.DTYPES:
            field = Field(lookups.random_tables(shape, dtype, "cuda"))
            for batch in sorted({shape.batch, *(BATCHES if shape.batch > 1 else ())}):
                compare(field, replace(shape, batch=batch), copy_rate)
            del field
            torch.cuda.empty_cache()


if __name__ == "__main__":
    logging.disable(logging.WARNING)  # FBGEMM's warnings would break up the printed table.
    with torch.inference_mode():
        main()
