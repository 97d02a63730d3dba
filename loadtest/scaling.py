"""Measures how a request's time scales with its size and threads: `python -m loadtest.scaling`.

The model runs in this process, without HTTP. Every call has fresh ids.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import embserve
from embserve.convert.importer import import_checkpoint
from loadtest.harness.timing import (
    describe_cpu,
    interleaved,
    print_header,
    print_row,
    require_equal,
)
from loadtest.workloads import dlrm_small

Inputs = Mapping[str, torch.Tensor]
CALLS = 10
FEW_TABLES = 20
CANDIDATES, USER_FEATURES, HISTORY = 500, 13, 100


def dlrm_inputs(table_rows: int, batch: int, bag: int = dlrm_small.BAG) -> Inputs:
    bags = {name: torch.randint(table_rows, (batch, bag)) for name in dlrm_small.NAMES}
    return {"dense": torch.rand(batch, dlrm_small.DENSE), **bags}


def ranking_inputs(table_rows: int) -> Inputs:
    user = dlrm_inputs(table_rows, 1)
    return {
        **dlrm_inputs(table_rows, CANDIDATES),
        **{name: user[name] for name in ("dense", *dlrm_small.NAMES[:USER_FEATURES])},
        dlrm_small.NAMES[0]: torch.randint(table_rows, (1, HISTORY)),
    }


def repeated(inputs: Inputs) -> Inputs:
    return {name: tensor.expand(CANDIDATES, -1).contiguous() for name, tensor in inputs.items()}


def milliseconds(model: embserve.Model, make_inputs: Callable[[], Inputs]) -> float:
    requests = [make_inputs() for _ in range(CALLS)]
    started = time.perf_counter()
    for request in requests:
        model.infer(request)
    return (time.perf_counter() - started) * 1e3 / CALLS


def side_by_side(model: embserve.Model, make_inputs: Callable[[], Inputs]) -> float:
    """Times two independent callers, which shows the most that a second core can gain."""
    requests = [make_inputs() for _ in range(2 * CALLS)]
    with ThreadPoolExecutor(2) as callers:
        started = time.perf_counter()
        list(callers.map(model.infer, requests))
        return (time.perf_counter() - started) * 1e3 / len(requests)


def bare_tables_timer(folder: Path, count: int, all_rows: int) -> Callable[[], float]:
    """Returns a timer for a model with `count` tables and no dense stage.

    A DLRM's dense stage would grow with the square of the count. The tables take the same total
    memory for any count, so that CPU caches help each model equally.
    """
    names, rows = [f"f{index}" for index in range(count)], all_rows // count
    checkpoint, spec = folder / "tables.pt", folder / "tables.toml"
    torch.save({f"{name}.weight": torch.rand(rows, dlrm_small.DIM) for name in names}, checkpoint)
    features = (f'[[features]]\nname = "{n}"\ntable = "{n}"\npooling = "sum"\n' for n in names)
    spec.write_text('architecture = "tables"\n' + "".join(features))
    import_checkpoint(checkpoint, folder / f"tables-{count}", spec)
    return partial(
        milliseconds,
        embserve.load(folder / f"tables-{count}", threads=1),
        lambda: {name: torch.randint(rows, (16, dlrm_small.BAG)) for name in names},
    )


def main(scratch: Path, table_rows: int, rounds: int) -> None:
    torch.set_num_threads(1)
    path = dlrm_small.store(dlrm_small.build(table_rows), scratch)
    one, two = embserve.load(path, threads=1), embserve.load(path, threads=2)
    ranking = partial(ranking_inputs, table_rows)
    sample = ranking()
    expected = one.infer(repeated(sample))["logit"]
    require_equal("a ranking request", one.infer(sample)["logit"], expected, 1e-5)
    require_equal("a run on two threads", two.infer(repeated(sample))["logit"], expected, 0)

    def dlrm(model: embserve.Model, batch: int, bag: int = dlrm_small.BAG) -> Callable[[], float]:
        return partial(milliseconds, model, partial(dlrm_inputs, table_rows, batch, bag))

    def compare(what: str, target: str, *timers: Callable[[], float]) -> None:
        first, second = interleaved(dict(zip("ab", timers, strict=True)), rounds).values()
        print_row([what, f"{first:.3f}", f"{second:.3f}", f"{first / second:.2f}x", target])

    print(describe_cpu())
    print_header(["Comparison", "First, ms", "Second, ms", "Ratio", "Target"])
    compare("One thread against two, 512 rows", "", dlrm(one, 512), dlrm(two, 512))
    compare(
        "Two callers with one thread each, against one with two threads",
        "at least 0.95x",
        partial(side_by_side, one, partial(dlrm_inputs, table_rows, 512)),
        dlrm(two, 512),
    )
    compare(
        f"Repeated rows against shared ones, {CANDIDATES} candidates",
        "at least 1.5x",
        partial(milliseconds, one, lambda: repeated(ranking())),
        partial(milliseconds, one, ranking),
    )
    compare("160 rows against 16", "at most 11x", dlrm(one, 160), dlrm(one, 16))
    compare("1,280 rows against 128", "at most 11x", dlrm(one, 1280), dlrm(one, 128))
    compare("400 ids in a bag against 40", "at most 11x", dlrm(one, 16, 400), dlrm(one, 16, 40))
    counts = 10 * FEW_TABLES, FEW_TABLES
    compare(
        "{} tables against {}".format(*counts),
        "at most 11x",
        *(bare_tables_timer(scratch, count, FEW_TABLES * table_rows) for count in counts),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-rows", type=int, default=dlrm_small.ROWS)
    parser.add_argument("--rounds", type=int, default=31)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), **vars(parser.parse_args()))
