"""Presents a TorchRec model as a function of plain tensors, which export can trace."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from embserve.convert.export.entry import Entry
from embserve.convert.export.stand_ins import standing_in
from embserve.convert.export.user_lines import raised_at
from embserve.convert.torchrec import keyed
from embserve.convert.torchrec.bag_operations import BagOperations
from embserve.convert.torchrec.example import Example
from embserve.convert.torchrec.flat_values import FlatValues
from embserve.convert.torchrec.needs import PAD_FIRST, Form
from embserve.convert.torchrec.padded import Padded
from embserve.errors import ModelError, first_line

# Each of these follows a key, to name one of the surrogate's inputs. The first three become views.
IDS, WEIGHTS, LENGTHS = ":ids", ":weights", ":lengths"
# These have one column. The first two stand for whole bags, which only a pooled lookup may read.
# The last stands for a managed key's raw ids, which nothing may read.
BAG, BAG_WEIGHTS, RAW = ":bag", ":bag_weights", ":raw"


class Surrogate:
    def __init__(
        self,
        entry: Entry,
        function: Callable[..., Any] | None,
        example: Example,
        bags: BagOperations,
    ) -> None:
        """Runs the model once, to learn what it needs. Its shells must be in place."""
        self._entry, self._function, self._example, self._bags = entry, function, example, bags
        self._lengths = {key: bag.lengths() for key, bag in example.bags.items()}
        self.forms = {key: Form(max(int(own.max()), 1)) for key, own in self._lengths.items()}
        try:
            with torch.no_grad():
                self(self.inputs())
        except Exception as error:
            problem = f"the model can't run on padded bags ({first_line(error)}): {PAD_FIRST}"
            problem = str(error) if isinstance(error, ModelError) else problem
            raise ModelError(problem + raised_at(error)) from error
        self.plan()

    def plan(self) -> bool:
        """Chooses each key's form from the runs so far. Returns whether any form has changed."""
        before, self.forms = self.forms, self._bags.needs.forms(self._lengths)
        return before != self.forms

    def inputs(self) -> dict[str, Tensor]:
        inputs = {name: tensor.clone() for name, tensor in self._example.tensors.items()}
        for key, bag in self._example.bags.items():
            ids, is_managed = (
                bag.to_padded_dense(self.forms[key].length),
                key in self._bags.needs.maps,
            )
            inputs[key + IDS] = ids.long() * (not is_managed)
            inputs[key + LENGTHS] = bag.lengths().long().clone()
            inputs[key + BAG] = inputs[key + IDS].amax(1, keepdim=True)
            if is_managed:
                inputs[key + RAW] = torch.zeros_like(inputs[key + BAG])
            if bag.weights_or_none() is not None:
                inputs[key + WEIGHTS] = bag.to_padded_dense_weights(self.forms[key].length).float()
                inputs[key + BAG_WEIGHTS] = torch.ones_like(ids[:, :1], dtype=torch.float32)
        return inputs

    def __call__(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        needs, jagged = self._bags.needs, {}
        for key, form in self.forms.items():
            ids, weights = inputs[key + IDS], inputs.get(key + WEIGHTS)
            like = inputs[min(needs.group_of(key)) + IDS]
            for matrix in [ids] if weights is None else [ids, weights]:
                torch._check(matrix.shape[1] == (like.shape[1] if form.is_free else form.length))
            padded = Padded(ids, inputs[key + LENGTHS])
            whole = [inputs[name] for name in (key + BAG, key + BAG_WEIGHTS) if name in inputs]
            jagged[key] = self._bags.bag(key, padded, weights, whole, inputs.get(key + RAW))
        stand_ins = list(keyed.stand_ins(self._bags.ledger, needs.has_free_length))
        flat = FlatValues(self._bags)
        with standing_in(stand_ins, self._entry.code), flat:
            results = self._entry.call(self._example.leaves(inputs, jagged), self._function)
        for name, result in results.items():
            if not torch.is_tensor(result):
                raise ModelError(f"output {name!r} is jagged: return its `to_padded_dense()`")
        flat.finish(list(results.values()))
        return results
