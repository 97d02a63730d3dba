"""Lists a model's versions, and reads and writes their files. Reading them never runs code."""

import json
import secrets
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from embserve.errors import ModelError, describe_invalid
from embserve.model.graph import Graph
from embserve.model.manifest import FIELDS_OF_FORMAT_3, NEWEST_FORMAT, QUERY, TOWER, Manifest
from embserve.storage.atomic_files import confine
from embserve.storage.checksums import describe_file

MANIFEST = "manifest.json"
CONSTANTS = "dense.safetensors"
CASES = "cases.json"
UPDATES = "updates"
# A marker in a version's folder: an operator accepted the version even if it breaks callers.
ACCEPTED = "accepted"
# These two files are in the model's folder.
PINNED = "pinned"
UNLOADED = "unloaded"
_GRAPH = "graph.json"
_MANIFESTS = TypeAdapter(Manifest)

# The name, size, mtime and ctime of each file that a version is loaded from, to detect changes.
Stamp = frozenset[tuple[str, int, int, int]]
# A stamp without the ctime, so that it is equal on every host, and after a chown or chmod.
Fingerprint = frozenset[tuple[str, int, int]]


def versions(model: Path) -> list[int]:
    """Returns the model's version numbers in ascending order."""
    if not model.is_dir():
        return []
    return sorted(int(path.name) for path in model.iterdir() if _is_version(path))


def served_version(path: Path) -> Path:
    """Returns `path` if it is a version's folder, or else the model's pinned or highest version."""
    if (path / MANIFEST).is_file() and _is_version(path.absolute()):
        return path.absolute()
    known = require_versions(path)
    pinned = pinned_version(path, known)
    return path.absolute() / str(known[-1] if pinned is None else pinned)


def model_folder(path: Path) -> Path:
    """Returns the folder of the model that `path` is, or that it is a version of."""
    is_version = (path / MANIFEST).is_file() and _is_version(path.absolute())
    return path.absolute().parent if is_version else path.absolute()


def require_versions(model: Path) -> list[int]:
    if known := versions(model):
        return known
    problem = "holds no numbered version" if model.is_dir() else "is not a folder"
    raise ModelError(f"{model} {problem}: name a folder that `embserve import` wrote")


def pinned_version(model: Path, known: list[int]) -> int | None:
    path = confine(model / PINNED, model)
    try:
        pinned = path.read_text(encoding="utf-8-sig", errors="replace").strip()
    except FileNotFoundError:
        return None
    if pinned not in map(str, known):
        raise ModelError(f"{path} names {pinned[:40]!r}, but the versions are {known}")
    return int(pinned)


def stamp(version: Path) -> Stamp:
    """Returns an empty stamp if the folder can't be read."""
    try:
        folders = [own for own in ("", QUERY, TOWER) if not own or (version / own).is_dir()]
        found = [(own + p.name, p.stat()) for own in folders for p in _model_files(version / own)]
    except OSError:
        return frozenset()
    return frozenset((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found)


def fingerprint(version: Path) -> Fingerprint:
    return frozenset((name, size, modified) for name, size, modified, _ in stamp(version))


def read_manifest(version: Path) -> Manifest:
    """Reads the manifest, after checking that no file is a link out of the model's folder."""
    try:
        for path in _model_files(version):
            confine(path, version, version.parent)
    except OSError as error:
        raise ModelError(f"{version} can't be read: {error.strerror}") from error
    stored = read_json(version / MANIFEST)
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if found not in range(1, NEWEST_FORMAT + 1):
        raise ModelError(
            f"{MANIFEST} has format_version {found!r}, and this release reads 1 to "
            f"{NEWEST_FORMAT}"
            + (": upgrade embserve" if isinstance(found, int) and found > NEWEST_FORMAT else "")
        )
    try:
        return _MANIFESTS.validate_python(stored)
    except ValidationError as error:
        raise ModelError(f"{MANIFEST} is invalid: {describe_invalid(error.errors())}") from error


def require_listed(version: Path, manifest: Manifest) -> None:
    """Checks that the manifest lists every file that a load reads. Format 1 is exempt."""
    needed = {table.file for table in manifest.tables} | manifest.vocabularies.keys()
    needed |= {name for name in (_GRAPH, CONSTANTS, CASES) if (version / name).exists()}
    if manifest.format_version > 1 and (unlisted := needed - {f.name for f in manifest.files}):
        raise ModelError(f"{min(unlisted)} is not among the files that {MANIFEST} lists")


def read_graph(version: Path) -> Graph | None:
    if not (version / _GRAPH).exists() and not (version / CONSTANTS).exists():
        return None
    try:
        # Read the file instead of mapping it, because it could change while the model runs.
        constants = safetensors.torch.load((version / CONSTANTS).read_bytes())
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{CONSTANTS} can't be read: {error}") from error
    return Graph.from_json(read_json(version / _GRAPH), constants)


def write_version(version: Path, manifest: Manifest, graph: Graph | None) -> None:
    """Writes a version with a new random id. Its other files must already be in the folder."""
    if graph:
        constants = {name: own.contiguous().clone() for name, own in graph.stored_constants.items()}
        (version / CONSTANTS).write_bytes(safetensors.torch.save(constants))
        write_json(version / _GRAPH, graph.to_json())
    number = 3 if any(getattr(manifest, name) for name in FIELDS_OF_FORMAT_3) else 2
    own = replace(manifest, format_version=number, id=secrets.token_hex(16), files=())
    write_manifest(version, own)


def write_manifest(version: Path, manifest: Manifest) -> None:
    """Writes the manifest, and adds to its `files` any model files that it doesn't list yet."""
    listed = {MANIFEST, *(file.name for file in manifest.files)}
    joined = [describe_file(p) for p in sorted(_model_files(version)) if p.name not in listed]
    manifest = replace(manifest, files=(*manifest.files, *joined))
    write_json(version / MANIFEST, asdict(manifest, dict_factory=_without_unused))


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: own for name, own in fields if own or name not in FIELDS_OF_FORMAT_3}


def _model_files(version: Path) -> list[Path]:
    return [path for path in version.iterdir() if path.name.endswith((".json", ".safetensors"))]


def _is_version(path: Path) -> bool:
    return path.name.isdecimal() and path.name == str(int(path.name)) and path.is_dir()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path.name} can't be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error


def write_json(path: Path, value: Any) -> None:
    path.write_text(_lay_out(value) + "\n")


def _lay_out(value: Any, indent: str = "") -> str:
    """Formats JSON with one line for each list item, so that files diff well."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        members = (f"{inner}{json.dumps(k)}: {_lay_out(v, inner)}" for k, v in value.items())
        return "{\n" + ",\n".join(members) + f"\n{indent}}}"
    if isinstance(value, list | tuple) and value:
        return "[\n" + ",\n".join(inner + json.dumps(item) for item in value) + f"\n{indent}]"
    return json.dumps(value)
