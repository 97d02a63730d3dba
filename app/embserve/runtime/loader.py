"""Verifies and loads a stored version, for the server, `load`, `pin` and `update_rows` alike."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TypeVar

import torch

from embserve.compiler.dense.precision import DenseDtype
from embserve.compiler.dry_run import try_out
from embserve.errors import ModelError, first_line, is_out_of_memory
from embserve.limits import Limits
from embserve.machine import usable_cpus
from embserve.model.manifest import QUERY, TOWER, Manifest
from embserve.model.parts import Parts
from embserve.model.remote import Distribute
from embserve.runtime import memory
from embserve.runtime.build import Compute, build_engine
from embserve.runtime.engine import Engine
from embserve.runtime.in_process import Model
from embserve.runtime.recommend.item_updater import ItemUpdater
from embserve.runtime.recommend.recommender import Recommender
from embserve.runtime.recorded_cases import check_cases, read_record
from embserve.runtime.runners import placement
from embserve.runtime.updater import Updater
from embserve.storage import checksums, version_folder
from embserve.storage.atomic_files import confine
from embserve.storage.table_file import read_tables
from embserve.storage.vocabulary_file import read_vocabularies
from embserve.updates.log import StalledError

T = TypeVar("T")

# Two identities are equal if their folders held the same model when they were read.
Identity = tuple[Manifest, dict[str, int] | version_folder.Fingerprint]


class MachineError(ModelError):
    """The load ran out of memory or hit an I/O error, so the version itself may be valid."""


class WaitingError(ModelError):
    """The version is valid, but can't be served until `is_mended()` is true."""

    def __init__(self, message: str, is_mended: Callable[[], bool]) -> None:
        super().__init__(message)
        self.is_mended = is_mended


class UpdatesMissingError(WaitingError):
    """An update of the version, or of the model's catalog, is lost."""


class UnsuitedError(WaitingError):
    """The version can't get its items' vectors from the model's catalog."""


@dataclass(frozen=True)
class Opened:
    engine: Engine  # The version's own model. In a composition, that is the last stage.
    updater: Updater
    recommender: Recommender
    items: ItemUpdater
    stamp: version_folder.Stamp
    identity: Identity


@dataclass(frozen=True)
class Loader:
    """Every failure of `check` and `open` is a ModelError that names the model."""

    compute: Compute = field(default_factory=Compute)
    limits: Limits = field(default_factory=Limits)
    maps_tables: bool = False
    gpu_table_bytes: int | None = None  # By default, tables may use the GPU's free memory.
    distribute: Distribute | None = None

    def check(self, path: Path, name: str) -> dict[str, Engine]:
        """Verifies a version's files and recorded cases. Returns its stages, without updates."""
        return _refusing(path, name, lambda: self._engines(path, name))

    def open(self, path: Path, name: str, with_catalog: bool = True) -> Opened:
        """Verifies a version, applies its updates, and then reads and indexes the model's items."""
        return _refusing(path, name, lambda: self._open(path, name, with_catalog))

    def _open(self, path: Path, name: str, with_catalog: bool) -> Opened:
        stamp, engines = version_folder.stamp(path), self._engines(path, name)
        engine, manifest = engines[""], engines[""].manifest
        identity = identity_of(path, manifest)
        if version_folder.stamp(path) != stamp:
            raise ModelError("its files changed while they were read")
        updater = Updater(path, engines)
        updater.load()
        if stalled := updater.progress.stalled:
            raise UpdatesMissingError(stalled, updater.log_check())
        recommender = Recommender(manifest, engines, self.compute, updater.changing)
        updater.prepare = recommender.prepare_rows
        if (query := recommender.stages.query) and query is not engine:
            engine.health.stages.append(query.health)
        items = ItemUpdater(path.parent, name, recommender)
        try:
            if with_catalog:
                items.load()
        except memory.TooLargeError:
            raise
        except StalledError as error:
            raise UpdatesMissingError(f"in its catalog, {error}", items.change_check()) from None
        except ModelError as error:
            raise UnsuitedError(str(error), items.change_check()) from None
        return Opened(engine, updater, recommender, items, stamp, identity)

    def _engines(self, path: Path, name: str) -> dict[str, Engine]:
        whole = version_folder.read_manifest(path)
        on_gpu = self._tables_on_gpu(whole)
        engines = {own: self._engine(path, whole, own, name, on_gpu[own]) for own in whole.stages}
        if query := engines.get(QUERY):
            query.decoder.count_in(engines[""].stats, QUERY, query.parts)
        return engines

    def _engine(
        self, version: Path, whole: Manifest, stage: str, name: str, on_gpu: frozenset[str]
    ) -> Engine:
        path, manifest = version / stage, whole.stages[stage]
        if stage and version_folder.read_manifest(confine(path, version)) != manifest:
            raise ModelError(f"{stage} doesn't hold the model that was composed: compose it again")
        version_folder.require_listed(path, manifest)
        checksums.require_present(path, manifest.files)
        # The item tower runs only while items are indexed, so it stays on this host's CPUs.
        is_tower = stage == TOWER
        remote = (
            self.distribute(version, whole, stage) if self.distribute and not is_tower else None
        )
        # A table on the GPU needs no copy in host memory. Mapping a shard's table checks the
        # table's file without reading any row.
        mapped = {*on_gpu, *(remote.names if remote else ())}
        elsewhere = mapped & {
            manifest.scored_table,
            whole.searched_table if stage == whole.query_stage else None,
        }
        if self.maps_tables or (is_tower and self.distribute):
            mapped = {table.name for table in manifest.tables}
        memory.require_room(memory.load_bytes(path, manifest, mapped))
        checksums.require_checksums(path, _checksums(path, manifest))
        parts = read_parts(path, manifest, mapped)
        if elsewhere:
            parts = replace(parts, host_copies={own: parts.tables[own] for own in elsewhere})
        parts = parts.with_remote(remote) if remote else parts
        compute = Compute(threads=self.compute.threads) if is_tower else self.compute
        limits = Limits() if is_tower else self.limits
        check = partial(check_cases, path)
        number = version.name if version.name.isdecimal() else "0"  # A draft has no number yet.
        return build_engine(parts, name, number, compute, limits, on_gpu, check)

    def _tables_on_gpu(self, whole: Manifest) -> dict[str, frozenset[str]]:
        device, budget = self.compute.device, self.gpu_table_bytes
        if device.type != "cuda":
            return dict.fromkeys(whole.stages, frozenset())
        free = placement.free_table_bytes(device) if budget is None else budget
        return placement.stages_on_gpu(whole, free)


