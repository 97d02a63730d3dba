"""Makes cases by running a TorchRec model's own `forward` on real jagged tensors."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor

from embserve.convert.expected_outputs import Case
from embserve.convert.export.cut import Cut
from embserve.convert.export.lengths import Call
from embserve.convert.export.reference import Batch, Original, pick
from embserve.convert.managed import ManagedMap
from embserve.convert.torchrec.example import Example
from embserve.convert.torchrec.needs import Needs
from embserve.model.graph import Ref
from embserve.model.manifest import Manifest
from embserve.storage.vocabulary_file import NO_KEY

_VARIED_ROWS = 6
_LONGEST_PROBE = 10_000
_BRANCHES_ON_EMPTY = (
    "the model seems to branch on whether a key has any ids, so a row's answer would depend on its "
    "batch: choose for each row, as in `torch.where(lengths[:, None] > 0, warm, cold)`"
)
_CAPS = (
    "the model seems to branch on the longest bag's length: cap it without an `if`, as "
    "`to_padded_dense(50)` and `min(longest, 50)` do"
)


class JaggedOriginal(Original):
    def __init__(
        self,
        cut: Cut,
        call: Call,
        masked: Collection[str],
        example: Example,
        needs: Needs,
        maps: Mapping[str, ManagedMap],
    ) -> None:
        """`maps` has the managed-collision map of each key that has one."""
        self._given, self._needs, self._maps = example, needs, maps
        super().__init__(cut, call, masked)

    def cases(self, manifest: Manifest) -> list[Case]:
        cases = super().cases(manifest)
        for name, most, advice in self._other_lengths(manifest):
            batch = self._with_bags_up_to(most, manifest)
            # The model was traced on one length, so the server must not refuse these cases.
            own = self._cases(f"a batch of {name}", batch, manifest, made_up=False)
            cases += [replace(case, advice=advice or case.advice) for case in own]
        return cases

    def _other_lengths(self, manifest: Manifest) -> Iterator[tuple[str, int, str]]:
        padded = [view.length for view in manifest.views if isinstance(view.length, int)]
        seen = max(len(row) for key in self._given.bags for row in self._example[key])
        yield "short bags", 3, ""
        yield "longer bags", seen + 2, ""
        yield "much longer bags", 2 * max([seen, *padded]) + 3, ""
        yield "empty bags", 0, _BRANCHES_ON_EMPTY
        for length in self._cut.lengths.values():
            if length.highest < _LONGEST_PROBE:
                yield f"bags of up to {length.highest + 9:.0f} ids", int(length.highest) + 9, _CAPS

    def _with_bags_up_to(self, most: int, manifest: Manifest) -> Batch:
        batch = pick(self._example, [row % self._cut.rows for row in range(_VARIED_ROWS)])
        lengths: dict[frozenset[str], list[int]] = {}
        for spec in (spec for spec in manifest.inputs if spec.kind == "bag"):
            spread = torch.linspace(0, most, _VARIED_ROWS).long().roll(len(lengths))
            own = spread.clamp(*spec.ids_per_row or (0, most)).tolist()
            own = lengths.setdefault(self._needs.group_of(spec.name), own)
            for part in {spec.name, f"{spec.name}.weights"} & batch.keys():
                batch[part] = [self._drawn(self._example[part], count) for count in own]
        return batch

    def _drawn(self, rows: list[torch.Tensor], count: int) -> torch.Tensor:
        """Draws from the example's own values, since those are sure to be valid."""
        values = torch.cat(rows) if any(map(len, rows)) else rows[0].new_zeros(1)
        return values[torch.randint(len(values), (count,), generator=self._random)]

    def _randomized(self, batch: Batch, manifest: Manifest) -> Batch:
        varied = super()._randomized(batch, manifest)
        for key, own in self._maps.items():
            raw = (torch.from_numpy(own.keys)[rows.long()] for rows in varied[key])
            # An empty row's number, and the number after a known id, are probably unknown ids.
            pairs = zip(raw, varied[key], strict=True)
            varied[key] = [
                torch.where(ids == NO_KEY, r, ids + (r % 4 == 0)).to(r) for ids, r in pairs
            ]
        return varied

    def _example_rows(self) -> Batch:
        tensors, rows = self._given.tensors, {ref.name for ref in self._cut.tensors}
        batch = {name: list(tensor.cpu()) for name, tensor in tensors.items() if name in rows}
        for key, bag in self._given.bags.items():
            for name, flat in (key, bag.values()), (f"{key}.weights", bag.weights_or_none()):
                if flat is not None:
                    lengths = bag.lengths().tolist()
                    batch[name] = list(flat[: sum(lengths)].cpu().split(lengths))
        return batch

    def _inputs(self, batch: Batch) -> dict[Ref, Any]:
        tensors = {name: torch.stack(batch[name]) for name in self._given.tensors if name in batch}
        bags = {
            key: JaggedTensor(
                torch.cat(batch[key]),
                torch.cat(batch[f"{key}.weights"]) if f"{key}.weights" in batch else None,
                torch.tensor([len(row) for row in batch[key]], dtype=like.lengths().dtype),
            )
            for key, like in self._given.bags.items()
        }
        return {
            Ref("input", str(i)): own for i, own in enumerate(self._given.leaves(tensors, bags))
        }

    def _request(self, batch: Batch, manifest: Manifest) -> dict[str, torch.Tensor]:
        request = super()._request(batch, manifest)
        return request | {key: own.rows_of(request[key]) for key, own in self._maps.items()}

    def _near_ties(self, inputs: dict[Ref, Any]) -> list[torch.Tensor]:
        return []  # The cut program has no real tables to rank with.
