"""Runs a model on jagged tensors whose flat values are padded matrices, laid out end to end.

Code that treats each value by itself, as a lookup or a linear layer does, needs no help. This mode
follows which tensors are a key's values, lengths and offsets, and steps in wherever bags are read.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary
from torchrec.sparse.jagged_tensor import JaggedTensor

from embserve.convert.export.symbolic_sizes import is_fixed
from embserve.convert.export.user_lines import calling
from embserve.convert.torchrec.needs import PAD_FIRST, Needs
from embserve.convert.torchrec.padded import Padded, with_length
from embserve.errors import ModelError
from embserve.model.graph import find_all

# `starts` and `ends` are the offsets without the last, and without the first.
_Kind = Literal["values", "ones", "positions", "lengths", "offsets", "starts", "ends", "longest"]
_MARKS = "offsets", "starts", "ends"
_CASTS = frozenset(
    [
        "to",
        "type",
        "type_as",
        "long",
        "int",
        "float",
        "half",
        "double",
        "cpu",
        "cuda",
        "contiguous",
        "clone",
        "detach",
    ]
)
_POINTWISE = _CASTS | frozenset(
    [
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "rdiv",
        "floor_divide",
        "floordiv",
        "remainder",
        "mod",
        "fmod",
        "pow",
        "abs",
        "neg",
        "sqrt",
        "exp",
        "log",
        "log1p",
        "sigmoid",
        "tanh",
        "clamp",
        "clamp_min",
        "clamp_max",
        "clip",
        "and",
        "bitwise_and",
    ]
)
_FIRST_TO_ROWS = frozenset(["to", "type_as", "expand_as", "view_as"])


@dataclass(frozen=True)
class _Role:
    kind: _Kind
    key: str = ""
    matrix: Tensor | None = None  # The same values by row, if they are at hand.
    is_sent: bool = False  # They are the request's own ids or weights, padded with zeros.
    # Stands for the same values in whole bags, which the server pools without padding them.
    bags: Tensor | None = None
    number: Any = None  # The value of a `longest`, as a size.


class FlatValues(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.needs = Needs()
        self._padded: dict[str, Padded] = {}
        self._roles: Any = WeakIdKeyDictionary()
        self._parts: Any = WeakIdKeyDictionary()  # Of a tensor that holds several keys, by key.
        self._flat: Any = WeakIdKeyDictionary()  # The keys from whose flat values a tensor comes.
        self._reshaped_at: dict[str, str] = {}
        # Each of these handles one key at a time.
        self._handlers: dict[str, Callable[..., Any]] = {
            "embedding": self._look_up,
            "embedding_bag": self._pool,
            "jagged_to_padded_dense": self._pad,
            "jagged_1d_to_dense": self._pad_one_level,
            "jagged_2d_to_dense": self._pad_one_level,
            "asynchronous_complete_cumsum": self._offsets,
            "offsets_range": self._positions,
        }

    def bag(
        self, key: str, padded: Padded, weights: Tensor | None, bags: Sequence[Tensor]
    ) -> JaggedTensor:
        """Returns a key's jagged tensor. `bags` stand for its whole bags of ids and of weights."""
        self._padded[key] = padded
        matrices = [padded.ids] if weights is None else [padded.ids, weights]
        flat = [
            self._flattened(_Role("values", key, matrix, is_sent=True, bags=whole))
            for matrix, whole in zip(matrices, bags, strict=True)
        ]
        return JaggedTensor(*flat, lengths=self._as(padded.lengths, _Role("lengths", key)))

    def by_key(self, joined: Tensor, count: int) -> list[Tensor]:
        if len(parts := self._parts.get(joined, [joined])) != count:
            raise ModelError(
                "a KeyedJaggedTensor's keys can't be told apart in tensors that the model has "
                "computed: change each key's JaggedTensor, and join them with `from_jt_dict`"
            )
        return list(parts)

    def number(self, size: Any) -> Any:
        """Turns the result of `lengths.max()` into a size that export can follow."""
        return role.number if (role := self._role(size, "longest")) else size

    def manage(self, ids: Tensor, path: str) -> None:
        """Notes that a managed-collision module maps these ids, which the server will do."""
        role = self._role(ids, "values")
        if not (role and role.is_sent):
            raise ModelError(
                "the model changes ids before its managed-collision module maps them: change them "
                "before the model gets them"
            )
        if role.key not in self.needs.maps:
            # Raw ids are no rows. Later runs, such as export's, are given zeros to begin with.
            for own in find_all(Tensor, [role.matrix, role.bags]):
                own.zero_()
        if self.needs.maps.setdefault(role.key, path) != path:
            raise ModelError(f"two managed-collision maps read {role.key!r}: give each its own key")

    def finish(self, results: Sequence[Tensor]) -> None:
        for key in self._keys_behind(results):
            self.needs.unpadded[key] = self._reshaped_at.get(key, "")

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return self._call(func, args, kwargs or {})

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        name = getattr(func, "__name__", "").removesuffix(".default")
        is_fbgemm = str(func).startswith("fbgemm.")
        tensors = find_all(Tensor, [args, *kwargs.values()])
        if not (is_fbgemm or name == "ones" or any(map(self._is_followed, tensors))):
            return func(*args, **kwargs)
        joined = [own for own in tensors if own in self._parts]
        by_key = name in self._handlers or name == "diff" or name.strip("_") in _POINTWISE
        if joined and by_key and all(own.dim() != 1 or own in self._parts for own in tensors):
            return self._for_each_key(func, args, kwargs, len(self._parts[joined[0]]))
        if name in self._handlers and (is_fbgemm or func is getattr(functional, name)):
            return self._handlers[name](*args, **kwargs)
        if is_fbgemm:
            raise ModelError(f"embserve has no {func}: {PAD_FIRST}")
        known = self._on_marks(name, args, kwargs) if args else None
        known = self._on_values(name, *args, **kwargs) if known is None else known
        return self._plain(func, name, args, kwargs, tensors) if known is None else known

    def _for_each_key(self, func: Any, args: Any, kwargs: Mapping[str, Any], count: int) -> Tensor:
        results = []
        for index in range(count):

            def part(own: Tensor, index: int = index) -> Tensor:
                return self.by_key(own, count)[index] if own in self._parts else own

            results.append(self._call(func, *pytree.tree_map_only(Tensor, part, (args, kwargs))))
        return self._joined(results)

    def _joined(self, tensors: Sequence[Tensor]) -> Tensor:
        joined = torch.cat(list(tensors))
        self._parts[joined] = [part for own in tensors for part in self._parts.get(own, [own])]
        self._flat[joined] = self._keys_behind(tensors)
        return joined

    def _on_marks(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Follows the usual ways between offsets, lengths and the longest length."""
        role = self._roles.get(args[0]) if torch.is_tensor(args[0]) else None
        if role is None:
            return None
        lengths = self._padded[role.key].lengths if role.key else None
        match role.kind, name, *args[1:]:
            case "offsets", "diff":
                return lengths
            case "offsets", "__getitem__", slice(start=None | 0, stop=-1, step=None):
                return self._as(args[0][:-1], replace(role, kind="starts"))
            case "offsets", "__getitem__", slice(start=1, stop=None, step=None):
                return self._as(args[0][1:], replace(role, kind="ends"))
            case "ends", "sub", other if self._role(other, "starts") == replace(
                role, kind="starts"
            ):
                return lengths
            case "lengths", "max" if not kwargs:
                self.needs.has_free_length = True
                number = self._padded[role.key].length
                return self._as(args[0].max(), replace(role, kind="longest", number=number))
            case "longest", "item":
                return role.number
            case "longest", "clamp" | "clamp_min" | "clamp_max", *bounds:
                names = ["max"] if name == "clamp_max" else ["min", "max"]
                given, number = dict(zip(names, bounds, strict=False)) | dict(kwargs), role.number
                for bound, choose in ("min", torch.sym_max), ("max", torch.sym_min):
                    number = number if given.get(bound) is None else choose(number, given[bound])
                return self._as(args[0].clamp(**given), replace(role, number=number))
        return None

    def _on_values(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Follows keys into and out of a tensor that holds several, and finds position weights."""
        first, *rest = *args, *kwargs.values()
        if name in ("cat", "concat") and rest in ([], [0]):
            return self._joined(first)
        if name == "split" and (parts := self._parts.get(first)):
            sizes = rest[0] if isinstance(rest[0], list | tuple) else [rest[0]] * len(parts)
            return (
                tuple(parts) if list(map(str, sizes)) == [str(p.shape[0]) for p in parts] else None
            )
        if name in ("gather", "index_select", "__getitem__") and first.dim() == 1:
            positions = next(filter(None, (self._role(own, "positions") for own in rest)), None)
            return self._position_weights(first, positions.key) if positions else None
        return None

    def _plain(
        self, func: Any, name: str, args: Any, kwargs: Mapping[str, Any], tensors: list[Tensor]
    ) -> Any:
        """Runs a call as it is, and notes what its result is."""
        if name == "arange":
            args = [self.number(own) for own in args]
        result = func(*args, **kwargs)
        made, role = find_all(Tensor, result), self._roles.get(tensors[0]) if tensors else None
        if name == "ones":
            return self._as(result, _Role("ones")) if result.dim() == 1 else result
        if not made or name.startswith("new_"):
            return result
        if result is tensors[0]:
            if name.endswith("_"):
                self._changed_in_place(result)
        elif (
            role and name in _CASTS and not any(t.is_floating_point() for t in (result, tensors[0]))
        ):
            self._roles[result] = role
        elif any(self._role(part, *_MARKS) for t in tensors for part in self._parts.get(t, [t])):
            raise ModelError(f"the model computes with a jagged tensor's offsets: {PAD_FIRST}")
        elif role and role.bags is not None and name.strip("_") in _POINTWISE:
            if len(tensors) == 1 or name in _CASTS:
                own = pytree.tree_map(lambda t: role.bags if t is tensors[0] else t, (args, kwargs))
                self._roles[result] = _Role("values", role.key, bags=func(*own[0], **own[1]))
        read = tensors[:1] if name in _FIRST_TO_ROWS else tensors
        self._follow(made, [own for own in read if self._flat.get(own)])
        return result

    def _changed_in_place(self, tensor: Tensor) -> None:
        role = self._roles.pop(tensor, None)
        if tensor in self._parts or (role and (role.is_sent or role.kind == "lengths")):
            raise ModelError("the model changes a jagged tensor in place: make a new one")

    def _follow(self, made: Sequence[Tensor], flat: Sequence[Tensor]) -> None:
        keys = self._keys_behind(flat)
        self._flat.update((own, keys) for own in made if keys)
        if len(flat) > 1 and not any(own in self._parts for own in flat):
            self.needs.link(keys)
        if flat and str(made[0].shape[:1]) != str(flat[0].shape[:1]):
            self._reshaped_at = dict.fromkeys(keys, calling(sys._getframe())) | self._reshaped_at

    def _look_up(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor:
        keys = self._keys_behind([ids])
        if not keys or ids.dim() != 1:
            vectors = functional.embedding(ids, table, **options)
            self._flat[vectors] = self._keys_behind([ids, table])
            return vectors
        key = min(keys)
        vectors = functional.embedding(self._filled(ids, key, 0), table, **options)
        return self._flattened(_Role("values", key, vectors))

    def _pool(self, ids: Tensor, table: Tensor, **options: Any) -> Tensor:
        offsets, weights = options.pop("offsets"), options.pop("per_sample_weights")
        if offsets is None:
            pooled = functional.embedding_bag(ids, table, per_sample_weights=weights, **options)
            self._flat[pooled] = self._keys_behind([ids, weights])
            return pooled
        key = self._key_of(offsets, "offsets" if options.pop("include_last_offset") else "starts")
        given = [ids] if weights is None or self._role(weights, "ones") else [ids, weights]
        roles = [self._role(own, "values") for own in given]
        bags = [role.bags for role in roles if role and role.key == key and role.bags is not None]
        modes = ("sum",) if given[1:] else ("sum", "mean")
        if len(bags) == len(given) and options["mode"] in modes:
            return functional.embedding_bag(
                bags[0], table, per_sample_weights=bags[1] if bags[1:] else None, **options
            )
        self.needs.whole.add(key)
        by_row = self._by_row(weights, key) if given[1:] else None
        return self._padded[key].pooled(self._filled(ids, key, 0), table, by_row, **options)

    def _pad(
        self, values: Tensor, offsets: Any, max_lengths: Any, padding_value: float = 0
    ) -> Tensor:
        if len(offsets) != 1:
            raise ModelError("a jagged tensor may have only one level of offsets: pad the others")
        key, length = self._key_of(offsets[0], "offsets"), self.number(max_lengths[0])
        length = int(length) if is_fixed(length) else length
        self.needs.has_free_length |= not is_fixed(length)
        self.needs.padded[key] = max(self.needs.padded.get(key, 1), is_fixed(length) and length)
        return with_length(self._filled(values, key, padding_value), length, padding_value)

    def _pad_one_level(
        self, values: Tensor, offsets: Tensor, max_sequence_length: Any, padding_value: float = 0
    ) -> Tensor:
        return self._pad(values, [offsets], [max_sequence_length], padding_value)

    def _offsets(self, t_in: Tensor) -> Tensor:
        key = self._key_of(t_in, "lengths")
        return self._as(t_in.new_zeros(t_in.shape[0] + 1), _Role("offsets", key))

    def _positions(self, offsets: Tensor, range_size: Any) -> Tensor:
        key = self._key_of(offsets, "offsets", "starts")
        padded = self._padded[key]
        return self._flattened(_Role("positions", key, padded.places().expand(padded.ids.shape)))

    def _position_weights(self, weights: Tensor, key: str) -> Tensor:
        padded, count = self._padded[key], int(weights.shape[0])
        self.needs.bounds[key] = min(self.needs.bounds.get(key, count), count)
        picked = weights.index_select(0, padded.places().clamp(max=count - 1))
        return self._flattened(_Role("values", key, picked.expand(padded.ids.shape)))

    def _filled(self, flat: Tensor, key: str, padding: float) -> Tensor:
        role, matrix = self._role(flat, "values"), self._by_row(flat, key)
        is_filled = role and role.is_sent and role.key == key and padding == 0
        return matrix if is_filled else self._padded[key].filled(matrix, padding)

    def _by_row(self, flat: Tensor, key: str) -> Tensor:
        self.needs.link(self._keys_behind([flat]) | {key})
        role = self._roles.get(flat)
        return role.matrix if role and role.matrix is not None else self._padded[key].by_row(flat)

    def _flattened(self, role: _Role) -> Tensor:
        assert role.matrix is not None
        flat = self._as(role.matrix.flatten(0, 1), role)
        self._flat[flat] = frozenset([role.key])
        return flat

    def _key_of(self, tensor: Tensor, *kinds: _Kind) -> str:
        if role := self._role(tensor, *kinds):
            return role.key
        raise ModelError(
            "the model divides values into bags by lengths or offsets that it has computed: use a "
            "key's own `lengths()` or `offsets()`, and cut or mask the bags after padding them"
        )

    def _keys_behind(self, tensors: Sequence[Any]) -> frozenset[str]:
        return frozenset().union(*(self._flat.get(t, ()) for t in find_all(Tensor, list(tensors))))

    def _is_followed(self, tensor: Tensor) -> bool:
        return tensor in self._roles or tensor in self._parts or bool(self._flat.get(tensor))

    def _role(self, value: Any, *kinds: str) -> _Role | None:
        role: _Role | None = self._roles.get(value) if torch.is_tensor(value) else None
        return role if role and role.kind in kinds else None

    def _as(self, tensor: Tensor, role: _Role) -> Tensor:
        self._roles[tensor] = role
        return tensor
