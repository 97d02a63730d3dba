"""Computes the operations that read one key's bags, and notes what each needs of that key."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torchrec.sparse.jagged_tensor import JaggedTensor

from embserve.convert.export.symbolic_sizes import is_fixed
from embserve.convert.torchrec.ledger import Ledger, Role
from embserve.convert.torchrec.needs import Needs
from embserve.convert.torchrec.padded import Padded, with_length
from embserve.errors import ModelError


class BagOperations:
    def __init__(self) -> None:
        self.ledger, self.needs = Ledger(), Needs()
        self.padded: dict[str, Padded] = {}
        self._sent_ids: dict[str, Role] = {}
        # These stand for the operations of these names in torch and FBGEMM, with their arguments.
        self.by_name: dict[str, Callable[..., Tensor]] = {
            "embedding": self._look_up,
            "embedding_bag": self._pool,
            "jagged_to_padded_dense": self._pad,
            "jagged_1d_to_dense": self._pad_one_level,
            "jagged_2d_to_dense": self._pad_one_level,
            "asynchronous_complete_cumsum": self._offsets,
            "offsets_range": self._positions,
        }

    def bag(
        self,
        key: str,
        padded: Padded,
        weights: Tensor | None,
        whole: Sequence[Tensor],
        raw: Tensor | None,
    ) -> JaggedTensor:
        """Returns a key's jagged tensor. `whole` stand for its whole bags of ids and of weights.

        A managed key's ids also depend on `raw`, so the graph shows if it reads them unmapped.
        """
        matrices = [padded.ids] if weights is None else [padded.ids, weights]
        roles = [
            Role("values", key, matrix, is_sent=True, bags=bags)
            for matrix, bags in zip(matrices, whole, strict=True)
        ]
        self.padded[key], self._sent_ids[key] = padded, roles[0]
        if raw is not None:
            roles[0] = replace(roles[0], matrix=padded.ids + raw, bags=whole[0] + raw)
        lengths = self.ledger.noted(padded.lengths, Role("lengths", key))
        return JaggedTensor(*map(self.ledger.flattened, roles), lengths=lengths)

    def mapped(self, ids: Tensor, path: str) -> Tensor:
        """Stands for the managed-collision module at `path`, whose work the server will do."""
        role = self.ledger.role(ids, "values")
        if not (role and role.is_sent):
            raise ModelError(
                "the model changes ids before its managed-collision module maps them: change them "
                "before the model gets them"
            )
        is_first_run, sent = role.key not in self.needs.maps, self._sent_ids[role.key]
        if self.needs.maps.setdefault(role.key, path) != path:
            raise ModelError(f"two managed-collision maps read {role.key!r}: give each its own key")
        if is_first_run:  # Raw ids are no rows. Later runs are given zeros to begin with.
            zeros = {name: torch.zeros_like(getattr(sent, name)) for name in ("matrix", "bags")}
            sent = self._sent_ids[role.key] = replace(sent, **zeros)  # type: ignore[arg-type]
        return self.ledger.flattened(sent)

    def longest(self, lengths: Tensor, keys: Sequence[str]) -> Tensor:
        """Stands for `lengths.max()`, where `lengths` are those of these keys."""
        self.needs.has_free_length = True
        self.needs.padded = dict.fromkeys(keys, 1) | self.needs.padded
        number = reduce(torch.sym_max, (self.padded[key].length for key in keys))
        return self.ledger.noted(lengths.max(), Role("longest", number=number))

    def position_weights(self, weights: Tensor, key: str) -> Tensor:
        padded, count = self.padded[key], int(weights.shape[0])
        self.needs.bounds[key] = min(self.needs.bounds.get(key, count), count)
        picked = weights.index_select(0, padded.places().clamp(max=count - 1))
        return self.ledger.flattened(Role("values", key, picked.expand(padded.ids.shape)))

    def _look_up(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor:
        keys = self.ledger.keys_behind([ids])
        if not keys or ids.dim() != 1:
            vectors = functional.embedding(ids, table, **options)
            self.ledger.flat[vectors] = self.ledger.keys_behind([ids, table])
            return vectors
        vectors = functional.embedding(self._filled(ids, min(keys), 0), table, **options)
        return self.ledger.flattened(Role("values", min(keys), vectors))

    def _pool(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor:
        ledger = self.ledger
        offsets, weights = options.pop("offsets"), options.pop("per_sample_weights")
        if offsets is None:
            pooled = functional.embedding_bag(ids, table, per_sample_weights=weights, **options)
            ledger.flat[pooled] = ledger.keys_behind([ids, weights])
            return pooled
        key = ledger.key_of(offsets, "offsets" if options.pop("include_last_offset") else "starts")
        given = [ids] if weights is None or ledger.role(weights, "ones") else [ids, weights]
        roles = [ledger.role(own, "values") for own in given]
        bags = [role.bags for role in roles if role and role.key == key and role.bags is not None]
        modes = ("sum",) if given[1:] else ("sum", "mean")
        if len(bags) == len(given) and options["mode"] in modes:
            return functional.embedding_bag(
                bags[0], table, per_sample_weights=bags[1] if bags[1:] else None, **options
            )
        self.needs.whole.add(key)
        by_row = self._by_row(weights, key) if given[1:] else None
        return self.padded[key].pooled(self._filled(ids, key, 0), table, by_row, **options)

    def _pad(
        self, values: Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0
    ) -> Tensor:
        if len(offsets) != 1:
            raise ModelError("a jagged tensor may have only one level of offsets: pad the others")
        key, length = self.ledger.key_of(offsets[0], "offsets"), self.ledger.number(max_lengths[0])
        length = int(length) if is_fixed(length) else length
        self.needs.has_free_length |= not is_fixed(length)
        self.needs.padded[key] = max(self.needs.padded.get(key, 1), is_fixed(length) and length)
        return with_length(self._filled(values, key, padding_value), length, padding_value)

    def _pad_one_level(
        self, values: Tensor, offsets: Tensor, max_sequence_length: Any, padding_value: float = 0
    ) -> Tensor:
        return self._pad(values, [offsets], [max_sequence_length], padding_value)

    def _offsets(self, t_in: Tensor) -> Tensor:
        role = Role("offsets", self.ledger.key_of(t_in, "lengths"))
        return self.ledger.noted(t_in.new_zeros(t_in.shape[0] + 1), role)

    def _positions(self, offsets: Tensor, range_size: Any) -> Tensor:
        key = self.ledger.key_of(offsets, "offsets", "starts")
        places = self.padded[key].places().expand(self.padded[key].ids.shape)
        return self.ledger.flattened(Role("positions", key, places))

    def _filled(self, flat: Tensor, key: str, padding: float) -> Tensor:
        role, matrix = self.ledger.role(flat, "values"), self._by_row(flat, key)
        is_filled = role and role.is_sent and role.key == key and padding == 0
        return matrix if is_filled else self.padded[key].filled(matrix, padding)

    def _by_row(self, flat: Tensor, key: str) -> Tensor:
        self.needs.link(self.ledger.keys_behind([flat]) | {key})
        role = self.ledger.role(flat, "values", "positions")
        return role.matrix if role and role.matrix is not None else self.padded[key].by_row(flat)
