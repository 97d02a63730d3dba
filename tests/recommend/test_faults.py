"""Faults that filtered vector searches are known for, each with its right behaviour."""

import numpy as np
import pyarrow as pa
import pytest

import embserve
from embserve.errors import RequestError
from tests.helpers.operating import InProcess, command
from tests.helpers.server import ADMIN
from tests.recommend import shop

# The scores for QUERY are 4, 3, 2 and 1.
C = {"item": [*"abcd"], "vector": [[4.0, 0], [3.0, 0], [2.0, 0], [1.0, 0]], "year": [0, 1, 2, None]}
QUERY = {"vector": [1, 0]}


def stocked(tmp_path, echo, columns, *flags):
    model = tmp_path / "models" / "shop"
    shop.give_catalog(model, columns)
    printed = shop.compose(echo(len(columns["vector"][-1])), "column:vector", model, *flags)
    return model, printed


def as_lists(matrix):
    return pa.FixedSizeListArray.from_arrays(matrix.astype(np.float32).ravel(), matrix.shape[1])


def clustered(count, width=16):
    random = np.random.default_rng(0)
    centers = random.normal(size=(200, width))
    return (
        centers[random.integers(200, size=count)] + 0.3 * random.normal(size=(count, width))
    ).astype(np.float32)


def letters(model, **options):
    return "".join(shop.keys_in(model.recommend(QUERY, **options)))


@pytest.fixture
def c(tmp_path, echo):
    return stocked(tmp_path, echo, C)[0]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, echo):
    return embserve.load(stocked(tmp_path_factory.mktemp("c"), echo, C)[0])


@pytest.fixture(scope="module")
def large(tmp_path_factory, echo):
    vectors = clustered(100_000)
    columns = {
        "item": np.arange(len(vectors)),
        "vector": as_lists(vectors),
        "lot": np.arange(len(vectors)) % 100,
        "side": vectors[:, 0],  # A filter on this column allows or bars whole clusters.
    }
    model, printed = stocked(
        tmp_path_factory.mktemp("large"), echo, columns, "--index", "partitioned"
    )
    return embserve.load(model), vectors, printed


@pytest.mark.parametrize("retrieve", [10, 500])
def test_no_filter_starves_a_partitioned_search(large, retrieve):
    model, vectors, _ = large
    order, context = np.argsort(-(vectors @ vectors[0])), {"vector": vectors[0]}

    def found(**options):
        return shop.keys_in(model.recommend(context, retrieve=retrieve, **options))

    assert found(filter={"item": {"$in": order[-12:]}}) == order[-12:-2].tolist()
    for barred in 5000, 60_000:
        rest = found(exclude=order[:barred])
        assert len(rest) == 10 and set(rest) <= set(order[barred:][:100].tolist())


@pytest.mark.parametrize("is_usual", [True, False], ids=["near the items", "from anywhere"])
@pytest.mark.parametrize(
    "condition",
    [
        {},
        *({"lot": {"$lt": n}} for n in (50, 10, 3)),
        *({"side": {"$gt": x}} for x in (0, 1.4, 1.9)),
    ],
    ids=str,
)
@pytest.mark.cpu_only
def test_a_partitioned_search_keeps_its_recall_under_a_filter(large, condition, is_usual):
    model, vectors, printed = large
    assert float(printed.partition("best 100 is ")[2][:5]) >= 0.95
    random = np.random.default_rng(0)
    queries = vectors[:100] + vectors[100:200] / 4 if is_usual else random.normal(size=(100, 16))
    hits = 0
    for query in queries:
        near, exact = (
            model.recommend(
                {"vector": query}, 100, filter=condition, exact=own, fields=[*condition]
            )
            for own in (False, True)
        )
        hits += len(set(shop.keys_in(near)) & set(shop.keys_in(exact)))
        assert len(near) == 100 and all(shop.passes(own["fields"], condition) for own in near)
    assert 0.94 <= hits / 100**2 < (1.01 if condition else 1)


def test_an_exact_search_of_a_partitioned_index_is_the_true_top(large):
    model, vectors, _ = large
    for query in vectors[:5]:
        scores = vectors.astype(np.float64) @ query
        found = model.recommend({"vector": query}, 300, exact=True)
        assert [own["score"] for own in found] == pytest.approx(
            np.sort(scores)[::-1][:300], abs=1e-5
        )


