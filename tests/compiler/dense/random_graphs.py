"""Writes random dense stages straight as ATen nodes, which is far quicker than exporting them."""

# ruff: noqa: RET503

import random
from math import inf

import torch

from embserve.compiler.interpreter import TorchStep
from embserve.convert.converted import Converted
from embserve.model.graph import DEVICE, ROWS, Graph, Node, Ref, Stage
from embserve.model.manifest import Feature, Input, Manifest, Output, TableInfo

SHAPES = {"user": (6,), "item": (8,), "fields": (4, 8), "ids": ("length",)}
IDS, HISTORY = Ref("input", "ids"), Ref("feature", "history")
# A size is known by its values in two sample batches, so equal pairs mean equal sizes.
BATCH, LENGTH = (2, 3), (1, 7)


def draw_inputs(rows, length):
    """Id 0 is padding, which may be on the left, on the right and in between."""
    inputs = {
        name: torch.randn(rows, *(length if size == "length" else size for size in shape))
        for name, shape in SHAPES.items()
    }
    first, last = torch.randint(length, (2, rows, 1)).sort(0).values
    places = torch.arange(length)
    kept = (first <= places) & (places <= last) & (torch.rand(rows, length) < 0.8)
    return inputs | {"ids": torch.randint(1, 9, (rows, length)) * (kept | (places == last))}


def stage_inputs(inputs, table):
    """Returns what the dense stage reads, with each shared row repeated."""
    rows = max(map(len, inputs.values()))
    values = {Ref("input", name): t.expand(rows, *t.shape[1:]) for name, t in inputs.items()}
    return values | {HISTORY: table[values[IDS]], ROWS: rows, DEVICE: torch.device("cpu")}


def random_model(seed, moves=12):
    torch.manual_seed(seed)
    sketch = Sketch(random.Random(seed))
    for _ in range(moves):
        sketch.grow()
    return sketch.model()


