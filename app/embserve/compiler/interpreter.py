"""Runs a stage in torch, one operation at a time. It is what the compiler's results must equal."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from embserve import torch_errors
from embserve.errors import BadIndexError, first_line
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, Stage, substitute
from embserve.model.table_product import TABLE_PRODUCT

Values = dict[Ref, Any]

_SHORT_NAMES = {"float32": "fp32", "float64": "fp64", "float16": "fp16", "bfloat16": "bf16"}
_CPU_ISA = torch.backends.cpu.get_cpu_capability().lower()
_CPU = torch.device("cpu")
_STRICT_VIEWS = {"aten.view.default", "aten._unsafe_view.default"}
_NO_KERNEL = allowed_ops.VIEWS | allowed_ops.SIZES


class Kernel(NamedTuple):
    """A kernel that ran, with its device and dtypes, as a request's trace lists it."""

    op: str
    device: str
    isa: str
    ids: str
    rows: str
    accumulator: str
    output: str


class TorchStep:
    def __init__(self, node: Node) -> None:
        self.node = node
        self._result = node.ref
        # Strides may differ from those at export. Then `view` would fail, while `reshape` copies.
        op = "aten.reshape.default" if node.op in _STRICT_VIEWS else node.op
        self._function = allowed_ops.resolve(op)
        is_aten = op.startswith("aten.")
        self._name = f"aten.{node.family}" if is_aten else op
        self.computes = op == TABLE_PRODUCT or (is_aten and node.family not in _NO_KERNEL)

    def run(self, values: Values, ran: list[Kernel]) -> None:
        """Adds the node's result to `values`, and the kernel that it ran to `ran`."""
        fetch = values.__getitem__
        kwargs = {key: substitute(value, fetch) for key, value in self.node.kwargs.items()}
        try:
            result = self._call(substitute(self.node.args, fetch), kwargs, values)
        except (IndexError, RuntimeError) as error:
            if torch_errors.is_bad_index(error):
                raise BadIndexError(self.node.name, first_line(error)) from error
            raise
        values[self._result] = result
        first = result[0] if isinstance(result, tuple | list) else result
        if self.computes and isinstance(first, torch.Tensor):
            dtype = str(first.dtype).removeprefix("torch.")
            device, isa = ("cpu", _CPU_ISA) if first.is_cpu else (str(first.device), "")
            ran.append(Kernel(self._name, device, isa, "", "", "", _SHORT_NAMES.get(dtype, dtype)))

    def _call(self, args: list[Any], kwargs: dict[str, Any], values: Values) -> Any:
        return self._function(*args, **kwargs)


class Interpreter:
    """Runs a stage's nodes in order. It never changes, so many threads may call it at once."""

    def __init__(
        self,
        stage: Stage,
        constants: Mapping[str, torch.Tensor],
        device: torch.device = _CPU,
        make_step: Callable[[Node], TorchStep] = TorchStep,
    ) -> None:
        self._outputs = stage.outputs
        self._steps = [make_step(node) for node in stage.nodes]
        self._constants: Values = {r: constants[r.name].to(device) for r in stage.reads("constant")}
        self._constants[DEVICE] = device
        last_reads = {ref: index for index, node in enumerate(stage.nodes) for ref in node.reads()}
        self._freed: list[list[Ref]] = [[] for _ in stage.nodes]
        for ref in last_reads.keys() - stage.outputs.values():
            self._freed[last_reads[ref]].append(ref)

    @property
    def operations(self) -> tuple[str, ...]:
        """Names what the stage computes. Views and sizes count only if it has nothing else."""
        steps = [step for step in self._steps if step.computes] or self._steps
        return tuple(dict.fromkeys(step.node.family for step in steps))

    def __call__(self, inputs: Values, ran: list[Kernel]) -> dict[str, torch.Tensor]:
        """Returns the outputs. Every other value is freed after its last use."""
        values = self._constants | inputs
        with torch.inference_mode():
            for step, freed in zip(self._steps, self._freed, strict=True):
                step.run(values, ran)
                for ref in freed:
                    del values[ref]
        return {name: values[ref] for name, ref in self._outputs.items()}

    def evaluate(self, inputs: Values) -> Values:
        """Returns every value, including the intermediate ones. It is meant for small samples."""
        values = self._constants | inputs
        with torch.inference_mode():
            for step in self._steps:
                step.run(values, [])
        return values
