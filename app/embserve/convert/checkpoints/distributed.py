"""Reads a `torch.distributed.checkpoint` folder, with no process group and no model."""

import mmap
import pickle
import struct
import zipfile
from collections import defaultdict
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, Any, cast

import torch

from embserve.convert.checkpoints.mapped import Window, damaged, first_bytes, map_file, tensor_at
from embserve.convert.checkpoints.matrices import joined
from embserve.convert.checkpoints.safetensors_file import Contents, contents_at, is_safetensors
from embserve.errors import ModelError

METADATA = ".metadata"
_PLAIN_DATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("BytesStorageMetadata", "ChunkStorageMetadata", "Metadata", "MetadataIndex"),
        *("StorageMeta", "TensorProperties", "TensorStorageMetadata", "_MEM_FORMAT_ENCODING"),
    },
}
# A zip member's local header ends with the lengths of its name and its extra field.
_ZIP_HEADER = struct.Struct("<26xHH")


class _MetadataUnpickler(pickle.Unpickler):
    """Allows only torch's plain metadata classes, so that unpickling runs no code from the file."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _PLAIN_DATA.get(module, ()):
            return super().find_class(module, name)
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if module.startswith("pathlib"):
            return PurePosixPath
        raise ModelError(f"{METADATA} names {module}.{name}, and reading that could run code")


def read_distributed(folder: Path) -> dict[Any, Any]:
    """Returns the tensors, nested as they were when passed to torch's `save`."""
    first_bytes(folder / METADATA)
    try:
        with (folder / METADATA).open("rb") as file:
            metadata = _MetadataUnpickler(file).load()
        places = {(i.fqn, i.offset): place for i, place in metadata.storage_data.items()}
        described = {k: v for k, v in metadata.state_dict_metadata.items() if hasattr(v, "chunks")}
        paths = {key: (metadata.planner_data or {}).get(key, [key]) for key in described}
        blocks = {
            key: [(chunk.offsets, places[key, chunk.offsets]) for chunk in tensor.chunks]
            for key, tensor in described.items()
        }
    except ModelError:
        raise
    except Exception as error:
        raise damaged(folder / METADATA, error) from error

    @cache
    def mapped(path: Path) -> mmap.mmap:
        first_bytes(path)
        with path.open("rb") as file:
            return map_file(file)

    @cache
    def contents(path: Path, start: int) -> Contents:
        return contents_at(mapped(path), start)

    def read_block(key: str, corner: torch.Size, place: Any) -> torch.Tensor:
        path = folder / Path(place.relative_path).name
        if getattr(place, "transform_descriptors", None):
            raise ModelError(f"{path} is compressed: save the checkpoint without extensions")
        try:
            if not is_safetensors(mapped(path)[place.offset : place.offset + 16]):
                return _map_block(mapped(path), place.offset, place.length)
            # In the safetensors format, all of a file's tensors have the offset of their header.
            stored_corner, block = contents(path, place.offset).blocks[key]
            if stored_corner != corner:
                raise ModelError(
                    f"{path} lacks a shard of {key!r}, because the safetensors format keeps only "
                    "one of each tensor in a file: save the checkpoint in the default format"
                )
            return block
        except (ModelError, FileNotFoundError):
            raise
        except Exception as error:
            raise damaged(path, error) from error

    def branch() -> dict[Any, Any]:
        return defaultdict(branch)

    saved = branch()
    for key, tensor in described.items():
        *parents, name = paths[key]
        holder = saved
        for parent in parents:
            holder = holder[parent]
        own = [(corner, read_block(key, corner, place)) for corner, place in blocks[key]]
        if sum(block.numel() for _, block in own) != tensor.size.numel():
            raise damaged(folder, f"its shards don't cover {key!r}")
        holder[name] = joined(tensor.size, own)
    return saved


def _map_block(mapping: mmap.mmap, start: int, length: int) -> torch.Tensor:
    """Maps one block, which is stored as a complete `torch.save` archive inside the file."""
    if start + length > len(mapping):
        raise ValueError(f"it ends at byte {len(mapping):,}, before its shards do")
    window = cast(IO[bytes], Window(mapping, start, length))
    with zipfile.ZipFile(window) as archive:
        (member,) = [m for m in archive.infolist() if m.filename.endswith("/data/0")]
    header = start + member.header_offset
    data = header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack_from(mapping, header))
    window.seek(0)
    form = torch.load(window, map_location="meta", weights_only=True)
    flat = tensor_at(mapping, data, form.dtype, [member.file_size // form.dtype.itemsize])
    return flat.as_strided(form.shape, form.stride(), form.storage_offset())
