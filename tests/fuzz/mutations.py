"""Reads a fuzzer's bytes as a few edits of a valid model, so that most get past its parsers."""

import copy
import json
import shutil
import struct

import safetensors.torch
import torch

from embserve.model import allowed_ops

INTEGERS = [*range(-3, 10), 16, 64, 100, 255, 4096, 2**16, 2**20, 2**31 - 1, 2**31, 2**32, 2**40]
INTEGERS += [2**62, 2**63 - 1, 2**63, 2**64, -(2**31), -(2**63)]
WORDS = ["", "x" * 5000, "\0", "\ud800", "%9999999999d", "../tables.safetensors", "n", "label"]
WORDS += ["sparse.values", "bag", "tensor", "sum", "mean", "none", "skip", "default", "logit"]
WORDS += ["fp32", "bf16", "int8", "int2", "FP32", "FP64", "INT32", "BOOL", "F16", "I32", "U8"]
DTYPE_NAMES = ["int64", "bool", "float16", "float64", "complex64", "uint8", "qint8", "bits8"]
OTHERS = [None, True, False, 0.5, float("nan"), [], {}, [[]], [None], ["n", 2]]
OTHERS += [{"rows": ""}, {"device": ""}, {"float": "-inf"}]
OTHERS += [{"torch": name} for name in [*DTYPE_NAMES, "sparse_coo", "channels_last"]]
DTYPES = [torch.float16, torch.float64, torch.int64, torch.uint8, torch.bool]
FAMILIES = sorted(allowed_ops._ATEN) + sorted(allowed_ops._PYTHON)
_LENGTH = struct.Struct("<Q")


class Choices:
    """Each choice takes one byte, or two among many options. Past the end, all are the first."""

    def __init__(self, data):
        self._rest = bytes(data)

    def __call__(self, options):
        width = 1 if len(options) <= 256 else 2
        taken, self._rest = self._rest[:width], self._rest[width:]
        return options[int.from_bytes(taken) % len(options)]


def write_mutant(models, choose, model):
    """Writes one of the folders in `models` to `model`, edited."""
    shutil.rmtree(model, ignore_errors=True)
    shutil.copytree(choose(sorted(models.iterdir())), model, copy_function=shutil.copyfile)
    files = sorted(path for path in model.rglob("*") if path.is_file())
    files = [path for path in files for _ in range(SHARES.get(path.name, 1))]
    # Few, since the loader stops at the first edit that it refuses.
    for earlier in range(choose([1, 1, 1, 1, 2, 2, 3, 5])):
        path = choose(files)
        edit = choose(EDITS.get(path.name) or EDITS.get(path.suffix) or [edit_bytes])
        try:
            path.write_bytes(edit(path.read_bytes(), choose))
        except Exception:
            if not earlier:  # An earlier edit may have broken what this one builds on.
                raise


def edit_bytes(content, choose):
    at = choose(range(len(content) + 1))
    patch = choose([None, b"", b"\0", b"\xff" * 8, b"[" * 5000, b"9" * 5000, b"\0\0\xc0\x7f"])
    return (
        content[:at] if patch is None else content[:at] + patch + content[at + max(len(patch), 1) :]
    )


def edit_json(content, choose):
    document = json.loads(content)
    places = list(_places([document]))[1:]
    # By type first, or the few sizes would be lost among the names.
    kind = choose([int, int, str, list, dict, None])
    holder, key = choose([(h, k) for h, k in places if type(h[k]) is kind] or places)
    old = holder[key]
    match choose(["like", "like", "copied", "copied", "any", "gone", "twice"]):
        case "like":
            holder[key] = _value(choose, type(old).__name__)
        case "copied":
            holder[key] = copy.deepcopy(
                choose([h[k] for h, k in places if type(h[k]) is type(old)])
            )
        case "gone":
            del holder[key]
        case "twice" if isinstance(holder, list):
            holder.insert(key, old)
        case _:
            holder[key] = _value(choose, "Any")
    return json.dumps(document).encode()


def add_node(content, choose):
    """Any allowed operation, with arguments of its own types, on the results before it."""
    graph = json.loads(content)
    nodes = graph[choose(["dense", "dense", "ids"])]["nodes"]
    at = choose(range(len(nodes) + 1))
    refs = [{"node": node["name"]} for node in nodes[:at]] or [{"rows": ""}]
    op, kinds = choose(_signatures(choose(FAMILIES)))
    args = [_argument(choose, kind, refs) for kind in kinds]
    # Under the name of the node before, it takes that one's place for all that follow.
    name = choose([f"added_{len(nodes)}", refs[-1].get("node", "first")])
    nodes.insert(at, {"name": name, "op": op, "args": args})
    return json.dumps(graph).encode()


def edit_header(content, choose):
    end = _LENGTH.size + _LENGTH.unpack_from(content)[0]
    header = edit_json(content[_LENGTH.size : end], choose)
    return _LENGTH.pack(len(header)) + header + content[end:]


def edit_tensor(content, choose):
    """Leaves the file valid."""
    tensors = safetensors.torch.load(content)
    name = choose(sorted(tensors))
    old = torch.atleast_1d(tensors[name])
    changed = [old[:1], old[1:], old[None], old.flatten(), old.transpose(0, -1), old.double() / 0]
    tensors[name] = choose(changed + [old.to(dtype) for dtype in DTYPES]).contiguous()
    return safetensors.torch.save(tensors)


SHARES = {"graph.json": 12, "manifest.json": 4}
EDITS = {
    "graph.json": [edit_json] * 6 + [add_node] * 9 + [edit_bytes],
    ".json": [edit_json] * 15 + [edit_bytes],
    ".safetensors": [edit_header, edit_tensor, edit_bytes],
}


def _signatures(family):
    """Each allowed overload, with the types of its required arguments or of all."""
    if family in allowed_ops._PYTHON:
        return [(family, ["Any", "Any"])]
    packet, found = getattr(torch.ops.aten, family), []
    for overload in (getattr(packet, name) for name in packet.overloads()):
        schema = overload._schema
        if allowed_ops._is_pure_kernel(overload):
            positional = [a for a in schema.arguments if not a.kwarg_only]
            required = [a for a in positional if not a.has_default_value()]
            found += [
                (str(overload), [str(a.real_type) for a in some]) for some in (required, positional)
            ]
    return found


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _value(choose, kind):
    match kind:
        case "int":
            return choose(INTEGERS)
        case "bool":
            return choose([False, True])
        case "float":
            return choose([0.0, 0.5, -1.0, 1e-30, 1e308, float("nan")])
        case "str":
            return choose(WORDS)
        case "list" | "List[int]":
            return [choose(INTEGERS) for _ in range(choose(range(4)))]
    return copy.deepcopy(choose(INTEGERS + WORDS + OTHERS))


def _argument(choose, kind, refs):
    if kind.startswith("Optional["):
        return _argument(choose, kind[len("Optional[") : -1], refs) if choose([0, 1]) else None
    if kind.startswith("List[") and "Tensor" in kind:
        return [choose(refs) for _ in range(choose(range(4)))]
    if kind == "ScalarType" and choose([0, 1]):
        return {"torch": choose(DTYPE_NAMES)}
    if kind == "Tensor" or (kind == "Any" and choose([0, 1])):
        return choose(refs[::-1])
    return _value(choose, "int" if kind == "number" else kind.replace("SymInt", "int"))
