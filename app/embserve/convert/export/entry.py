"""Presents a module or one of its methods as a function from named tensors to named tensors."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree as pytree

from embserve.convert.export import recurrent, stand_ins, structures
from embserve.convert.export.borrowing import FirstRun
from embserve.convert.export.stock_layers import Tracing
from embserve.convert.export.user_lines import raised_at
from embserve.convert.torchrec_types import is_torchrec
from embserve.errors import ModelError, first_line

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Export names every weight after its path from the `Entry`, which starts with this prefix.
PREFIX = "saved_module."


def resolve(target: Any) -> tuple[nn.Module, Callable[..., Any]]:
    """Returns the module that owns the weights, and what to call. Wrappers are taken off."""
    if isinstance(target, partial):
        owner, function = resolve(target.func)
        function = owner.forward if function is owner else function
        return owner, partial(function, *target.args, **target.keywords)
    if inspect.isfunction(target):  # `torch.compile` wraps a method in a function.
        target = inspect.unwrap(target, stop=inspect.ismethod)
    module = getattr(target, "__self__", None) if inspect.ismethod(target) else target
    if not isinstance(module, nn.Module):
        raise ModelError(
            f"embserve takes an nn.Module or one of its methods, such as `model.predict`, not a "
            f"{type(target).__name__}: put the code in a module's `forward`"
        )
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("torch.export can't trace TorchScript: save the original module")
    if target is not module and target not in (module.forward, module.__call__):
        return module, target
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if is_parallel or is_torchrec(module, "DistributedModelParallel"):
        return resolve(module.module)
    return resolve(module._orig_mod) if "_orig_mod" in module._modules else (module, module)


class Entry(nn.Module):
    """Calls the user's code with arguments of the user's own types, built around given tensors."""

    # Builds the user's arguments around the tensors.
    _fill: Callable[[Iterator[torch.Tensor]], _Arguments]

    def __init__(self, module: nn.Module, function: Callable[..., Any], example: Any) -> None:
        """Runs the function once, to learn how to pass the example. `module` must be borrowed."""
        super().__init__()
        self.saved_module = module
        # In a tuple, the function is not registered as a second submodule.
        self._function = (function,)
        signature = inspect.signature(module.forward if function is module else function)
        failures = []
        for args, kwargs in _readings(example, signature):
            self._take(args, kwargs, signature)
            try:
                with FirstRun() as first:
                    results = self.run(list(self.example.values()))
            except Exception as error:
                failures.append(error)
                continue
            if not results:
                raise ModelError(
                    "the model returns no tensor: save a method that returns its scores before "
                    "they become arrays or lists, such as `forward`"
                )
            self.first_run = first
            return
        if not failures:
            raise ModelError(f"the example doesn't fit the model's arguments, {signature}")
        problem = f"{first_line(failures[0])}{raised_at(failures[0])}"
        raise ModelError(f"the model fails on its own example: {problem}") from failures[0]

    def restore_rows(self) -> bool:
        """Gives each input of the shape [B * N, ...] the shape [B, N, ...], if there is any.

        The model still gets the flat tensor. Returns whether the example has changed.
        """
        lengths = {name: len(t) for name, t in self.example.items() if t.dim() and len(t) > 1}
        rows = min(lengths.values(), default=1)
        flat = {name for name, length in lengths.items() if length > rows and length % rows == 0}
        if not flat or self.first_run.has_flat_bags:
            return False
        fill, is_flat = self._fill, [name in flat for name in self.example]
        self._fill = lambda tensors: fill(
            t.flatten(0, 1) if own else t for t, own in zip(tensors, is_flat, strict=True)
        )
        self.example |= {name: self.example[name].unflatten(0, (rows, -1)) for name in flat}
        return True

    @property
    def code(self) -> list[stand_ins.Namespace]:
        """The globals of the model's code. As an attribute, export would replace them by copies."""
        return list(self.first_run.code.values())

    def forward(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Runs under export."""
        # Export gives each input its own batch size, and then can't simplify `(B * L) // B`. The
        # flat ids of a bag may be as many as the rows by chance.
        batches: dict[int, Any] = {}
        for name, tensor in inputs.items():
            if tensor.dim() > self.first_run.has_flat_bags:
                first = batches.setdefault(len(self.example[name]), tensor.shape[0])
                torch._check(tensor.shape[0] == first)
        replaced = stand_ins.standing_in((*stand_ins.EXACT, *recurrent.STAND_INS), self.code)
        with replaced, self.around(inputs), Tracing():
            return self.call(inputs.values())

    def around(self, inputs: Mapping[str, torch.Tensor]) -> AbstractContextManager[Any]:
        """Returns the context in which export runs the model. A diagnosis may replace it."""
        return nullcontext()

    def run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Runs the model on copies of the tensors, since a model may change its arguments."""
        with torch.no_grad():
            copies = pytree.tree_map_only(torch.Tensor, torch.clone, list(tensors))
            return list(self.call(copies).values())

    def call(
        self, tensors: Iterable[torch.Tensor], function: Callable[..., Any] | None = None
    ) -> dict[str, torch.Tensor]:
        """Calls the user's function, or another that takes the same arguments."""
        args, kwargs = self._fill(iter(tensors))
        results = structures.tensors_in((function or self._function[0])(*args, **kwargs))
        names = structures.output_names([path for path, _ in results])
        return {name: result for name, (_, result) in zip(names, results, strict=True)}

    def _take(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], signature: inspect.Signature
    ) -> None:
        names: list[str] = []
        for name, parameter in signature.parameters.items():
            is_list = parameter.kind == parameter.VAR_POSITIONAL
            names += [f"{name}_{index}" for index in range(len(args))] if is_list else [name]
        found = structures.tensors_in(dict(zip(names, args, strict=False)) | kwargs)
        if not found:
            raise ModelError("the example holds no tensors: convert arrays with `torch.as_tensor`")
        self.paths = [path for path, _ in found]
        names = structures.input_names(self.paths)
        detached = pytree.tree_map_only(torch.Tensor, torch.detach, [t for _, t in found])
        self.example: dict[str, torch.Tensor] = dict(zip(names, detached, strict=True))
        if len(self.example) < len(names):
            raise ModelError(f"two inputs would have the same name: rename one of {names}")
        self._fill = structures.filler((args, kwargs))


def _readings(example: Any, signature: inspect.Signature) -> Iterator[_Arguments]:
    """Yields the ways in which the example fits the signature, with the likeliest first."""
    fields = structures.fields_of(example) or {}
    readings: list[_Arguments] = [((), dict(fields))] if fields else []
    if isinstance(example, tuple | list):
        readings.append((tuple(example), {}))
    readings.append(((example,), {}))
    # A batch may hold more than the model takes, such as labels.
    if taken := {name: own for name, own in fields.items() if name in signature.parameters}:
        readings.append(((), taken))
    for args, kwargs in readings:
        with suppress(TypeError):
            signature.bind(*args, **kwargs)
            yield args, kwargs
