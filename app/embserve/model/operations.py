"""The operations that a stored graph may name. None touches a file, draws a random number, or
gives a shape that depends on values."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from embserve.errors import ModelError

# Each takes the rows of a batch as they are, and changes only how they are indexed.
RESHAPES = frozenset(["view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten"])
VIEWS = RESHAPES | {
    *("alias", "detach", "diagonal", "expand", "narrow", "permute", "select", "slice", "split"),
    *("split_with_sizes", "t", "transpose", "unbind", "unfold"),
}
_ATEN = VIEWS | {
    # Making, joining and picking.
    *("_to_copy", "arange", "cat", "clone", "constant_pad_nd", "copy", "embedding", "eye", "fill"),
    *("flip", "full", "full_like", "gather", "index", "index_select", "lift_fresh_copy"),
    *("masked_fill", "new_full", "new_ones", "new_zeros", "one_hot", "ones", "ones_like", "repeat"),
    *(
        "roll",
        "scalar_tensor",
        "scatter",
        "scatter_add",
        "select_scatter",
        "slice_scatter",
        "stack",
    ),
    *("sym_numel", "sym_size", "tril", "tril_indices", "triu", "triu_indices", "where", "zeros"),
    "zeros_like",
    # Arithmetic, comparison and logic.
    *("abs", "add", "addcdiv", "addcmul", "ceil", "clamp", "clamp_max", "clamp_min", "cos", "div"),
    *(
        "erf",
        "exp",
        "expm1",
        "floor",
        "floor_divide",
        "fmod",
        "lerp",
        "log",
        "log10",
        "log1p",
        "log2",
    ),
    *("logit", "maximum", "minimum", "mul", "nan_to_num", "neg", "pow", "reciprocal", "remainder"),
    *("round", "rsqrt", "rsub", "sign", "sin", "sqrt", "square", "sub", "trunc"),
    *("bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "bucketize", "eq", "ge", "gt"),
    *(
        "isinf",
        "isnan",
        "le",
        "logical_and",
        "logical_not",
        "logical_or",
        "logical_xor",
        "lt",
        "ne",
    ),
    "searchsorted",
    # Activations and normalization.
    *("_log_softmax", "_prelu_kernel", "_softmax", "celu", "elu", "gelu", "glu", "hardsigmoid"),
    *("hardswish", "hardtanh", "leaky_relu", "log_sigmoid", "log_softmax", "mish", "prelu", "relu"),
    *("relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "tanh"),
    *("_native_batch_norm_legit_no_training", "group_norm", "layer_norm", "native_layer_norm"),
    "rms_norm",
    # Reductions.
    *("all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "linalg_vector_norm"),
    *("logsumexp", "max", "mean", "min", "norm", "prod", "sort", "std", "sum", "topk", "var"),
    # Products.
    *(
        "addmm",
        "baddbmm",
        "bilinear",
        "bmm",
        "conv1d",
        "conv2d",
        "convolution",
        "cosine_similarity",
    ),
    *("einsum", "linear", "matmul", "mm", "mv", "scaled_dot_product_attention", "tensordot"),
}
# Arithmetic on sizes, and picking one part of a result.
_PYTHON: dict[str, Callable[..., Any]] = {
    f"operator.{name}": getattr(operator, name)
    for name in ("add", "floordiv", "getitem", "mod", "mul", "neg", "sub", "truediv")
} | {"torch.sym_float": float, "torch.sym_max": max, "torch.sym_min": min}


def family(op: str) -> str:
    """`linear` for `aten.linear.default`. Others keep their whole name."""
    return op.split(".")[1] if op.startswith("aten.") else op


def resolve(op: str) -> Callable[..., Any]:
    if op in _PYTHON:
        return _PYTHON[op]
    match op.split("."):
        case ["aten", name, overload] if name in _ATEN:
            packet = getattr(torch.ops.aten, name)
            if overload in packet.overloads() and not getattr(packet, overload)._schema.is_mutable:
                function: Callable[..., Any] = getattr(packet, overload)
                return function
    raise ModelError(f"the operation {op} is not one that embserve can store or run")
