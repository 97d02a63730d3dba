"""Measures how far one runner's answers to some requests are from another's."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch

from embserve.errors import RequestError
from embserve.limits import Limits
from embserve.model.parts import Parts
from embserve.runtime.decode.decoder import Decoder
from embserve.runtime.engine import Engine
from embserve.runtime.executor import Executor
from embserve.runtime.health import Health
from embserve.runtime.runners.base import Runner
from embserve.runtime.tolerance import has_same_choices, is_masked, scales

Answer = dict[str, torch.Tensor]
Request = Callable[[Engine], Answer]

# Of a larger output, such as the scores of a whole table, evenly spaced values are compared.
_MOST_VALUES = 20_000


class DriftMeter:
    """Its requests count in no statistics, so it may run beside an engine that is serving."""

    def __init__(
        self, name: str, version: str, parts: Parts, exact: Runner, requests: Iterable[Request]
    ) -> None:
        """Leaves out the requests that fail on `exact`."""
        health, limits = Health(name, parts.remote), Limits()
        decoder = Decoder(parts, name, version, limits)
        executor = Executor(name, version, exact, limits, health, frozenset())
        cpu = torch.device("cpu")
        self._engine = Engine(name, version, parts, cpu, "fp32", decoder, executor, health)
        self.expected = {own: answer for own in requests if (answer := self._answer(own))}

    def drift(self, runner: Runner, requests: Sequence[Request]) -> float:
        """Returns the root mean square of the relative errors, for the output where it is worst."""
        self._engine.executor.runner = runner
        found = [self._answer(own) for own in requests]
        if not all(found):
            return math.inf
        drifts = [0.0]
        for name in found[0] if found else ():
            given = [own[name] for own in found]
            wanted = [self.expected[own][name] for own in requests]
            if given[0].is_floating_point():
                usual = _sampled(own[name] for own in self.expected.values())
                drifts.append(_relative_error(_sampled(given), _sampled(wanted), usual))
            elif not all(map(has_same_choices, given, wanted)):
                return math.inf
        return max(drifts)

    def _answer(self, request: Request) -> Answer:
        try:
            return request(self._engine)
        except RequestError:
            return {}


def _sampled(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([t.flatten()[:: t.numel() // _MOST_VALUES + 1].double() for t in tensors])


def _is_number(values: torch.Tensor) -> torch.Tensor:
    return values.isfinite() & ~is_masked(values)


def _relative_error(given: torch.Tensor, wanted: torch.Tensor, usual: torch.Tensor) -> float:
    numbers, usual = _is_number(wanted), usual[_is_number(usual)]
    if not torch.equal(_is_number(given), numbers):
        return math.inf
    if not numbers.any():
        return 0.0
    # Rounding the inputs gives a value near zero the same error as the output's other values.
    median = float(usual[usual != 0].abs().median()) if usual.any() else 0.0
    errors = (given - wanted)[numbers] / scales(wanted[numbers], usual).clamp(min=median)
    return float(errors.square().mean().sqrt())