NULLS = [(0, "a"), ({"$lte": 1}, "ab"), ({"$ne": 0}, "bcd"), ({"$not": {"$gt": 0}}, "ad")]


def test_a_null_is_no_value(c):
    def check(with_e):
        model = embserve.load(c)
        for test, expected in NULLS:
            assert letters(model, filter={"year": test}) == expected.replace(
                "d", "de" if with_e else "d"
            )

    check(False)
    embserve.update_items(c, [{"item": "e", "vector": [0.5, 0]}])
    check(True)
    assert "Merged 2 files" in command("compact", c)
    check(True)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"exclude": ["a"], "top_k": 3}, "bcd"),
        ({"filter": {"year": {"$gte": 1.5}}}, "c"),
        ({"filter": {"year": {"$lte": -0.5}}}, ""),
        ({"filter": {"year": {"$lt": 1e30}}}, "abc"),
        ({"filter": {"year": 1.5}}, ""),
        ({"filter": {"year": {"$in": []}}}, ""),
        ({"filter": {"year": {"$nin": []}}}, "abcd"),
        ({"filter": {}}, "abcd"),
        ({"include": [], "retrieve": 0}, ""),
        ({"similar_to": ["b", "nobody"]}, "acd"),
        ({"rank_by": {"score": 1, "year": 1.25}}, "cbad"),
        ({"limit_per": {"year": 1}}, "abcd"),
    ],
)
def test_bounds_are_not_rounded_and_empty_lists_are_conditions(loaded, options, expected):
    assert letters(loaded, **options) == expected


def nested(depth):
    return {"$not": nested(depth - 1)} if depth else {"year": 1}


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"filter": {"$or": []}}, 400, "one filter or more"),
        ({"filter": {"yaer": 1}}, 400, "did you mean 'year'"),
        ({"filter": {"year": "1"}}, 400, "holds whole numbers"),
        ({"filter": {"year": True}}, 400, "holds whole numbers"),
        ({"filter": {"year": float("nan")}}, 400, "holds whole numbers"),
        ({"filter": {"item": 1}}, 400, "holds text"),
        ({"filter": {"year": None}}, 400, "$exists"),
        ({"filter": {"year": [1]}}, 400, "$in"),
        ({"filter": {"year": {}}}, 400, "no test"),
        ({"filter": {"year": {"$gtee": 1}}}, 400, "the tests are $eq"),
        ({"filter": {"year": {"$in": 1}}}, 400, "list"),
        ({"filter": []}, 400, "object"),
        ({"filter": nested(13)}, 400, "12 levels"),
        ({"filter": nested(500)}, 400, "levels"),
        ({"filter": {"$or": [{"year": 1}] * 257}}, 413, "256 conditions"),
        ({"filter": {"$or": [{}] * 257}}, 413, "256 conditions"),
        ({"filter": {"year": {"$in": range(100_001)}}}, 413, "100000 values"),
        ({"exclude": range(100_001)}, 413, "100000 keys"),
        ({"exclude": "a"}, 400, "list of keys"),
        ({"exclude": [1.5]}, 400, "string or a whole number"),
        ({"similar_to": []}, 400, "needs a key"),
        ({"similar_to": ["nobody"]}, 400, "no key"),
        ({"top_k": 0}, 400, "1 or more"),
        ({"top_k": 10**9}, 413, "limit"),
        ({"retrieve": 9}, 400, "at least 'top_k'"),
        ({"fields": ["title"]}, 400, "no column"),
        ({"outputs": ["ctr"]}, 400, "ranker"),
        ({"rank_by": {"vector": 1}}, 400, "single numbers"),
        ({"rank_by": {}}, 400, "weights"),
        ({"limit_per": {"year": 0}}, 400, "1 or more"),
        ({"exact": "yes"}, 400, "true or false"),
        ({"topk": 3}, 400, "did you mean 'top_k'"),
        ({"context": {"vectr": [1, 0]}}, 400, "did you mean 'vector'"),
        ({"context": {}}, 400, "'vector' is missing"),
        ({"context": {"vector": [1, 0], "user": 2}}, 400, "out of range"),
        ({"context": {"vector": [1e39, 0]}}, 400, "vector"),
        ({"context": {"vector": [1e30, 0]}}, 422, "too large"),
    ],
)
def test_a_bad_request_is_refused_with_what_to_change(loaded, options, status, words):
    with pytest.raises(RequestError) as refusal:
        loaded.recommend(**{"context": QUERY} | options)
    assert (refusal.value.status, words in str(refusal.value)) == (status, True), refusal.value
    assert letters(loaded) == "abcd"


