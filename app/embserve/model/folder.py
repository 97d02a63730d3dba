"""A model's folder: its versions, and the files of each. Nothing read here can run code."""

import json
from collections.abc import Collection, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from embserve.errors import ModelError, describe_invalid
from embserve.model.graph import Graph
from embserve.model.manifest import FORMAT_VERSION, Manifest
from embserve.model.parts import Parts
from embserve.model.table_file import read_tables, write_tables

MANIFEST = "manifest.json"
_GRAPH = "graph.json"
_CONSTANTS = "dense.safetensors"
_MANIFESTS = TypeAdapter(Manifest)


def versions(model: Path) -> list[int]:
    """In rising order."""
    if not model.is_dir():
        return []
    return sorted(int(path.name) for path in model.iterdir() if _is_version(path))


def served_version(path: Path) -> Path:
    """A version's own folder, or else the pinned or highest version in a model's."""
    if (path / MANIFEST).is_file() and _is_version(path.absolute()):
        return path.absolute()
    known = versions(path)
    if not known:
        problem = "holds no numbered version" if path.is_dir() else "is not a folder"
        raise ModelError(f"{path} {problem}: name a folder that `embserve import` wrote")
    if not (path / "pinned").exists():
        return path.absolute() / str(known[-1])
    pinned = (path / "pinned").read_text(encoding="utf-8-sig", errors="replace").strip()
    if pinned not in map(str, known):
        raise ModelError(f"{path / 'pinned'} names {pinned[:40]!r}, but the versions are {known}")
    return path.absolute() / pinned


def read_manifest(version: Path) -> Manifest:
    stored = _read_json(version / MANIFEST)
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if found != FORMAT_VERSION:
        raise ModelError(
            f"{MANIFEST} has format_version {found!r}, and this release reads {FORMAT_VERSION}"
            + (": upgrade embserve" if isinstance(found, int) and found > FORMAT_VERSION else "")
        )
    try:
        return _MANIFESTS.validate_python(stored)
    except ValidationError as error:
        raise ModelError(f"{MANIFEST} is invalid: {describe_invalid(error.errors())}") from error


def read_graph(version: Path) -> Graph | None:
    if not (version / _GRAPH).exists() and not (version / _CONSTANTS).exists():
        return None
    try:
        # From bytes: a mapped file could change under the model.
        constants = safetensors.torch.load((version / _CONSTANTS).read_bytes())
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{_CONSTANTS} can't be read: {error}") from error
    return Graph.from_json(_read_json(version / _GRAPH), constants)


def read_parts(version: Path, manifest: Manifest, mapped: Collection[str]) -> Parts:
    graph = read_graph(version)
    return Parts(manifest, read_tables(version, manifest.tables, mapped), graph)


def write_version(
    version: Path, manifest: Manifest, graph: Graph | None, table_chunks: Iterable[torch.Tensor]
) -> None:
    write_tables(version / manifest.tables[0].file, manifest.tables, table_chunks)
    if graph:
        constants = {name: tensor.contiguous().clone() for name, tensor in graph.constants.items()}
        (version / _CONSTANTS).write_bytes(safetensors.torch.save(constants))
        _write_json(version / _GRAPH, graph.to_json())
    _write_json(version / MANIFEST, asdict(manifest))


def _is_version(path: Path) -> bool:
    return path.name.isdecimal() and path.name == str(int(path.name)) and path.is_dir()


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path.name} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error


def _write_json(path: Path, value: Any) -> None:
    path.write_text(_lay_out(value) + "\n")


def _lay_out(value: Any, indent: str = "") -> str:
    """A line for each item of a list, which is a part or a node, so that files diff well."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        members = (f"{inner}{json.dumps(k)}: {_lay_out(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)
