"""Names what an update replaces whole: the graph's constants, and managed-collision maps."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from embserve.model.manifest import Manifest
from embserve.model.origins import CONSTANT, KEYS
from embserve.model.parts import Parts
from embserve.storage.safetensors_header import StoredTensor, read_header
from embserve.storage.version_folder import CONSTANTS
from embserve.storage.vocabulary_file import mapping_of_keys

# Each name is a constant's name followed by CONSTANT, or a vocabulary's file followed by KEYS.
Weights = dict[str, NDArray[Any]]


def stored_forms(version: Path, manifest: Manifest) -> dict[str, StoredTensor]:
    """Returns the type and the shape of each weight, from the headers of the version's files."""

    def tensors_in(name: str) -> dict[str, StoredTensor]:
        with (version / name).open("rb") as file:
            return read_header(file)[0]

    constants = tensors_in(CONSTANTS) if (version / CONSTANTS).exists() else {}
    maps = {file: tensors_in(file).get("keys") for file in manifest.vocabularies}
    forms = {name + CONSTANT: form for name, form in constants.items()}
    return forms | {file + KEYS: form for file, form in maps.items() if form}


def named(weights: Mapping[str, NDArray[Any]], ending: str) -> Weights:
    """Picks the weights of one kind, and takes the ending off their names."""
    return {n.removesuffix(ending): own for n, own in weights.items() if n.endswith(ending)}


def with_weights(parts: Parts, weights: Weights) -> Parts:
    """Returns parts that have these weights, and that share all else with `parts`."""
    if not weights:
        return parts
    about, graph = parts.manifest.vocabularies, parts.graph
    maps = {file: mapping_of_keys(keys, about[file]) for file, keys in named(weights, KEYS).items()}
    constants = {name: torch.from_numpy(own) for name, own in named(weights, CONSTANT).items()}
    graph = graph and replace(graph, constants=graph.constants | constants)
    return replace(parts, graph=graph, vocabularies=parts.vocabularies | maps)
