"""Compares the search with Faiss and ScaNN: the best 100 items, one query at a time on one thread.

Run it with `python -m loadtest.retrieval`. Set EMBSERVE_ISA=avx2 to hold embserve to AVX2.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import cycle, product
from multiprocessing.connection import Connection
from pathlib import Path

import faiss
import numpy as np
import torch

import embserve
from embserve import _native
from embserve.runtime.loader import Loader
from loadtest.harness.live import Forked, resident_bytes
from loadtest.harness.timing import describe_cpu, interleaved, print_header, print_row
from loadtest.peers import searchers
from loadtest.peers.searchers import Matrix, Searcher
from loadtest.workloads.items import WIDTH, vectors_and_queries, write_parquet

BEST, ROUNDS, TURN_MICROSECONDS = 100, 11, 100_000
USERS, CHECKED = 50_000, 300
PERCENTS = 100, 10, 1
LEAST_RECALL = 0.95


class Users(torch.nn.Module):
    """A query model that only looks its query up, so that the search is what is timed."""

    def __init__(self, queries: Matrix) -> None:
        super().__init__()
        self.users = torch.nn.Embedding.from_pretrained(torch.from_numpy(queries))

    def forward(self, user: torch.Tensor) -> torch.Tensor:
        return self.users(user)


def command(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run(
        [sys.executable, "-m", "embserve", *map(str, arguments)], check=True, stdout=sys.stderr
    )
    return time.perf_counter() - started


def store(scratch: Path, vectors: Matrix, queries: Matrix, lots: np.ndarray) -> tuple[Path, float]:
    """Writes an exact version and then a partitioned one. Also returns the catalog's seconds."""
    embserve.save(Users(queries), scratch / "users", {"user": torch.arange(3)})
    columns = {"item": np.arange(len(vectors)), "lot": lots, "vector": vectors}
    file, model = write_parquet(scratch / "items.parquet", columns), scratch / "shop"
    seconds = command("catalog", model, file, "--key", "item")
    for index in "exact", "partitioned":
        sources = "--query", scratch / "users", "--items", "column:vector"
        command("compose", *sources, "--out", model, "--index", index)
    return model, seconds


def searching(version: Path) -> Callable[[np.ndarray], Searcher]:
    index = Loader().open(version, "shop").recommender.corpus.index

    def with_filter(allowed: np.ndarray) -> Searcher:
        bitmap = np.packbits(np.pad(allowed, (0, -len(allowed) % 64)), bitorder="little").view(
            np.uint64
        )

        def search(query: Matrix) -> np.ndarray:
            own = _native.Search(query, bitmap, BEST)
            index.search([own], 1)
            return own.found()[0]

        return Searcher("its own", search)

    return with_filter


def recommending(model: embserve.Model, queries: Matrix, percent: int) -> Searcher:
    """Finding a query's user is a dictionary lookup, which counts against embserve."""
    users = {query.tobytes(): user for user, query in enumerate(queries)}
    condition = {"lot": {"$lt": percent}} if percent < 100 else None

    def search(query: Matrix) -> list[int]:
        found = model.recommend({"user": users[query.tobytes()]}, BEST, filter=condition)
        return [own["item"] for own in found]

    return Searcher("its own", search)


def timed(contenders: dict[str, Searcher], queries: Matrix) -> dict[str, float]:
    """Each turn takes the next queries, so that none repeats soon."""

    def turns(searcher: Searcher) -> Iterator[float]:
        count = max(2, round(TURN_MICROSECONDS / searcher.microseconds(queries[:3])))
        starts = cycle(range(0, len(queries) - count, count))
        return (searcher.microseconds(queries[start : start + count]) for start in starts)

    return interleaved({name: turns(own).__next__ for name, own in contenders.items()}, ROUNDS)


def measure_load(pipe: Connection, version: Path) -> None:
    embserve.load(version.parents[1] / "users", threads=1)  # This loads torch's own code.
    before, started = resident_bytes(os.getpid()), time.perf_counter()
    model = embserve.load(version, threads=1)
    seconds = time.perf_counter() - started
    pipe.send((seconds, resident_bytes(os.getpid()) - before, model.version))


def compare(count: int, scratch: Path) -> None:
    vectors, queries = vectors_and_queries(count, USERS)
    lots = np.random.default_rng(1).integers(100, size=count)
    model, catalog_seconds = store(scratch, vectors, queries, lots)
    exact, partitioned = searching(model / "1"), searching(model / "2")
    whole, checked = embserve.load(model, threads=1), queries[:CHECKED]
    sizes = (1024, 2048) if count < 10**6 else (4096, 8192)
    flat, ivfs = searchers.faiss_index(vectors), [searchers.faiss_index(vectors, n) for n in sizes]
    truths = {
        percent: searchers.true_best(vectors, checked, lots < percent, BEST) for percent in PERCENTS
    }
    faiss.omp_set_num_threads(1)

    print(f"\n{count:,} items")
    print_header(["Allowed", "Method", "Setting", "Recall", "µs"])
    for percent, truth in truths.items():
        allowed = lots < percent
        contenders = {
            "Faiss flat": searchers.with_faiss(flat, allowed, BEST),
            "embserve, exact": exact(allowed),
            "embserve, partitioned": (near := partitioned(allowed)),
            "All of Model.recommend": recommending(whole, queries, percent),
        }
        peers = {"Faiss IVF": searchers.ivf_families(ivfs, allowed, BEST)}
        if percent == 100:
            peers["ScaNN"] = searchers.scann_families(vectors, sizes, BEST)
        goals = {"": LEAST_RECALL, ", at embserve's recall": near.recall(checked, truth)}
        for (name, families), (suffix, recall) in product(peers.items(), goals.items()):
            contenders[name + suffix] = searchers.fastest(families, checked, truth, recall)
        recalls = {name: own.recall(checked, truth) for name, own in contenders.items()}
        # Two libraries may round a tie at the last place differently.
        if recalls["embserve, exact"] < 0.9995 or min(recalls.values()) < LEAST_RECALL:
            sys.exit(f"some recall is too low: {recalls}")
        for name, microseconds in timed(contenders, queries[CHECKED:]).items():
            print_row(
                [
                    f"{percent}%",
                    name,
                    contenders[name].setting,
                    f"{recalls[name]:.3f}",
                    microseconds,
                ]
            )

    print(f"\n`embserve catalog` took {catalog_seconds:.1f} s")
    print_header(["Index", "Seconds to load", "Memory, over the raw bytes"])
    for name, version in ("exact", model / "1"), ("partitioned", model / "2"):
        with Forked(measure_load, version) as child:
            seconds, grown, _ = child.pipe.recv()
        print_row([name, seconds, f"{(grown - queries.nbytes) / (count * (4 * WIDTH + 16)):.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[250_000, 2_500_000])
    counts, threads = parser.parse_args().items, faiss.omp_get_max_threads()
    print(f"{describe_cpu()}, Faiss {faiss.__version__}")
    for count in counts:
        faiss.omp_set_num_threads(threads)
        with tempfile.TemporaryDirectory() as scratch:
            compare(count, Path(scratch))


if __name__ == "__main__":
    main()
