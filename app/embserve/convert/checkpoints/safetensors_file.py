"""Memory-maps safetensors files. The safetensors library can't map a file larger than RAM."""

import json
import mmap
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import torch

from embserve.convert.checkpoints.mapped import damaged, first_bytes, map_file, tensor_at
from embserve.convert.checkpoints.matrices import Stored, joined
from embserve.errors import ModelError
from embserve.storage.safetensors_header import read_header

# Torch's HuggingFaceStorageWriter gives these names to the files that each rank saves.
RANK_FILES = "shard-*-model-*-of-*.safetensors"
_SHARDING = "DCP_SHARDING_INFO"
_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True)
class Contents:
    # Maps each key to a block's offsets within the whole tensor, and the block itself.
    blocks: dict[str, tuple[torch.Size, torch.Tensor]]
    # `save_model` stores a tied tensor once. This maps the tensor's other keys to the stored key.
    aliases: dict[str, str]


def is_safetensors(start: bytes) -> bool:
    return start[8:9] == b"{"


def read_safetensors(path: Path) -> dict[str, Stored]:
    """Reads a file. If `path` is one rank's file, joins the files of all ranks."""
    blocks: dict[str, dict[torch.Size, torch.Tensor]] = defaultdict(dict)
    aliases: dict[str, str] = {}
    for part in sorted({path, *path.parent.glob(RANK_FILES)}) if path.match(RANK_FILES) else [path]:
        contents = _read_part(part)
        aliases |= contents.aliases
        for key, (corner, block) in contents.blocks.items():
            blocks[key][corner] = block
    state = {}
    for key, own in blocks.items():
        # The files don't record a tensor's whole shape, so its furthest block gives it.
        ends = [[i + n for i, n in zip(at, b.shape, strict=True)] for at, b in own.items()]
        shape = torch.Size(map(max, zip(*ends, strict=True)))
        if sum(block.numel() for block in own.values()) != shape.numel():
            raise ModelError(
                f"{path.parent} lacks some shards of {key!r}: put every rank's file there, or "
                "save the checkpoint in torch.distributed.checkpoint's default format"
            )
        state[key] = joined(shape, list(own.items()))
    return state | {alias: state[key] for alias, key in aliases.items()}


def _read_part(path: Path) -> Contents:
    start = first_bytes(path)
    if not start:
        raise damaged(path, "it is empty")
    with path.open("rb") as file:
        mapping = map_file(file)
    if start.startswith(b"PK") and not is_safetensors(start):
        raise ModelError(
            f"{path} starts with `torch.save` data, which safetensors can't hold: give "
            "HuggingFaceStorageWriter only tensors, or rename a `torch.save` file to .pt"
        )
    try:
        return contents_at(mapping, 0)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise damaged(path, error) from error


def contents_at(mapping: mmap.mmap, start: int) -> Contents:
    """Reads the safetensors data that begins at byte `start`."""
    mapping.seek(start)
    stored, notes = read_header(mapping)
    sharding = json.loads(notes.get(_SHARDING, "{}"))
    blocks = {}
    for key, entry in stored.items():
        if dtype := _TYPES.get(entry.dtype):
            tensor = tensor_at(mapping, entry.span.start, dtype, entry.shape)
            if entry.span.stop != entry.span.start + tensor.nbytes:
                raise ValueError(f"the size of {key!r} doesn't fit its shape")
        else:  # No model reads this type, but the import must still know that the tensor exists.
            tensor = torch.empty(entry.shape, dtype=torch.bits8, device="meta")
        corner = sharding[key]["saved_offsets"] if key in sharding else [0] * tensor.dim()
        blocks[key] = torch.Size(corner), tensor
    return Contents(blocks, {k: v for k, v in notes.items() if v in stored and k not in stored})
