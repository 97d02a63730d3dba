"""Learned vectors to search, since random ones have no clusters, and queries that lie among them.

The vectors are XLM-RoBERTa's token table (Conneau and others, 2020), centred and projected on its
first 64 principal axes. The first run downloads that model, which takes 1.1 GB.
"""

from pathlib import Path

import faiss
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors import safe_open

from loadtest.peers.environments import USUAL_HOME

Matrix = NDArray[np.float32]

WIDTH, TOKENS = 64, 250_000
_NEIGHBOURS = 10


def _learned() -> tuple[Matrix, NDArray[np.int64]]:
    """Returns the vectors, and about the nearest neighbours of each."""
    kept = USUAL_HOME.with_name("tokens.npz")
    if not kept.exists():
        file = hf_hub_download("FacebookAI/xlm-roberta-base", "model.safetensors")
        with safe_open(file, "numpy") as weights:
            table = weights.get_tensor("roberta.embeddings.word_embeddings.weight")[:TOKENS]
        table = table - table.mean(axis=0)
        axes = np.linalg.eigh(table.T @ table).eigenvectors[:, : -WIDTH - 1 : -1]
        vectors = np.ascontiguousarray(table @ axes)
        index = faiss.index_factory(WIDTH, "IVF1024,Flat")
        index.train(vectors[::5])
        index.add(vectors)
        index.nprobe = 4
        kept.parent.mkdir(parents=True, exist_ok=True)
        np.savez(kept, vectors, index.search(vectors, _NEIGHBOURS + 1)[1][:, 1:])
    vectors, neighbours = np.load(kept).values()
    return vectors, neighbours


def vectors_and_queries(count: int, queries: int) -> tuple[Matrix, Matrix]:
    """Beyond the tokens themselves, each item is a random blend of a token and one near it.

    A query is the mean of a token and two near it.
    """
    tokens, neighbours = _learned()
    random = np.random.default_rng(0)

    def near(chosen: NDArray[np.int64]) -> Matrix:
        return tokens[neighbours[chosen, random.integers(_NEIGHBOURS, size=len(chosen))]]

    chosen = random.integers(TOKENS, size=queries)
    made = (tokens[chosen] + near(chosen) + near(chosen)) / 3
    chosen = random.integers(TOKENS, size=max(count - TOKENS, 0))
    shares = random.random((len(chosen), 1), np.float32)
    return np.vstack([tokens[:count], shares * tokens[chosen] + (1 - shares) * near(chosen)]), made


def write_parquet(file: Path, columns: dict[str, np.ndarray]) -> Path:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def column(own: np.ndarray) -> pa.Array:
        return (
            pa.FixedSizeListArray.from_arrays(own.ravel(), own.shape[1])
            if own.ndim == 2
            else pa.array(own)
        )

    pq.write_table(pa.table({name: column(own) for name, own in columns.items()}), file)
    return file
