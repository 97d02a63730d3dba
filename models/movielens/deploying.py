"""Everything that embserve needs from a trainer: three saved models, a catalog, and a `compose`."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from torch import nn

import embserve
from models.movielens.data import Film
from models.movielens.features import Features, Inputs
from models.movielens.networks import Ranker

RETRIEVE = 100


def deploy(features: Features, ranker: Ranker, films: Sequence[Film], out: Path) -> None:
    """Writes the next version of the model `out`, and keeps its parts in `out/stages`."""
    stages = out / "stages"

    def save(name: str, module: nn.Module, example: Inputs, **more: object) -> Path:
        spec, vocabularies = features.spec(example) | more, features.vocabularies(example)
        embserve.save(module, stages / name, example, spec=spec, vocabularies=vocabularies)
        return stages / name

    # An example needs two rows, and its values don't matter.
    users, items = features.of_users([1, 2], [[], []]), features.of_films(films[:2])
    query = save("user_tower", ranker.user_tower, users)
    vectors = save("item_tower", ranker.item_tower, items)
    rank = save("ranker", ranker, users | items, score="like")

    catalog = stages / "films.parquet"
    pq.write_table(pa.Table.from_pylist([catalog_row(film) for film in films]), catalog)
    _embserve("catalog", out, catalog, "--key", "film")
    _embserve(
        "compose",
        *("--query", query, "--items", vectors, "--rank", rank, "--rank-by", "relevance"),
        *("--retrieve", RETRIEVE, "--out", out),
    )
    # Servers refuse a version whose inputs would break an earlier version's callers, unless it is
    # pinned. This model has no other callers, so you may change its inputs between runs.
    versions = [int(folder.name) for folder in out.iterdir() if folder.name.isdecimal()]
    if len(versions) > 1 or (out / "pinned").exists():
        _embserve("pin", out, max(versions))


def catalog_row(film: Film) -> dict[str, object]:
    """Names the columns after the models' inputs, so that the server can fill those inputs."""
    return {"film": film.id, "title": film.title, "year": film.year, "genres": film.genres}


def _embserve(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print("$ embserve", *words, flush=True)
    if subprocess.run([sys.executable, "-m", "embserve", *words]).returncode:
        sys.exit(f"embserve {words[0]} failed")
