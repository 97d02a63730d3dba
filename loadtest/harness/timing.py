"""Times contenders in turn, checks that they agree, and prints the results as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median

import torch

from embserve import _native
from embserve.machine import cpu_name


def in_turns(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Returns each contender's measurements. They take turns, so noise affects them equally."""
    measured: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        for name, measure in contenders.items():
            value = measure()
            if round_:  # The first round warms up.
                measured[name].append(value)
    return measured


def interleaved(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    return {name: median(values) for name, values in in_turns(contenders, rounds).items()}


def require_equal(name: str, found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found.double() - expected.double()).norm() / expected.double().norm())
    if not error <= tolerance:
        raise SystemExit(f"{name} gives other answers: the relative error is {error:.2g}")


def describe_cpu() -> str:
    return f"{cpu_name()}, {_native.isa()}, torch {torch.__version__}"


def print_header(columns: Sequence[str]) -> None:
    print_row(columns)
    print_row(["---"] * len(columns))


def print_row(cells: Iterable[object]) -> None:
    """Prints a row of a Markdown table, ready for the benchmarks page."""

    def text(cell: object) -> str:
        if not isinstance(cell, float):
            return str(cell)
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.1f}"

    print("| " + " | ".join(map(text, cells)) + " |", flush=True)
