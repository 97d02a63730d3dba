"""The search by a matrix product, which a GPU uses. Torch's CPU runs the same code."""

import numpy as np
import pytest
import torch

import embserve
from embserve import _native
from embserve.retrieval.on_device import DeviceSearcher
from tests.helpers.operating import InProcess
from tests.recommend import shop


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_finds_what_the_native_index_finds(device, cosine):
    random, items = np.random.default_rng(0), np.arange(640, dtype=np.int32)
    vectors = _native.StoredVectors(5)
    searcher = DeviceSearcher(vectors, cosine, torch.device(device))
    # Whole numbers tie exactly, unless they are scaled to length 1.
    values = random.normal(size=(640, 5)) if cosine else random.integers(-2, 3, (640, 5))
    values[3] = 0
    for part in items[:600], items[590:]:
        vectors.set(part, values[part].astype(np.float32))
        searcher.put(part, 1)
    index = _native.Index(vectors, cosine, np.zeros(6, np.float32), items, 1)
    asked = [
        (
            values[count].astype(np.float32),
            random.integers(2**63, size=words, dtype=np.uint64),
            count,
        )
        for count, words in [(1, 10), (50, 10), (50, 1), (5, 0)]
    ]
    found, expected = ([_native.Search(*own) for own in asked] for _ in range(2))
    searcher.search(found, 1)
    index.search(expected, 1)
    for own, other in zip(found, expected, strict=True):
        assert own.found()[0].tolist() == other.found()[0].tolist()
        assert own.found()[1] == pytest.approx(other.found()[1], abs=1e-5)


@pytest.mark.gpu
def test_a_gpu_recommends_what_a_cpu_does(home):
    shop.save_sequential(home.parent / "next", shop.Sequential())
    asked = {"context": {"history": ["m1", "m50"]}}
    with InProcess(home.parent, device="cuda") as server:
        server.put_items("home", [{"item": "new", "price": 9.0}])
        server.put_keys("next", ["m1", "new"], torch.randn(2, 8).tolist(), "items")
        for name, context in ("home", {"user": "u1"}), ("next", {}):
            body = {"context": asked["context"] | context}
            found = server.recommend(name, body).json()["items"]
            assert shop.keys_in(found) == shop.keys_in(
                embserve.load(home.parent / name).recommend(**body)
            )