def test_numbers_keep_their_digits(tmp_path, echo):
    columns = {
        "item": ["007", "7"],
        "vector": [[2.0, 0], [1.0, 0]],
        "whole": [2**53, 2**53 + 1],
        "double": [2.0**53, 9.99],
        "single": pa.array([0.1, 16777216], pa.float32()),
    }
    model = embserve.load(stocked(tmp_path, echo, columns)[0])
    for condition, expected in [
        ({"whole": {"$gt": 2**53}}, ["7"]),
        ({"whole": {"$lt": 2**64}}, ["007", "7"]),
        ({"double": {"$gte": 2**53 + 1}}, []),
        ({"double": 9.99}, ["7"]),
        ({"single": {"$lte": 0.1}}, ["007"]),
        ({"single": {"$gte": 16777217}}, []),
        ({"single": {"$lt": 1e300}}, ["007", "7"]),
    ]:
        assert shop.keys_in(model.recommend(QUERY, filter=condition)) == expected, condition
    (found,) = model.recommend(QUERY, exclude=[7], fields=["whole", "single"])
    assert found == {"item": "007", "score": 2, "fields": {"whole": 2**53, "single": 0.1}}


def test_an_old_vector_does_not_outlive_its_update(tmp_path, echo):
    vectors = clustered(20_000)
    columns = {"item": np.arange(len(vectors)), "vector": as_lists(vectors)}
    model, _ = stocked(tmp_path, echo, columns, "--index", "partitioned")
    query, a = vectors[0], int((vectors @ vectors[0]).argmax())

    def check(server):
        def found(vector, **options):
            reply = server.recommend("shop", {"context": {"vector": vector.tolist()}, **options})
            return reply.json()["items"]

        assert a not in shop.keys_in(found(query, top_k=500))
        everything = found(query, top_k=len(vectors))
        assert shop.keys_in(everything).index(a) == len(everything) - 1 == len(vectors) - 1
        assert everything[-1]["score"] == pytest.approx(-3 * query @ query, rel=1e-5)
        assert found(-query)[0]["item"] == a

    with InProcess(model.parent) as server:
        server.put_items("shop", [{"item": a, "vector": (-3 * query).tolist()}])
        check(server)
        command("compact", model)
        check(server)
    with InProcess(model.parent) as server:
        check(server)


def test_a_removed_item_stays_away_until_it_is_added_again(c, echo):
    shop.compose(echo(2), "column:vector", c)
    embserve.update_items(c, remove=[])
    assert letters(embserve.load(c)) == "abcd"
    embserve.update_items(c, remove=["a", "nobody"])
    for step in ["compact", c], ["pin", c, 1]:
        command(*step)
        assert letters(embserve.load(c), include=["a"]) == "bcd"
    with InProcess(c.parent) as server:
        server.get("/v2/models/shop/items/a").assert_refused(404, "no item 'a'")
        server.put_items("shop", [{"item": "a", "vector": [3, 0]}])
        stored = server.get("/v2/models/shop/items/a", ADMIN).json()
        assert stored == {"item": "a", "vector": [3, 0], "year": None}
    # It has entered later than b, and so loses their tie.
    assert letters(embserve.load(c)) == "bacd"
    command("compact", c)
    assert letters(embserve.load(c), filter={"year": {"$exists": False}}) == "ad"


