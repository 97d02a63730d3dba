"""Builds a model from one function, and runs it both compiled and in PyTorch."""

import json

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from embserve.compiler.dense.compiler import DenseCompiler, Feed
from tests.helpers.models import cut, engine_of, parts_of
from tests.helpers.reference import assert_close


class Network(nn.Module):
    """Calls `body(x, ids, table(ids), *layers)`. `x` is [B, 10], and `ids` is [B, L]."""

    def __init__(self, body, *layers, dim=16, length=7):
        super().__init__()
        self.table, self.layers, self.body = nn.Embedding(9, dim), nn.ModuleList(layers), body
        self.requires_grad_(False).eval()
        self.converted = cut(self, *draw(3, length).values())

    def forward(self, x, ids):
        return self.body(x, ids, self.table(ids), *self.layers)

    def check(self, *requests, tolerance=1e-5):
        """Compares the answers, and returns the names of the kernels that the last request ran."""
        engine = engine_of(self.converted, threads=2)
        read = [spec.name for spec in engine.manifest.inputs]
        for inputs in requests or (draw(1, 1), draw(200, 3), draw(7, 33)):
            outputs, kernels = run(engine, {name: inputs[name] for name in read})
            rows = max(map(len, inputs.values()))
            expected = self(**{name: t.expand(rows, -1) for name, t in inputs.items()})
            for found, wanted in zip(outputs.values(), tree_leaves(expected), strict=True):
                assert_close(found, wanted, tolerance)
        return list(kernels)

    def plan(self, shared=()):
        """Returns the program for requests that share the named inputs and features."""
        compiler = DenseCompiler.of_dense_stage(parts_of(self.converted))
        feeds = zip(compiler.inputs, compiler.usual_feeds, strict=True)
        return compiler.plan([Feed(feed.row_shape, ref.name in shared) for ref, feed in feeds])


def draw(rows, length):
    """Id 0 is padding. Each row's last id is real."""
    ids = torch.randint(1, 9, (rows, length))
    ids[:, :-1] *= torch.rand(rows, length - 1) < 0.6
    return {"x": torch.randn(rows, 10), "ids": ids}


def run(engine, inputs, shared=()):
    """Returns the outputs, and how often each kernel of the dense stage ran."""
    call = engine.decoder.accept({n: t[:1] if n in shared else t for n, t in inputs.items()})
    outputs = engine.run_here(call)
    kernels = json.loads(call.trace())["kernels"]
    return outputs, {k["op"]: k["calls"] for k in kernels if k["op"] != "lookup"}