class Sketch:
    """Each move takes a value whose first axis is the batch's, and returns another or None."""

    def __init__(self, rng):
        self.rng, self.nodes, self.constants = rng, [], {}
        self.table = torch.randn(9, 8)
        self.samples = [
            stage_inputs(draw_inputs(rows, length), self.table)
            for rows, length in zip(BATCH, LENGTH, strict=True)
        ]
        self.pool = [Ref("input", name) for name in SHAPES if name != "ids"] + [HISTORY]

    def grow(self):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        result = None
        while not result or len(self.shape(result)) > 5 or self.samples[1][result].numel() > 9000:
            result = self.rng.choice(moves)(self.pick())
        self.pool.append(result)

    def model(self):
        results = [self.pool[-1], *self.rng.sample(self.pool, self.rng.choice([0, 0, 1, 2]))]
        outputs = {f"output_{index}": ref for index, ref in enumerate(results)}
        specs = [
            Input(n, "tensor", "INT64" if n == "ids" else "FP32", s) for n, s in SHAPES.items()
        ]
        shapes = [[a if a == b else "free" for a, b in self.shape(ref)[1:]] for ref in results]
        described = [Output(n, "FP32", tuple(s)) for n, s in zip(outputs, shapes, strict=True)]
        manifest = Manifest(
            inputs=tuple(specs),
            features=(Feature("history", "items", "none", "ids"),),
            tables=(TableInfo("items", *self.table.shape, "fp32"),),
            outputs=tuple(described),
        )
        dense = Stage(self.nodes, outputs).pruned()
        return Converted(
            manifest, Graph(Stage([], {}), dense, self.constants), {"items": self.table}
        )

    def op(self, name, *args, **kwargs):
        name = name if name.startswith("operator.") else f"aten.{name}"
        self.nodes.append(Node(f"n{len(self.nodes)}", name, list(args), kwargs))
        for values in self.samples:
            TorchStep(self.nodes[-1]).run(values, [])
        return self.nodes[-1].ref

    def constant(self, *shape):
        ref = Ref("constant", f"c{len(self.constants)}")
        self.constants[ref.name] = torch.randn(*shape) / shape[-1] ** 0.5
        for values in self.samples:
            values[ref] = self.constants[ref.name]
        return ref

    def pick(self):
        return self.pool[-1] if self.rng.random() < 0.6 else self.rng.choice(self.pool)

    def shape(self, x):
        return list(zip(*(values[x].shape for values in self.samples), strict=True))

    def sizes(self, x):
        return [
            a if a == b else self.op("sym_size.int", x, axis)
            for axis, (a, b) in enumerate(self.shape(x))
        ]

    def axis(self, x, suits=lambda size: True):
        axes = [axis for axis, size in enumerate(self.shape(x)) if axis and suits(size)]
        return self.rng.choice(axes) if axes else None

    def width(self, x):
        """Returns the size of the last axis, if it is fixed."""
        a, b = self.shape(x)[-1]
        return a if a == b else None

    def aligned(self, y, x):
        """Returns `y` in a shape that broadcasts to `x`'s, averaged over axes that don't fit."""
        free, places = dict(list(enumerate(self.shape(x)))[1:]), [0]
        for size in self.shape(y)[1:]:
            fits = [axis for axis, own in free.items() if own == size]
            if fits:
                places.append(self.rng.choice(fits))
                del free[places[-1]]
            else:
                y = self.op("mean.dim", y, [len(places)])
        y = self.op("permute.default", y, sorted(range(len(places)), key=places.__getitem__))
        for axis in free:
            y = self.op("unsqueeze.default", y, axis)
        return y

    def padding(self, x, axis, compare="eq"):
        """Returns a mask that broadcasts along one of the axes of `x`."""
        mask = self.op(f"{compare}.Scalar", IDS, 0)
        for other in range(1, len(self.shape(x))):
            mask = mask if other == axis else self.op("unsqueeze.default", mask, other)
        return mask

    def linear(self, x, outputs):
        bias = self.constant(outputs) if self.rng.random() < 0.7 else None
        return self.op("linear.default", x, self.constant(outputs, self.width(x)), bias)

    def masked_softmax(self, x, axis):
        if self.shape(x)[axis] == LENGTH:
            mask, low = self.padding(x, axis), self.rng.choice([-inf, -1e9, -1e4, -3.0])
            if low < -1e4 or self.rng.random() < 0.5:
                x = self.op("masked_fill.Scalar", x, mask, low)
            else:
                x = self.op("add.Tensor", x, self.op("mul.Tensor", mask, low))
        return self.op("softmax.int", x, axis)

    def move_activation(self, x):
        name = self.rng.choice(["relu", "relu", "sigmoid", "tanh", "gelu", "silu", "abs", "neg"])
        return self.op(f"{name}.default", x)

    def move_arithmetic(self, x):
        others = [self.aligned(self.pick(), x), 0.3, self.constant(self.width(x) or 1)]
        (other,) = self.rng.choices(others, [4, 1, 1])
        return self.op(self.rng.choice(["add", "sub", "mul"]) + ".Tensor", x, other)

    def move_linear(self, x):
        return self.width(x) and self.linear(x, self.rng.choice([1, 4, 8, 8, 19, 40]))

    def move_linear_on_a_folded_batch(self, x):
        if width := self.width(x):
            y = self.linear(self.op("reshape.default", x, [-1, width]), 8)
            return self.op("view.default", y, [*self.sizes(x)[:-1], 8])

    def move_norm(self, x):
        if width := self.width(x):
            weights = self.constant(width), self.constant(width)
            return self.op("layer_norm.default", x, [width], *weights, 0.01)

    def move_product(self, x):
        y = self.pick()
        if len(self.shape(x)) == len(self.shape(y)) == 3:
            axis = self.axis(y, lambda size: size == self.shape(x)[-1])
            return axis and self.op("matmul.default", x, self.op("transpose.int", y, axis, 1))

    def move_attention(self, x):
        y = self.rng.choice([x, HISTORY, self.pick()])
        if not (len(self.shape(x)) == len(self.shape(y)) == 3 and self.width(x) and self.width(y)):
            return None
        if self.rng.random() < 0.5:
            x, y = (self.op("tanh.default", own) for own in (x, y))
        q, k, v = (
            self.op("view.default", self.linear(own, 8), [*self.sizes(own)[:2], 2, 4])
            for own in (x, y, y)
        )
        q, k, v = (self.op("transpose.int", own, 1, 2) for own in (q, k, v))
        scores = self.op("matmul.default", q, self.op("transpose.int", k, 2, 3))
        weights = self.masked_softmax(scores, self.rng.choice([3, 3, 3, 2]))
        mixed = self.op("transpose.int", self.op("matmul.default", weights, v), 1, 2)
        return self.op("flatten.using_ints", mixed, 2)

    def move_softmax(self, x):
        return (axis := self.axis(x)) and self.masked_softmax(x, axis)

    def move_mask(self, x):
        if axis := self.axis(x, lambda size: size == LENGTH):
            if self.rng.random() < 0.5:
                return self.op("mul.Tensor", x, self.padding(x, axis, "ne"))
            return self.op("masked_fill.Scalar", x, self.padding(x, axis), self.rng.choice([0, 2]))

    def move_reduction(self, x):
        name = self.rng.choice(["sum.dim_IntList", "mean.dim", "amax.default"])
        return (axis := self.axis(x)) and self.op(name, x, [axis], self.rng.random() < 0.3)

    def move_join(self, x):
        others = [self.aligned(self.pick(), x) for _ in range(self.rng.randint(1, 2))]
        parts = [x, *(self.op("expand.default", own, self.sizes(x)) for own in others)]
        self.rng.shuffle(parts)
        if self.rng.random() < 0.2:
            parts.append(self.op("sub.Tensor", *parts[:2]))
        name = self.rng.choice(["cat", "cat", "stack"])
        return (axis := self.axis(x)) and self.op(f"{name}.default", parts, axis)

    def move_slice(self, x):
        bounds = self.rng.choice([(-3, None), (None, 3), (-1, None), (None, None, 2), (None, 1)])
        if axis := self.axis(x, lambda size: size[0] == size[1] > 2):
            bounds = self.rng.choice([bounds, (1, None), (1, -1)])
        return (axis := axis or self.axis(x)) and self.op("slice.Tensor", x, axis, *bounds)

    def move_select(self, x):
        return (axis := self.axis(x)) and self.op("select.int", x, axis, self.rng.choice([0, -1]))

    def move_pick_by_length(self, x):
        if self.shape(x)[1:2] == [LENGTH]:
            count = self.op("sum.dim_IntList", self.op("ne.Scalar", IDS, 0), [1])
            rows = self.op("arange.default", ROWS, device=DEVICE)
            return self.op("index.Tensor", x, [rows, self.op("sub.Tensor", count, 1)])

    def move_flip(self, x):
        return (axis := self.axis(x)) and self.op("flip.default", x, [axis])

    def move_transpose(self, x):
        return (axis := self.axis(x)) and self.op("transpose.int", x, axis, self.axis(x))

    def move_reshape(self, x):
        axis, sizes = (
            self.axis(x, lambda size: size[0] == size[1] and size[0] % 2 == 0),
            self.sizes(x),
        )
        if axis and self.rng.random() < 0.5:
            return self.op("reshape.default", x, [*sizes[:axis], 2, -1, *sizes[axis + 1 :]])
        return (axis := self.axis(x)) and self.op("flatten.using_ints", x, axis)

    def move_in_torch(self, x):
        if (axis := self.axis(x)) and self.rng.random() < 0.3:
            moved = self.op("transpose.int", x, 0, axis)
            return self.op("transpose.int", self.op("cumsum.default", moved, 0), 0, axis)