def test_an_undefined_score_never_wins(tmp_path, echo):
    vectors = {
        "zero": [0, 0],
        "tiny": [1e-20, 1e-20],
        "nan": [np.nan, 1],
        "short": [1],
        "none": None,
    }
    vectors |= {"east": [5, 0], "west": [-5, 0], "north": [0.1, 9]}
    columns = {"item": list(vectors), "vector": list(vectors.values())}
    model, printed = stocked(tmp_path, echo, columns, "--metric", "cosine")
    assert "Left out: 3 of the items, such as 'nan'" in printed
    with InProcess(model.parent) as server:
        found = server.recommend("shop", {"context": {"vector": [2, 0]}}).json()["items"]
        scores = {own["item"]: own["score"] for own in found}
        assert list(scores) == ["east", "tiny", "north", "zero", "west"]
        assert list(scores.values()) == pytest.approx([1, 0.5**0.5, 0.1 / 9, 0, -1], abs=1e-5)
        assert server.metric("embserve_items_left_out_total") == 3
        opposed = server.recommend("shop", {"similar_to": ["east", "west"]}).json()["items"]
        assert opposed == [{"item": key, "score": 0} for key in ("zero", "tiny", "north")]


@pytest.mark.parametrize("sign", [1, -1])
def test_int8_sums_do_not_saturate(tmp_path, echo, sign):
    b = np.tile([1, 0.5], 32)
    near_b = b + np.random.default_rng(0).normal(size=(10_000, 64)) / 100
    # The items of the other sign keep the index's center from taking the codes' size away.
    vectors = sign * np.vstack([near_b, b, np.ones(64), -near_b, -b, -b])
    columns = {"item": np.arange(len(vectors)), "vector": as_lists(vectors)}
    model = embserve.load(stocked(tmp_path, echo, columns)[0])
    assert model.recommend({"vector": [sign] * 64}, 1) == [{"item": 10_001, "score": 64}]


@pytest.mark.parametrize("width", [1, 3, 17, 200])
def test_any_width_and_any_scale_give_the_true_top(tmp_path, echo, width):
    random = np.random.default_rng(width)
    vectors = random.normal(size=(3000, width)) * 10.0 ** random.integers(-3, 3, (3000, 1)) + 50
    vectors, vectors[7] = vectors.astype(np.float32), 1e9
    model = embserve.load(
        stocked(tmp_path, echo, {"item": np.arange(3000), "vector": as_lists(vectors)})[0]
    )
    for query in random.normal(size=(10, width)).astype(np.float32):
        found = model.recommend({"vector": query}, 20)
        # Ranking every item scores each in full precision, without the codes.
        assert found == model.recommend({"vector": query}, 3000)[:20]
        expected = np.sort(vectors.astype(np.float64) @ query)[::-1][:20]
        assert [own["score"] for own in found] == pytest.approx(expected, rel=1e-4, abs=1e-2)


@pytest.mark.parametrize("condition", [None, {"lot": {"$lt": 8}}])
@pytest.mark.cpu_only
def test_recall_holds_for_new_items_far_from_every_partition(tmp_path, echo, condition):
    columns = {"item": np.arange(40_000), "vector": as_lists(clustered(40_000))}
    columns["lot"] = columns["item"] % 100
    model, _ = stocked(tmp_path, echo, columns, "--index", "partitioned")
    random = np.random.default_rng(1)
    with InProcess(model.parent) as server:

        def found(query, exact):
            asked = {"context": {"vector": query}, "filter": condition, "exact": exact}
            return set(shop.keys_in(server.recommend("shop", asked).json()["items"]))

        new = enumerate(random.normal(scale=1.5, size=(500, 16)).tolist(), 50_000)
        server.put_items("shop", [{"item": n, "vector": own, "lot": n % 20} for n, own in new])
        queries = random.normal(size=(40, 16)).tolist()
        assert np.mean([len(found(own, False) & found(own, True)) for own in queries]) >= 9.4
        asked = {"context": {"vector": queries[0]}, "filter": condition, "trace": True}
        assert "search_partitioned" in server.recommend("shop", asked).body.decode()


def test_an_included_item_takes_no_place_that_a_better_one_could_fill(tmp_path, echo):
    scores = {f"a{n}": 100.0 - n for n in range(20)} | {"b": 50.0, "worst": -9.0}
    vectors = [[score, 0] for score in scores.values()]
    columns = {"item": [*scores], "vector": vectors, "brand": [key[0] for key in scores]}
    model = embserve.load(stocked(tmp_path, echo, columns)[0])
    assert letters(model, top_k=2, limit_per={"brand": 1}, include=["worst"]) == "a0b"
