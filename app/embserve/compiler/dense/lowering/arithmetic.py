"""Rules for elementwise arithmetic, logic, activations and reductions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from embserve.compiler.dense.ir.sizes import product
from embserve.compiler.dense.ir.values import BOOL, FLOAT, INTEGER
from embserve.compiler.dense.lowering.registry import lowers
from embserve.compiler.dense.lowering.tensor import (
    MOST_EXACT_INTEGER,
    Operand,
    Tensor,
    apply,
    promoted,
    require,
    scalar,
)

Dims = int | Sequence[int] | None
Dtype = torch.dtype | None
_LARGEST = torch.finfo(FLOAT).max


def where(condition: Operand, x: Operand, other: Operand) -> Tensor:
    return apply("where", condition, x, other)


def _scaled(x: Operand, factor: float) -> Operand:
    if factor == 1:
        return x
    require(isinstance(x, Tensor | int | float))
    return x * factor  # type: ignore[operator]


def _unless_integers(function: str, x: Tensor) -> Tensor:
    return x.map(function) if x.dtype == FLOAT else x


def _logic(function: str, x: Tensor, other: Operand) -> Tensor:
    return apply(function, x.to(BOOL), scalar(x.build, other, BOOL))


def _bitwise(function: str, x: Tensor, other: Operand) -> Tensor:
    require(promoted([x, other]) == BOOL)
    return _logic(function, x, other)


@lowers("abs")
def absolute(x: Tensor) -> Tensor:
    return x.map("abs") if x.dtype == FLOAT else apply("maximum", x, x * -1)


@lowers("div", "divide", "true_divide")
def divide(x: Tensor, other: Operand, rounding_mode: str | None = None) -> Tensor:
    require(rounding_mode in (None, "floor"))
    return _by_whole_number("floor_divide", x, other) if rounding_mode else apply("div", x, other)


def _by_whole_number(function: str, x: Tensor, divisor: Operand) -> Tensor:
    require(isinstance(x, Tensor) and x.use.value.dtype == INTEGER)
    require(isinstance(divisor, int) and divisor > 0)
    return apply(function, x, divisor)


lowers("floor_divide")(partial(_by_whole_number, "floor_divide"))
lowers("remainder")(partial(_by_whole_number, "remainder"))


@lowers("pow")
def power(x: Operand, exponent: Operand) -> Tensor:
    if isinstance(x, Tensor) and exponent in (1, 2, 3):
        x = x.to(promoted([x, exponent]))
        return x if exponent == 1 else x * x if exponent == 2 else x * x * x
    require(promoted([x, exponent]) == FLOAT)
    if isinstance(x, Tensor) and exponent in (0.5, -0.5):
        return x.map("sqrt") if exponent == 0.5 else apply("div", 1.0, x.map("sqrt"))
    return apply("pow", x, exponent)


@lowers("clamp", "clip")
def clamp(x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    x = x if min is None else apply("maximum", x, min)
    return x if max is None else apply("minimum", x, max)


@lowers("hardtanh")
def hardtanh(x: Tensor, min_val: float = -1, max_val: float = 1) -> Tensor:
    require(x.dtype == FLOAT)
    return clamp(x, min_val, max_val)


@lowers("nan_to_num")
def nan_to_num(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    require(x.dtype == FLOAT)
    result = where(apply("ne", x, x), nan or 0.0, x)
    result = where(apply("eq", x, math.inf), _LARGEST if posinf is None else posinf, result)
    return where(apply("eq", x, -math.inf), -_LARGEST if neginf is None else neginf, result)


@lowers("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Tensor, negative_slope: Operand = 0.01) -> Tensor:
    return where(apply("lt", 0, x), x, x * negative_slope)


@lowers("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    require(x.rank)
    return leaky_relu(x, weight.reshape([product(weight.shape), *[1] * (x.rank - 2)]))


@lowers("elu")
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    below = (x * input_scale).map("expm1") * (alpha * scale)
    return where(apply("lt", 0, x), _scaled(x, scale), below)


@lowers("softplus")
def softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return where(apply("lt", threshold, x * beta), x, (x * beta).map("exp").map("log1p") / beta)


@lowers("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * ((x * x * 0.044715 + 1) * x * math.sqrt(8 / math.pi)).map("sigmoid")
    return ((x * math.sqrt(0.5)).map("erf") * 0.5 + 0.5) * x


@lowers("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    half = x.build.symbols.pin(x.shape[x.axis(dim)]) // 2
    return x.narrow(dim, 0, half) * x.narrow(dim, half, half).map("sigmoid")


for _name in "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "sigmoid", "tanh", "erf":
    lowers(_name)(partial(Tensor.map, function=_name))
for _name in "floor", "ceil", "trunc":
    lowers(_name)(partial(_unless_integers, _name))
for _name in "eq", "ne", "lt", "le", "mul", "maximum", "minimum":
    lowers(_name)(partial(apply, _name))
for _name, _function in ("and", "minimum"), ("or", "maximum"), ("xor", "ne"):
    lowers(f"logical_{_name}")(partial(_logic, _function))
    lowers(f"bitwise_{_name}", f"__{_name}__")(partial(_bitwise, _function))

lowers("round.default")(partial(_unless_integers, "round"))
lowers("max.other")(partial(apply, "maximum"))
lowers("min.other")(partial(apply, "minimum"))
lowers("where")(where)
lowers("gt")(lambda x, other: apply("lt", other, x))
lowers("ge")(lambda x, other: apply("le", other, x))
lowers("logical_not")(lambda x: apply("eq", x, 0.0 if x.dtype == BOOL else 0))
lowers("bitwise_not")(lambda x: _bitwise("ne", x, True))
lowers("isnan")(lambda x: apply("ne", x, x))
lowers("isinf")(lambda x: apply("eq", absolute(x), math.inf))
lowers("isfinite")(lambda x: apply("lt", absolute(x), math.inf))
lowers("masked_fill")(lambda x, mask, value: where(mask, scalar(x.build, value, x.dtype), x))
lowers("add")(lambda x, other, alpha=1: apply("add", x, _scaled(other, alpha)))
lowers("sub", "subtract")(lambda x, other, alpha=1: apply("sub", x, _scaled(other, alpha)))
lowers("rsub")(lambda x, other, alpha=1: apply("sub", other, _scaled(x, alpha)))
lowers("multiply")(partial(apply, "mul"))
lowers("addcmul")(lambda x, a, b, value=1: x + _scaled(a * b, value))
lowers("addcdiv")(lambda x, a, b, value=1: x + _scaled(a / b, value))
lowers("lerp")(lambda x, end, weight: x + (end - x) * weight)
lowers("neg")(lambda x: x * -1)
lowers("square")(lambda x: power(x, 2))
lowers("reciprocal")(lambda x: apply("div", 1.0, x))
lowers("rsqrt")(lambda x: apply("div", 1.0, x.map("sqrt")))
lowers("log2")(lambda x: x.map("log") / math.log(2))
lowers("log10")(lambda x: x.map("log") / math.log(10))
lowers("sign")(lambda x: apply("lt", 0, x).to(x.dtype) - apply("lt", x, 0).to(x.dtype))
lowers("clamp_min")(lambda x, min: clamp(x, min))
lowers("clamp_max")(lambda x, max: clamp(x, None, max))

lowers("special_expit")(lambda x: x.map("sigmoid"))
lowers("relu")(lambda x: x.map("relu") if x.dtype == FLOAT else clamp(x, 0))
lowers("relu6")(lambda x: clamp(x, 0, 6))
lowers("silu")(lambda x: x * x.map("sigmoid"))
lowers("mish")(lambda x: x * softplus(x).map("tanh"))
lowers("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
lowers("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
lowers("log_sigmoid")(lambda x: softplus(x * -1) * -1)
lowers("threshold")(lambda x, threshold, value: where(apply("le", x, threshold), value, x))
lowers("selu")(lambda x: elu(x, 1.6732632423543772, 1.0507009873554805))
lowers("celu")(lambda x, alpha=1.0: elu(x, alpha, 1, 1 / alpha))


@lowers("sum")
def total(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Tensor:
    x = x.to(dtype or (FLOAT if x.dtype == FLOAT else INTEGER))
    floats = x.to(FLOAT)
    # Floats count the true values of a mask exactly, but they can't add other integers exactly.
    require(x.dtype == FLOAT or floats.use.value.dtype == BOOL)
    return floats.reduce("sum", dim, keepdim).to(x.dtype)


@lowers("mean")
def mean(x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None) -> Tensor:
    return total(x, dim, keepdim, dtype) / product(x.shape[axis] for axis in x.axes(dim))


lowers("amax", "max.default")(lambda x, dim=None, keepdim=False: x.reduce("amax", dim, keepdim))
lowers("amin", "min.default")(lambda x, dim=None, keepdim=False: x.reduce("amin", dim, keepdim))
lowers("any")(lambda x, dim=None, keepdim=False: x.to(BOOL).reduce("amax", dim, keepdim))
lowers("all")(lambda x, dim=None, keepdim=False: x.to(BOOL).reduce("amin", dim, keepdim))
lowers("count_nonzero")(lambda x, dim=None: total(x.to(BOOL), dim))


def _extreme(function: str, x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    """Returns the largest or smallest number, and the first place that holds it or a NaN."""
    axis = x.axis(dim)
    require(x.build.symbols.at_most(x.shape[axis], MOST_EXACT_INTEGER))
    ramp = replace(x, use=x.build.ramp(0, 1, {axis: x.shape[axis]}), dtype=INTEGER)
    is_found = apply("maximum", apply("eq", x, x.reduce(function, dim, True)), apply("ne", x, x))
    place = where(is_found, ramp, math.inf).reduce("amin", dim, keepdim)
    return [x.reduce(function, dim, keepdim), place.to(INTEGER)]


lowers("max.dim")(partial(_extreme, "amax"))
lowers("min.dim")(partial(_extreme, "amin"))
lowers("argmax")(lambda x, dim, keepdim=False: _extreme("amax", x, dim, keepdim)[1])
lowers("argmin")(lambda x, dim, keepdim=False: _extreme("amin", x, dim, keepdim)[1])


@lowers("var.correction")
def variance(
    x: Tensor, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    centred, count = x - mean(x, dim, True), product(x.shape[axis] for axis in x.axes(dim))
    freedom = scalar(x.build, count, FLOAT) - (1 if correction is None else correction)
    return total(centred * centred, dim, keepdim) / clamp(freedom, 0)


@lowers("var.dim")
def variance_by_flag(x: Tensor, dim: Dims, unbiased: bool = True, keepdim: bool = False) -> Tensor:
    return variance(x, dim, int(unbiased), keepdim)


lowers("std.correction")(lambda *args, **kwargs: variance(*args, **kwargs).map("sqrt"))
lowers("std.dim")(lambda *args, **kwargs: variance_by_flag(*args, **kwargs).map("sqrt"))


@lowers("linalg_vector_norm", "norm.ScalarOpt_dim")
def norm(
    x: Tensor, ord: float | None = 2, dim: Dims = None, keepdim: bool = False, dtype: Dtype = None
) -> Tensor:
    require(ord not in (0, -math.inf) and (dtype or x.dtype) == FLOAT)
    if ord in (1, math.inf):
        return x.map("abs").reduce("sum" if ord == 1 else "amax", dim, keepdim)
    if ord is None or ord == 2:
        return total(x * x, dim, keepdim).map("sqrt")
    return power(total(power(x.map("abs"), ord), dim, keepdim), 1 / ord)


@lowers("linalg_norm.default")
def vector_norm(
    x: Tensor,
    ord: float | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Dtype = None,
) -> Tensor:
    require(ord is None or len(x.axes(dim)) == 1)
    return norm(x, ord, dim, keepdim, dtype)


@lowers("softmax.int")
def softmax(x: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    require((dtype or x.dtype) == FLOAT)
    return x.to(FLOAT).rowwise("softmax", dim)


@lowers("log_softmax.int")
def log_softmax(x: Tensor, dim: int, dtype: Dtype = None) -> Tensor:
    require((dtype or x.dtype) == x.dtype == FLOAT)
    shifted = x - x.reduce("amax", dim, True)
    return shifted - total(shifted.map("exp"), dim, True).map("log")


lowers("_softmax")(lambda x, dim, half_to_float: softmax(x, dim))
lowers("_log_softmax")(lambda x, dim, half_to_float: log_softmax(x, dim))


@lowers("logsumexp")
def logsumexp(x: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    largest = clamp(x.to(FLOAT).reduce("amax", dim, True), -_LARGEST, _LARGEST)
    result = total((x - largest).map("exp"), dim, True).map("log") + largest
    return result if keepdim else result.without(x.axes(dim))
