"""What fuzzing the loader found, with others of each kind. `make fuzz-loader` looks for more."""

import json
import random
import shutil
from contextlib import suppress

import pytest
import torch

import embserve
from embserve.compiler.result_sizes import estimate
from embserve.model import allowed_ops
from embserve.model.tensors import describe_rows
from tests.fuzz.mutations import Choices, write_mutant
from tests.fuzz.versions import write_plain
from tests.helpers.tools import ROOT

ROWS, X, VECTORS, IDS = {"rows": ""}, {"input": "dense"}, {"node": "stack"}, {"node": "clone"}
LAST = {"node": "last"}
HUGE = 2**40  # Beyond any machine, so that a check which lapses fails the test and nothing else.


def demo_with(tmp_path, name, edit):
    version = shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / "1")
    stored = json.loads((version / name).read_text())
    edit(stored)
    (version / name).write_text(json.dumps(stored))
    return tmp_path


def demo_and(tmp_path, *calls):
    """Each call is an op and its arguments, among which LAST is the result of the one before."""
    nodes = [{"name": "last", "op": op, "args": args} for op, *args in calls]
    return demo_with(tmp_path, "graph.json", lambda graph: graph["dense"]["nodes"].extend(nodes))


def test_a_huge_input_is_refused_before_it_is_made(tmp_path):
    def widen(manifest):
        manifest["inputs"][0]["shape"] = [2**31 - 1, 1000]

    with pytest.raises(embserve.ModelError, match="input 'dense' takes too much memory"):
        embserve.load(demo_with(tmp_path, "manifest.json", widen))


COLUMN = ("aten.zeros.default", [2**20, 1])


@pytest.mark.parametrize(
    "calls",
    [
        [("aten.zeros.default", [HUGE])],
        [("aten.new_ones.default", X, [ROWS, HUGE])],
        [("aten.eye.default", 2**20)],
        [("aten.triu_indices.default", 4, HUGE)],
        [("aten.arange.start_step", 0, 1, 1e-12)],
        [("aten.repeat.default", X, [HUGE, 1])],
        [("aten.constant_pad_nd.default", X, [0, HUGE])],
        [("aten.one_hot.default", IDS, HUGE)],
        [("aten.add.Tensor", IDS, HUGE), ("aten.one_hot.default", LAST)],
        [("aten.conv1d.default", VECTORS, VECTORS, None, [1], [HUGE])],
        [("aten.expand.default", X, [HUGE, -1, -1])],
        [("aten.zeros.default", [0, HUGE]), ("aten.sum.dim_IntList", LAST, [0])],
        [("aten.zeros.default", [7, 0]), ("aten.group_norm.default", LAST, HUGE)],
        [COLUMN, ("aten.linear.default", LAST, LAST)],
        [COLUMN, ("aten.unbind.int", LAST)],
    ],
    ids=lambda calls: calls[-1][0],
)
def test_a_huge_result_is_refused_before_it_is_made(tmp_path, calls):
    with pytest.raises(embserve.ModelError, match="node 'last' takes too much memory"):
        embserve.load(demo_and(tmp_path, *calls))


@pytest.mark.parametrize(
    "calls",
    [
        [("operator.mul", "text", HUGE)],
        [("operator.mul", [0], HUGE)],
        [("operator.mul", ROWS, ROWS), *[("operator.mul", LAST, LAST)] * 10],
    ],
)
def test_arithmetic_takes_only_sizes(tmp_path, calls):
    with pytest.raises(embserve.ModelError, match="only numbers of 64 bits"):
        embserve.load(demo_and(tmp_path, *calls))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("aten.log_softmax.int", X, 1, 2**31 - 1), "needs a torch.dtype"),  # SIGSEGV
        (("aten.view.dtype", X, 64), "needs a torch.dtype"),  # SIGFPE
        (("aten.remainder.default", ROWS, 0), "not one that embserve can store or run"),  # SIGFPE
    ],
)
def test_what_crashed_torch_is_refused(tmp_path, call, message):
    with pytest.raises(embserve.ModelError, match=message):
        embserve.load(demo_and(tmp_path, call))


def ones(*shape):
    return torch.ones(shape)


def ids(*shape):
    return torch.zeros(shape, dtype=torch.int64)


@pytest.mark.parametrize(
    ("op", "args"),
    [
        ("add.Tensor", (ones(7, 1, 9), ones(5, 1))),
        ("bmm.default", (ones(7, 3, 200), ones(7, 200, 5))),
        ("matmul.default", (ones(7, 3, 200), ones(200))),
        ("addmm.default", (ones(5), ones(7, 200), ones(200, 5))),
        ("linear.default", (ones(7, 3, 200), ones(50, 200), ones(50))),
        ("embedding.default", (ones(900, 4), ids(7, 6))),
        ("index_select.default", (ones(7, 90, 2), 1, ids(5))),
        ("index.Tensor", (ones(7, 27, 27), [None, ids(351), ids(351)])),
        ("stack.default", ([ones(7, 8)] * 5,)),
        ("constant_pad_nd.default", (ones(7, 8), [1, 2])),
        ("conv1d.default", (ones(7, 4, 30), ones(16, 4, 3), None, [1], [1])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_estimates_are_close_enough_to_refuse_no_sound_model(op, args):
    function = allowed_ops.resolve(f"aten.{op}")
    names = [argument.name for argument in function._schema.arguments]
    guess = estimate(op.split(".")[0], dict(zip(names, args, strict=False)))
    assert 1 <= guess / function(*args).numel() < 1.1


def test_mutants_load_or_are_refused(tmp_path):
    write_plain(tmp_path / "models")
    loaded = 0
    for seed in range(100):
        choices = Choices(random.Random(seed).randbytes(32))
        write_mutant(tmp_path / "models", choices, tmp_path / "mutant")
        with suppress(embserve.ModelError):
            embserve.load(tmp_path / "mutant", threads=1)
            loaded += 1
    assert 0 < loaded < 50


def test_an_output_of_no_width_has_no_stride_to_step_by():
    assert describe_rows(torch.ones(3, 5)[:, :0])[-1] == 0
