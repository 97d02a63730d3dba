import farmhash
import mmh3
import numpy as np
import pytest
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction import FeatureHasher

from embserve import hash_ids

WIDE = 2**62


@pytest.mark.parametrize(
    ("value", "xxh64", "murmur3_32"),
    [
        ("", 0xEF46DB3751D8E999, 0x00000000),
        ("abc", 0x44BC2CF5AD770999, 0xB3DD93FA),
        ("The quick brown fox jumps over the lazy dog", 0x0B242D361FDA71BC, 0x2E4FF723),
    ],
)
def test_the_published_vectors(value, xxh64, murmur3_32):
    assert hash_ids(value, WIDE) == xxh64 % WIDE
    assert hash_ids(value, WIDE, function="murmur3_32") == murmur3_32


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    values=st.lists(st.text(max_size=80) | st.integers(-(2**63), 2**64 - 1), min_size=1),
    seed=st.integers(0, 2**32 - 1),
    size=st.integers(1, 2**40),
)
def test_agrees_with_the_reference_libraries(values, seed, size):
    texts = [str(value).encode() for value in values]
    assert hash_ids(values, size, seed=seed, first_id=3).tolist() == [
        3 + xxhash.xxh64_intdigest(text, seed) % size for text in texts
    ]
    assert hash_ids(values, size, function="murmur3_32", seed=seed).tolist() == [
        mmh3.hash(text, seed, signed=False) % size for text in texts
    ]


def test_a_number_is_hashed_as_its_digits_whatever_holds_it():
    forms = [[17]], [[17.0]], [["17"]], [[b"17"]], np.uint8([[17]]), torch.tensor([[17]])
    assert {hash_ids(form, WIDE).item() for form in forms} == {hash_ids("17", WIDE).item()}
    assert hash_ids([["a", 17.0]] * 200, WIDE)[-1, 1] == hash_ids(17, WIDE)
    assert hash_ids([17, 2**63 + 5], WIDE)[1] == hash_ids(str(2**63 + 5), WIDE)
    for wrong in [1.5], ["a", 1.5], [None], [float("nan")]:
        with pytest.raises(ValueError, match="values"):
            hash_ids(wrong, 10)
    with pytest.raises(ValueError, match="0 ids"):
        hash_ids("a", 0)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(values=st.lists(st.text(max_size=300), min_size=1), size=st.integers(1, 2**31 - 1))
def test_agrees_with_scikit_learn_and_farmhash(values, size):
    hasher = FeatureHasher(size, input_type="string")
    columns = hasher.transform([[value] for value in values]).indices
    assert hash_ids(values, size, function="sklearn").tolist() == columns.tolist()
    assert hash_ids(values, size, function="farmhash64").tolist() == [
        farmhash.fingerprint64(value) % size for value in values
    ]


def test_the_values_that_tensorflow_keras_and_spark_publish():
    fingerprints = [12917804110809363939, 11795596070477164822, 11430444447143000872]
    assert hash_ids([*"abc"], WIDE, function="farmhash64").tolist() == [
        number % WIDE for number in fingerprints
    ]
    assert hash_ids([*"ABCDE"], 3, function="farmhash64").tolist() == [1, 0, 1, 1, 2]
    assert hash_ids([*"abcd"], 100, function="spark").tolist() == [67, 65, 68, 90]


def test_a_pipelines_hash_takes_no_seed():
    with pytest.raises(ValueError, match="fixed seed"):
        hash_ids("a", 10, function="spark", seed=1)
