from os import PathLike
from pathlib import Path

import torch

from embserve.errors import ModelError, first_line
from embserve.machine import usable_cpus
from embserve.model import folder, placement
from embserve.model.engine import Engine, Options
from embserve.model.model import Model


def load(
    path: str | PathLike[str],
    *,
    device: str | torch.device = "cpu",
    threads: int | None = None,
    table_memory: str = "copy",
    gpu_table_bytes: int | None = None,
) -> Model:
    """Loads the served version in a model's folder, or one version by its own folder.

    The options are those of `embserve serve`. Raises `ModelError` if the model can't be loaded.
    """
    if table_memory not in ("copy", "mmap"):
        raise ValueError(f"table_memory must be 'copy' or 'mmap', not {table_memory!r}")
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    options = Options(
        device=placement.choose_device(device),
        threads=threads or usable_cpus(),
        map_tables=table_memory == "mmap",
        gpu_table_bytes=gpu_table_bytes,
    )
    version = folder.served_version(Path(path))
    return Model(load_engine(version, version.parent.name, version.name, options))


def load_engine(path: Path, name: str, version: str, options: Options) -> Engine:
    """Whatever goes wrong is a ModelError that names the model."""
    try:
        manifest = folder.read_manifest(path)
        on_gpu: frozenset[str] = frozenset()
        if options.device.type == "cuda":
            budget = options.gpu_table_bytes
            free = placement.free_table_bytes(options.device) if budget is None else budget
            on_gpu = placement.tables_on_gpu(manifest, free)
        # Tables bound for the GPU are only passing through the host.
        mapped = {table.name for table in manifest.tables} if options.map_tables else on_gpu
        return Engine(folder.read_parts(path, manifest, mapped), name, version, options, on_gpu)
    except torch.OutOfMemoryError:
        problem = "it doesn't fit in the GPU's memory: lower --gpu-table-bytes or --max-batch-rows"
    except Exception as error:
        problem = first_line(error)
    # Outside the handlers, so that no traceback keeps a half-loaded model's memory.
    raise ModelError(f"model {name!r}, version {version}, can't be loaded: {problem}")
