from collections.abc import Collection
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from embserve.errors import ModelError, first_line
from embserve.machine import usable_cpus
from embserve.model import folder, footprint, placement
from embserve.model.cases import check_cases
from embserve.model.dense_dtype import DenseDtype
from embserve.model.engine import Engine, Options
from embserve.model.manifest import Manifest
from embserve.model.model import Model
from embserve.model.parts import Parts
from embserve.model.updating import Updater


def load(
    path: str | PathLike[str],
    *,
    device: str | torch.device = "cpu",
    threads: int | None = None,
    dense_dtype: DenseDtype = "fp32",
    table_memory: str = "copy",
    gpu_table_bytes: int | None = None,
) -> Model:
    """Loads the served version in a model's folder, or one version by its own folder.

    It has the row updates that are stored by now, and doesn't follow later ones.

    The options are those of `embserve serve`. Raises `ModelError` if the model can't be loaded.
    """
    if table_memory not in ("copy", "mmap"):
        raise ValueError(f"table_memory must be 'copy' or 'mmap', not {table_memory!r}")
    if dense_dtype not in ("fp32", "bf16"):
        raise ValueError(f"dense_dtype must be 'fp32' or 'bf16', not {dense_dtype!r}")
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    options = Options(
        device=placement.choose_device(device),
        threads=threads or usable_cpus(),
        dense_dtype=dense_dtype,
        map_tables=table_memory == "mmap",
        gpu_table_bytes=gpu_table_bytes,
    )
    version = folder.served_version(Path(path))
    engine = load_engine(version, version.parent.name, version.name, options)
    updater = Updater(version, engine)
    updater.catch_up()
    if stalled := updater.progress.stalled:
        raise ModelError(refusal(engine.name, engine.version, stalled))
    return Model(engine)


def load_engine(path: Path, name: str, version: str, options: Options) -> Engine:
    """Checked against its cases, and without its updates.

    Whatever goes wrong is a ModelError that names the model.
    """
    kind = ModelError
    try:
        manifest = folder.read_manifest(path)
        on_gpu: frozenset[str] = frozenset()
        if options.device.type == "cuda":
            budget = options.gpu_table_bytes
            free = placement.free_table_bytes(options.device) if budget is None else budget
            on_gpu = placement.tables_on_gpu(manifest, free)
        # Tables bound for the GPU are only passing through the host.
        mapped = {table.name for table in manifest.tables} if options.map_tables else on_gpu
        check = partial(check_cases, path)
        return Engine(
            _read_parts(path, manifest, mapped, options), name, version, options, on_gpu, check
        )
    except footprint.TooLargeError as error:
        kind, problem = footprint.TooLargeError, str(error)
    except torch.OutOfMemoryError:
        problem = "it doesn't fit in the GPU's memory: lower --gpu-table-bytes or --max-batch-rows"
    except Exception as error:
        problem = first_line(error)
    # Outside the handlers, so that no traceback keeps a half-loaded model's memory.
    raise kind(refusal(name, version, problem))


def _read_parts(path: Path, manifest: Manifest, mapped: Collection[str], options: Options) -> Parts:
    remote = options.distribute(path, manifest) if options.distribute else None
    if remote:  # Mapping a table checks its file, and reads no row.
        mapped = {*mapped, *remote.names}
    footprint.require_room(footprint.load_bytes(path, manifest, mapped))
    parts = folder.read_parts(path, manifest, mapped)
    return parts.with_remote(remote) if remote else parts


def refusal(name: str, version: str, problem: str) -> str:
    return f"model {name!r}, version {version}, can't be loaded: {problem}"