def _refusing(path: Path, name: str, work: Callable[[], T]) -> T:
    kind: Callable[[str], ModelError] = ModelError
    try:
        return work()
    except WaitingError as error:
        kind, problem = partial(type(error), is_mended=error.is_mended), str(error)
    except memory.TooLargeError as error:
        kind, problem = memory.TooLargeError, str(error)
    except torch.OutOfMemoryError:
        problem = "it doesn't fit in the GPU's memory: lower --gpu-table-bytes or --max-batch-rows"
    except Exception as error:
        if is_out_of_memory(error) or isinstance(error, OSError):
            kind = MachineError
        problem = "memory ran out" if is_out_of_memory(error) else first_line(error)
    # Raise outside the handlers, so that no traceback keeps a half-loaded model in memory.
    raise kind(refusal(name, path.name, problem))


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

    The model has the row updates and items that are already stored, but doesn't follow later ones.

    The options are those of `embserve serve`. Raises `ModelError` if the model can't be loaded.
    """
    if table_memory not in ("copy", "mmap"):
        raise ValueError(f"table_memory must be 'copy' or 'mmap', not {table_memory!r}")
    if dense_dtype not in ("fp32", "bf16", "int8"):
        raise ValueError(f"dense_dtype must be 'fp32', 'bf16' or 'int8', not {dense_dtype!r}")
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    compute = Compute(placement.choose_device(device), threads or usable_cpus(), 1, dense_dtype)
    loader = Loader(compute, maps_tables=table_memory == "mmap", gpu_table_bytes=gpu_table_bytes)
    version = version_folder.served_version(Path(path))
    opened = loader.open(version, version.parent.name)
    return Model(opened.engine, recommender=opened.recommender)


def read_parts(version: Path, manifest: Manifest, mapped: Collection[str]) -> Parts:
    """Reads a version into memory, apart from the `mapped` tables, and gives it a dry run."""
    graph = version_folder.read_graph(version)
    vocabularies = read_vocabularies(version, manifest)
    tables = read_tables(version, manifest.tables, mapped, may_grow=bool(vocabularies))
    parts = Parts(manifest, tables, graph, vocabularies)
    try_out(parts)
    return parts


def identity_of(path: Path, manifest: Manifest) -> Identity:
    """Identifies a version by its checksums, or if it has none, by its files' sizes and mtimes."""
    return manifest, _checksums(path, manifest) or version_folder.fingerprint(path)


def _checksums(path: Path, manifest: Manifest) -> dict[str, int]:
    return {file.name: file.crc32 for file in manifest.files} or read_record(path).crc32


def refusal(name: str, version: str, problem: str) -> str:
    return f"model {name!r}, version {version}, can't be loaded: {problem}"
