"""Verifies and loads a stored version, for the server, `load`, `pin` and `update_rows` alike."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.dry_run import try_out
from embserve.errors import ModelError, first_line, is_out_of_memory
from embserve.limits import Limits
from embserve.machine import usable_cpus
from embserve.model.manifest import Manifest
from embserve.model.parts import Parts
from embserve.model.remote import Distribute
from embserve.runtime import memory
from embserve.runtime.build import Compute, build_engine
from embserve.runtime.engine import Engine
from embserve.runtime.in_process import Model
from embserve.runtime.recorded_cases import check_cases, read_record
from embserve.runtime.runners import placement
from embserve.runtime.updater import Updater
from embserve.storage import checksums, version_folder
from embserve.storage.table_file import read_tables
from embserve.storage.vocabulary_file import read_vocabularies

# Two identities are equal if their folders held the same model when they were read.
Identity = tuple[Manifest, dict[str, int] | version_folder.Fingerprint]


class MachineError(ModelError):
    """The load ran out of memory or hit an I/O error, so the version itself may be valid."""


class UpdatesMissingError(ModelError):
    """The version is valid, but its updates can't all be applied until `is_mended()` is true."""

    def __init__(self, message: str, is_mended: Callable[[], bool]) -> None:
        super().__init__(message)
        self.is_mended = is_mended


@dataclass(frozen=True)
class Opened:
    engine: Engine
    updater: Updater
    stamp: version_folder.Stamp
    identity: Identity


@dataclass(frozen=True)
class Loader:
    compute: Compute = field(default_factory=Compute)
    limits: Limits = field(default_factory=Limits)
    maps_tables: bool = False
    gpu_table_bytes: int | None = None  # By default, tables may use the GPU's free memory.
    distribute: Distribute | None = None

    def open(self, path: Path, name: str, with_updates: bool = True) -> Opened:
        """Verifies a version's files and its recorded cases, and then applies its updates.

        Every failure is a ModelError that names the model.
        """
        kind: Callable[[str], ModelError] = ModelError
        try:
            return self._open(path, name, with_updates)
        except UpdatesMissingError as error:
            kind, problem = partial(UpdatesMissingError, is_mended=error.is_mended), str(error)
        except memory.TooLargeError as error:
            kind, problem = memory.TooLargeError, str(error)
        except torch.OutOfMemoryError:
            problem = (
                "it doesn't fit in the GPU's memory: lower --gpu-table-bytes or --max-batch-rows"
            )
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, OSError):
                kind = MachineError
            problem = "memory ran out" if is_out_of_memory(error) else first_line(error)
        # Raise outside the handlers, so that no traceback keeps a half-loaded model in memory.
        raise kind(refusal(name, path.name, problem))

    def _open(self, path: Path, name: str, with_updates: bool) -> Opened:
        stamp = version_folder.stamp(path)
        manifest = version_folder.read_manifest(path)
        identity = identity_of(path, manifest)
        version_folder.require_listed(path, manifest)
        checksums.require_present(path, manifest.files)
        on_gpu = self._tables_on_gpu(manifest)
        # Tables that go to the GPU are mapped, because they need no copy in host memory.
        mapped = {table.name for table in manifest.tables} if self.maps_tables else on_gpu
        parts = self._read_verified(path, manifest, mapped)
        check = partial(check_cases, path)
        engine = build_engine(parts, name, path.name, self.compute, self.limits, on_gpu, check)
        if version_folder.stamp(path) != stamp:
            raise ModelError("its files changed while they were read")
        updater = Updater(path, engine)
        if with_updates:
            updater.load()
            if stalled := updater.progress.stalled:
                raise UpdatesMissingError(stalled, updater.log_check())
        return Opened(engine, updater, stamp, identity)

    def _tables_on_gpu(self, manifest: Manifest) -> frozenset[str]:
        device, budget = self.compute.device, self.gpu_table_bytes
        if device.type != "cuda":
            return frozenset()
        free = placement.free_table_bytes(device) if budget is None else budget
        return placement.tables_on_gpu(manifest, free)

    def _read_verified(self, path: Path, manifest: Manifest, mapped: Collection[str]) -> Parts:
        remote = self.distribute(path, manifest) if self.distribute else None
        if remote:  # Mapping a shard's table checks the table's file without reading any row.
            mapped = {*mapped, *remote.names}
        memory.require_room(memory.load_bytes(path, manifest, mapped))
        checksums.require_checksums(path, _checksums(path, manifest))
        parts = read_parts(path, manifest, mapped)
        return parts.with_remote(remote) if remote else parts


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

    The model includes the row updates that are already stored, but doesn't apply later ones.

    The options are those of `embserve serve`. Raises `ModelError` if the model can't be loaded.
    """
    if table_memory not in ("copy", "mmap"):
        raise ValueError(f"table_memory must be 'copy' or 'mmap', not {table_memory!r}")
    if dense_dtype not in ("fp32", "bf16"):
        raise ValueError(f"dense_dtype must be 'fp32' or 'bf16', not {dense_dtype!r}")
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    compute = Compute(placement.choose_device(device), threads or usable_cpus(), 1, dense_dtype)
    loader = Loader(compute, maps_tables=table_memory == "mmap", gpu_table_bytes=gpu_table_bytes)
    version = version_folder.served_version(Path(path))
    return Model(loader.open(version, version.parent.name).engine)


def read_parts(version: Path, manifest: Manifest, mapped: Collection[str]) -> Parts:
    """Reads a version into memory, apart from the `mapped` tables, and gives it a dry run."""
    graph = version_folder.read_graph(version)
    vocabularies = read_vocabularies(version, manifest)
    parts = Parts(manifest, read_tables(version, manifest.tables, mapped), graph, vocabularies)
    try_out(parts)
    return parts


def identity_of(path: Path, manifest: Manifest) -> Identity:
    """Identifies a version by its checksums, or if it has none, by its files' sizes and mtimes."""
    return manifest, _checksums(path, manifest) or version_folder.fingerprint(path)


def _checksums(path: Path, manifest: Manifest) -> dict[str, int]:
    return {file.name: file.crc32 for file in manifest.files} or read_record(path).crc32


def refusal(name: str, version: str, problem: str) -> str:
    return f"model {name!r}, version {version}, can't be loaded: {problem}"
