"""Runs a stage as a list of steps, each of which is a torch operation or a fused native program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from embserve import torch_errors
from embserve.errors import first_line
from embserve.model import allowed_ops
from embserve.model.graph import DEVICE, Node, Ref, Stage, substitute

Values = dict[Ref, Any]

_SHORT_NAMES = {"float32": "fp32", "float64": "fp64", "float16": "fp16", "bfloat16": "bf16"}
_CPU_ISA = torch.backends.cpu.get_cpu_capability().lower()
_CPU = torch.device("cpu")
_STRICT_VIEWS = {"aten.view.default", "aten._unsafe_view.default"}
_NO_KERNEL = allowed_ops.VIEWS | allowed_ops.SIZES


class BadIndexError(IndexError):
    def __init__(self, node: str, problem: str) -> None:
        super().__init__(problem)
        self.node = node


def one_row(ref: Ref) -> Ref:
    """Returns the key under which a value that all rows share is held as a batch of one row."""
    return Ref("node", f"one row of {ref.kind} {ref.name}")


class Kernel(NamedTuple):
    """A kernel that ran, with its device and dtypes, as a request's trace lists it."""

    op: str
    device: str
    isa: str
    ids: str
    rows: str
    accumulator: str
    output: str


class Step(Protocol):
    def run(self, values: Values, ran: list[Kernel]) -> None:
        """Adds the step's results to `values`, and the kernels that it ran to `ran`."""


class TorchStep:
    def __init__(self, node: Node, *, shared: bool = False) -> None:
        self.node = node
        self._result = node.ref
        # Strides may differ from those at export. Then `view` would fail, while `reshape` copies.
        op = "aten.reshape.default" if node.op in _STRICT_VIEWS else node.op
        self._function = allowed_ops.resolve(op)
        self._name = f"aten.{node.family}{'_shared' if shared else ''}"
        self._computes = op.startswith("aten.") and node.family not in _NO_KERNEL

    def run(self, values: Values, ran: list[Kernel]) -> None:
        fetch = values.__getitem__
        kwargs = {key: substitute(value, fetch) for key, value in self.node.kwargs.items()}
        try:
            result = self._function(*substitute(self.node.args, fetch), **kwargs)
        except (IndexError, RuntimeError) as error:
            if torch_errors.is_bad_index(error):
                raise BadIndexError(self.node.name, first_line(error)) from error
            raise
        values[self._result] = result
        first = result[0] if isinstance(result, tuple | list) else result
        if self._computes and isinstance(first, torch.Tensor):
            dtype = str(first.dtype).removeprefix("torch.")
            device, isa = ("cpu", _CPU_ISA) if first.is_cpu else (str(first.device), "")
            ran.append(Kernel(self._name, device, isa, "", "", "", _SHORT_NAMES.get(dtype, dtype)))


@dataclass(frozen=True, eq=False)
class Interpreter:
    """Runs a stage's steps in order. It is immutable, so many threads may call it at once."""

    steps: Sequence[Step]
    outputs: Mapping[str, Ref]
    constants: Values  # The values that are the same in every batch, including `DEVICE`.

    @staticmethod
    def unfused(
        stage: Stage, constants: Mapping[str, torch.Tensor], device: torch.device = _CPU
    ) -> "Interpreter":
        used = {ref: constants[ref.name].to(device) for ref in stage.reads("constant")}
        steps = [TorchStep(node) for node in stage.nodes]
        return Interpreter(steps, stage.outputs, used | {DEVICE: device})

    def evaluate(self, inputs: Values, ran: list[Kernel]) -> Values:
        """Runs all steps, and returns every value, including the intermediate ones."""
        values = self.constants | inputs
        with torch.inference_mode():
            for step in self.steps:
                step.run(values, ran)
        return values

    def __call__(self, inputs: Values, ran: list[Kernel]) -> dict[str, torch.Tensor]:
        values = self.evaluate(inputs, ran)
        return {name: values[ref] for name, ref in self.outputs.items()}
