"""Opens a stored version. The server, `load`, `pin` and `update_rows` all make these checks."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from embserve.compiler.dense.precision import DenseDtype
from embserve.errors import ModelError, first_line, is_out_of_memory
from embserve.machine import usable_cpus
from embserve.model.manifest import Manifest
from embserve.model.parts import Parts
from embserve.runtime import memory
from embserve.runtime.engine import Engine, Options
from embserve.runtime.in_process import Model
from embserve.runtime.recorded_cases import check_cases, checksums_in_cases
from embserve.runtime.runners import placement
from embserve.runtime.updater import Updater
from embserve.storage import checksums, version_folder

# Equal for two folders, or for one at two moments, if they hold the same model.
Identity = tuple[Manifest, dict[str, int] | version_folder.Fingerprint]


class MachineError(ModelError):
    """The machine failed the load, so that it says nothing of the version."""


class UpdatesMissingError(ModelError):
    """The version is sound, but it can't be brought up to date until `is_mended()`."""

    def __init__(self, message: str, is_mended: Callable[[], bool]) -> None:
        super().__init__(message)
        self.is_mended = is_mended


@dataclass(frozen=True)
class Opened:
    engine: Engine
    updater: Updater
    stamp: version_folder.Stamp
    identity: Identity


def load(
    path: str | PathLike[str],
    *,
    device: str | torch.device = "cpu",
    threads: int | None = None,
    dense_dtype: DenseDtype = "fp32",
    table_memory: str = "copy",
    gpu_table_bytes: int | None = None,
) -> Model:
    """Loads the pinned or highest version in a model's folder, or a version's own folder.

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
    version = version_folder.served_version(Path(path))
    return Model(open_version(version, version.parent.name, options).engine)


def open_version(path: Path, name: str, options: Options, with_updates: bool = True) -> Opened:
    """Returns the version once its files and its cases are verified, and its updates applied.

    Whatever goes wrong is a ModelError that names the model.
    """
    kind: Callable[[str], ModelError] = ModelError
    try:
        return _open(path, name, options, with_updates)
    except UpdatesMissingError as error:
        kind, problem = partial(UpdatesMissingError, is_mended=error.is_mended), str(error)
    except memory.TooLargeError as error:
        kind, problem = memory.TooLargeError, str(error)
    except torch.OutOfMemoryError:
        problem = "it doesn't fit in the GPU's memory: lower --gpu-table-bytes or --max-batch-rows"
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OSError):
            kind = MachineError
        problem = "memory ran out" if is_out_of_memory(error) else first_line(error)
    # Outside the handlers, so that no traceback keeps a half-loaded model's memory.
    raise kind(refusal(name, path.name, problem))


def identity_of(path: Path, manifest: Manifest) -> Identity:
    """A version of format 1 with no checksums is known only by its files' sizes and times."""
    return manifest, _checksums(path, manifest) or version_folder.fingerprint(path)


def _open(path: Path, name: str, options: Options, with_updates: bool) -> Opened:
    stamp = version_folder.stamp(path)
    manifest = version_folder.read_manifest(path)
    identity = identity_of(path, manifest)
    version_folder.require_listed(path, manifest)
    checksums.require_present(path, manifest.files)
    on_gpu: frozenset[str] = frozenset()
    if options.device.type == "cuda":
        budget = options.gpu_table_bytes
        free = placement.free_table_bytes(options.device) if budget is None else budget
        on_gpu = placement.tables_on_gpu(manifest, free)
    # Tables bound for the GPU are only passing through the host.
    mapped = {table.name for table in manifest.tables} if options.map_tables else on_gpu
    parts = _read_parts(path, manifest, mapped, options)
    engine = Engine(parts, name, path.name, options, on_gpu, partial(check_cases, path))
    if version_folder.stamp(path) != stamp:
        raise ModelError("its files changed while they were read")
    updater = Updater(path, engine)
    if with_updates:
        updater.catch_up()
        if stalled := updater.progress.stalled:
            raise UpdatesMissingError(stalled, updater.log_check())
    return Opened(engine, updater, stamp, identity)


def _checksums(path: Path, manifest: Manifest) -> dict[str, int]:
    return {file.name: file.crc32 for file in manifest.files} or checksums_in_cases(path)


def _read_parts(path: Path, manifest: Manifest, mapped: Collection[str], options: Options) -> Parts:
    remote = options.distribute(path, manifest) if options.distribute else None
    if remote:  # Mapping a table checks its file, and reads no row.
        mapped = {*mapped, *remote.names}
    memory.require_room(memory.load_bytes(path, manifest, mapped))
    checksums.require_checksums(path, _checksums(path, manifest))
    parts = version_folder.read_parts(path, manifest, mapped)
    return parts.with_remote(remote) if remote else parts


def refusal(name: str, version: str, problem: str) -> str:
    return f"model {name!r}, version {version}, can't be loaded: {problem}"
