"""Reads and writes a version's origins. Only a publisher reads them, and no server does."""

from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from pydantic import TypeAdapter, ValidationError

from embserve.errors import ModelError
from embserve.model.graph import Graph
from embserve.model.manifest import Manifest
from embserve.model.origins import Origins, Sources
from embserve.storage.checksums import require_checksums
from embserve.storage.version_folder import read_json, write_json

_JSON, _TENSORS = "origins.json", "origins.safetensors"


def write_origins(version: Path, origins: Origins) -> None:
    if made := {name: own.contiguous().clone() for name, own in origins.recipe.constants.items()}:
        (version / _TENSORS).write_bytes(safetensors.torch.save(made))
    write_json(version / _JSON, {"sources": asdict(origins.sources), **origins.recipe.to_json()})


def read_origins(version: Path, manifest: Manifest) -> Origins:
    listed = {file.name: file.crc32 for file in manifest.files if file.name in (_JSON, _TENSORS)}
    if _JSON not in listed:
        raise ModelError(
            f"{version} doesn't record which weights it was made from: save the model again with "
            "`embserve.save`"
        )
    require_checksums(version, listed)
    stored = read_json(version / _JSON)
    made = safetensors.torch.load_file(version / _TENSORS) if _TENSORS in listed else {}
    try:
        sources = TypeAdapter(Sources).validate_python(stored["sources"])
    except (ValidationError, KeyError, TypeError) as error:
        raise ModelError(f"{_JSON} is malformed") from error
    return Origins(sources, Graph.from_json(stored, made))
