"""The compiled program gives the torch interpreter's answers, on random graphs."""

import random

import pytest

from embserve.compiler.interpreter import Interpreter
from embserve.limits import Limits
from embserve.runtime.runners.cuda.graph_cache import RUNS_BEFORE_CAPTURE
from tests.compiler.dense.random_graphs import SHAPES, draw_inputs, random_model, stage_inputs
from tests.helpers.models import engine_of
from tests.helpers.reference import assert_close


def check(seed, device="cpu"):
    model, rng = random_model(seed, moves=10 + seed % 20), random.Random(seed)
    engine = engine_of(model, device, limits=Limits(max_batch_rows=16), threads=2)
    oracle = Interpreter(model.graph.dense, model.graph.constants)
    # A GPU replays a shape as a CUDA graph only once it has met the shape a few times.
    repeats = 1 if device == "cpu" else RUNS_BEFORE_CAPTURE + 1
    for rows, length, sharing in [(9, 19, 0), (1, 1, 0), (3, 2, 1), (20, 37, 3)] * repeats:
        inputs, shared = draw_inputs(rows, length), rng.sample(sorted(SHAPES), sharing)
        inputs |= {name: inputs[name][:1] for name in shared}
        expected = oracle(stage_inputs(inputs, model.weights["items"]), [])
        for name, found in engine.infer(inputs).items():
            assert_close(found, expected[name], 1e-4)


@pytest.mark.parametrize("seed", range(150))
def test_a_random_graph_matches_the_interpreter(seed, device):
    check(seed, device)
