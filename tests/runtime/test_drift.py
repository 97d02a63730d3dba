import math

import pytest
import torch

from embserve.errors import RequestError
from embserve.runtime.drift import DriftMeter
from tests.helpers.models import T, bare_tables, parts_of

INF, NAN = math.inf, math.nan


@pytest.mark.parametrize(
    ("exact", "found", "drift"),
    [
        ([-2e-4, 2e-4], [-2.2e-4, 1.8e-4], 0.1),
        ([-100.0, 0.01, 100.0], [-101.0, 1.01, 101.0], 0.01),
        ([-1e9, 1.0, 1.0, -1.0], [-1e9, 1.2, 1.0, -1.0], 0.1),
        ([-INF, NAN, 2.0], [-INF, NAN, 2.2], 0.1),
        ([-INF, 2.0], [2.0, 2.0], INF),
        ([1.0, 2.0], [1.0, NAN], INF),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([1, 2, 3, 4], [2, 1, 3, 9], 0),
        ([1, 2, 3, 4], [1, 2, 8, 9], INF),
        ([1.0], None, INF),
    ],
)
def test_drift_is_relative_to_an_outputs_usual_size(exact, found, drift):
    def request(engine):
        """A list stands in for each runner, and is its answer."""
        if engine.executor.runner is None:
            raise RequestError("refused")
        return {"steady": torch.ones(1, 2), "out": torch.tensor([engine.executor.runner])}

    parts = parts_of(bare_tables({"t": T}, {"f": ("t", "sum")}))
    meter = DriftMeter("m", "1", parts, exact, [request])
    assert meter.drift(found, [request]) == pytest.approx(drift, rel=1e-3)
