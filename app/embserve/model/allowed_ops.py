"""The operations that a stored graph may use. None of them touches a file, draws a random number,
or returns a shape that depends on a tensor's values."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from embserve.errors import ModelError
from embserve.model.table_product import TABLE_PRODUCT, table_product

# These operations change a tensor's shape, but keep its elements in the same order.
RESHAPES = frozenset(["view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "flatten"])
VIEWS = RESHAPES | {
    *("alias", "detach", "diagonal", "expand", "narrow", "permute", "select", "slice", "split"),
    *("split_with_sizes", "t", "transpose", "unbind", "unfold"),
}
# These operations read only a tensor's shape, and not its values.
SIZES = frozenset(["sym_size", "sym_numel"])
_MAKING = """
    _to_copy arange cat clone column_stack concat concatenate constant_pad_nd copy diag_embed
    embedding eye fill flip full full_like gather hstack index index_put index_select
    lift_fresh_copy masked_fill new_full new_ones new_zeros one_hot ones ones_like pad repeat roll
    scalar_tensor scatter scatter_add scatter_reduce select_scatter slice_scatter stack sym_numel
    sym_size tile tril tril_indices triu triu_indices where zeros zeros_like
"""
_ARITHMETIC = """
    abs acos acosh add addcdiv addcmul asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min
    clip cos div divide erf exp exp2 expm1 floor floor_divide fmod lerp log log10 log1p log2
    logaddexp logit maximum minimum mul multiply nan_to_num neg pow reciprocal remainder round rsqrt
    rsub sign sin sqrt square sub subtract tan true_divide trunc
"""
_LOGIC = """
    __and__ __lshift__ __or__ __rshift__ __xor__ bitwise_and bitwise_left_shift bitwise_not
    bitwise_or bitwise_right_shift bitwise_xor bucketize eq ge gt isfinite isin isinf isnan le
    logical_and logical_not logical_or logical_xor lt ne searchsorted
"""
_ACTIVATIONS = """
    _log_softmax _native_batch_norm_legit_no_training _prelu_kernel _softmax celu elu gelu glu
    group_norm hardshrink hardsigmoid hardswish hardtanh instance_norm layer_norm leaky_relu
    log_sigmoid log_softmax mish native_layer_norm prelu relu relu6 rms_norm selu sigmoid silu
    softmax softplus softshrink special_expit tanh threshold
"""
_REDUCTIONS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d all amax amin any argmax argmin argsort avg_pool1d
    avg_pool2d avg_pool3d count_nonzero cummax cummin cumprod cumsum linalg_norm linalg_vector_norm
    logcumsumexp logsumexp max max_pool1d max_pool2d max_pool2d_with_indices max_pool3d mean median
    min nansum norm prod sort std std_mean sum topk var var_mean
"""
_PRODUCTS = """
    addmm baddbmm bilinear bmm cdist conv1d conv2d convolution cosine_similarity dot einsum gru
    linalg_vecdot linear lstm matmul mm mv outer pairwise_distance rnn_relu rnn_tanh
    scaled_dot_product_attention tensordot
"""
_ATEN = VIEWS.union(
    *map(str.split, [_MAKING, _ARITHMETIC, _LOGIC, _ACTIVATIONS, _REDUCTIONS, _PRODUCTS])
)
# Only this overload is allowed, because the others' result shapes depend on a tensor's values.
_OVERLOADS = {"aten.repeat_interleave.self_int"}
# Python functions for arithmetic on sizes, and for picking one of an operation's several results.
_PYTHON: dict[str, Callable[..., Any]] = {
    f"operator.{name}": getattr(operator, name)
    for name in ("add", "floordiv", "getitem", "mod", "mul", "neg", "pow", "sub", "truediv")
} | {"torch.sym_float": float, "torch.sym_max": max, "torch.sym_min": min}


def resolve(op: str) -> Callable[..., Any]:
    if function := _find(op):
        return function
    raise ModelError(f"the operation {op} is not one that embserve can store or run")


def is_allowed(op: str) -> bool:
    return _find(op) is not None


def _find(op: str) -> Callable[..., Any] | None:
    match op.split("."):
        case ["aten", name, overload] if name in _ATEN or op in _OVERLOADS:
            packet = getattr(torch.ops.aten, name)
            if overload in packet.overloads() and _is_pure_kernel(getattr(packet, overload)):
                function: Callable[..., Any] = getattr(packet, overload)
                return function
    return table_product if op == TABLE_PRODUCT else _PYTHON.get(op)


def _is_pure_kernel(overload: Any) -> bool:
    """Rejects overloads that modify an argument, and TorchScript's builtins. The builtins share
    ATen's names, but don't check for a division by zero or for a huge list."""
    return not overload._schema.is_mutable and torch._C._dispatch_has_kernel(overload.name())
