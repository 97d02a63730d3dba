"""Drafts a spec for a state dict that came without one, for the user to confirm."""

import json
import re
from collections.abc import Iterator

from embserve.convert.state_dict import managed_maps, quantized, unused
from embserve.convert.state_dict.architectures import ARCHITECTURES, recognize
from embserve.convert.state_dict.weights import Weights
from embserve.errors import ModelError


class SpecNeeded(ModelError):
    """Raised when a state dict comes without a spec. `draft` holds the text of a draft spec."""

    def __init__(self, weights: Weights) -> None:
        if not weights.tables:
            raise ModelError("the checkpoint holds no matrix that could be a table")
        self.draft = "\n".join(_lines(weights)) + "\n"
        self.to_confirm = "each feature's name, order and pooling"
        if any(quantized.is_bytes(weights.state[key]) for key in weights.tables.values()):
            self.to_confirm += ", and each quantized table's dim and dtype"
        super().__init__(f"a state dict needs a spec, since it doesn't hold {self.to_confirm}")


def _lines(weights: Weights) -> Iterator[str]:
    architecture, count = recognize(weights)
    names = list(weights.tables)
    if architecture == "dlrm_research":
        names.sort(key=lambda name: (len(name), name))
    yield "# A DRAFT. A state dict doesn't hold what is marked CONFIRM, so those values are only"
    yield "# the usual ones. Wrong ones import without complaint and give wrong scores: compare"
    yield "# them with your training code, and prove them with --check."
    yield ""
    yield f"# From the keys. One of: {', '.join(ARCHITECTURES)}."
    yield f'architecture = "{architecture}"'
    yield ""
    yield from _unused_lines(weights, architecture)
    if architecture == "tables":
        yield "# Only the tables will be served. For a whole network of your own, use torch.export."
    yield "# CONFIRM the order. It must be the model's: in TorchRec, that of the tables' configs,"
    yield "# and within each, that of its feature_names. Some formats sort or scramble their keys."
    if count is not None and count != len(names):
        yield f"# CONFIRM: the layers take {count} features, and there are {len(names)} tables."
        yield "# Add a section for each further feature that shares a table."
    for name in names:
        table = weights.state[weights.tables[name]]
        yield ""
        yield "[[features]]"
        yield f"name = {_quoted(_feature_name(name))}  # CONFIRM: what requests will call it."
        yield f"table = {_quoted(name)}  # {table.shape[0]:,} rows"
        yield 'pooling = "sum"  # CONFIRM: sum or mean.'
        if managed_maps.module_of(weights, weights.tables[name]):
            yield "# Requests send raw ids, which the table's managed-collision map gives rows."
            yield "# CONFIRM that the module had no input_hash_func, or send what that returns."
        yield "# weighted = true  # If the model takes a weight for each id."
    for name in names:
        key = weights.tables[name]
        if quantized.is_bytes(weights.state[key]):
            packed, known = quantized.unwrap(weights.state[key])
            dtype = known or "int8"
            dim = quantized.apparent_dim(packed, dtype, f"{key}_qscale" in weights.state)
            yield ""
            yield f"[tables.{_quoted(name)}]"
            yield f"dim = {dim}  # CONFIRM: the width before quantizing."
            yield f'dtype = "{dtype}"' + ("" if known else "  # CONFIRM: int8, int4, int2 or fp16.")


def _unused_lines(weights: Weights, architecture: str) -> Iterator[str]:
    for key in weights.tables.values():
        weights.used |= {key, f"{key}_qscale", f"{key}_qbias"} & weights.state.keys()
        if module := managed_maps.module_of(weights, key):
            weights.used |= managed_maps.keys_of(weights, module)
    keys = unused.left_out(weights)
    if architecture == "tables":
        keys = unused.in_lookups(weights, keys, list(weights.tables.values()), [])
    if keys:
        yield "# CONFIRM: the import stops at these tensors, which the model wouldn't use:"
        yield f"# {unused.describe(keys)}"
        yield "# If the answers don't depend on them, uncomment the next line."
        yield f"# {unused.ignore_line(weights, keys)}"
        yield ""


def _feature_name(table: str) -> str:
    return re.sub(r"\W", "_", table.removesuffix(".weight"))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
