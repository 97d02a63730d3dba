"""Holds filters, `exclude`, `include`, `limit_per` and the exact search to a plain oracle."""

from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import embserve
from tests.recommend import shop

COUNT, WIDTH = 700, 6
_random = np.random.default_rng(0)
# Small whole numbers give exact scores, and many ties.
VECTORS = _random.integers(-3, 4, (COUNT, WIDTH)).astype(np.float32)
ITEMS = [own | {"vector": v.tolist()} for own, v in zip(shop.films(COUNT), VECTORS, strict=True)]
for number, item in enumerate(ITEMS):
    item["tags"] = [f"t{n}" for n in _random.integers(200, size=number % 4)]

KEYS = st.sampled_from([*shop.keys(COUNT), "nobody"])
VALUES = {
    "item": KEYS,
    "year": st.integers(1988, 1997) | st.sampled_from([1992.5, 1993.0, -1e30, 1e30]),
    "price": st.sampled_from([-1, 0, 0.25, 0.3, 1, 1.75, 2]),
    "in_stock": st.booleans(),
    "brand": st.sampled_from(["", "b0", "b1", "b25", "b4", "z"]),
    "genres": st.sampled_from([*shop.GENRES, "Western"]),
    "tags": st.integers(0, 210).map("t{}".format),
    "sizes": st.integers(-5, 310),
    "added": st.integers(0, 110).map(lambda h: datetime.fromtimestamp(1704067200 + 3600 * h, UTC)),
}


def conditions_on(values):
    single = dict.fromkeys(("$eq", "$ne", "$gt", "$gte", "$lt", "$lte"), values)
    lists = {name: st.lists(values, max_size=40) for name in ("$in", "$nin")}
    tests = [st.fixed_dictionaries({n: own}) for n, own in (single | lists).items()]
    one = st.one_of(*tests, st.fixed_dictionaries({"$exists": st.booleans()}))
    return st.one_of(values, one, st.builds(dict.__or__, one, one), one.map(lambda t: {"$not": t}))


FILTERS = st.recursive(
    st.one_of(st.fixed_dictionaries({name: conditions_on(own)}) for name, own in VALUES.items()),
    lambda parts: st.one_of(
        st.builds(dict.__or__, parts, parts),
        parts.map(lambda own: {"$not": own}),
        *(
            st.lists(parts, min_size=1, max_size=3).map(lambda p, n=n: {n: p})
            for n in ("$and", "$or")
        ),
    ),
    max_leaves=5,
)
QUERIES = st.lists(st.integers(-3, 3), min_size=WIDTH, max_size=WIDTH)
LIMITS = st.dictionaries(
    st.sampled_from(["brand", "genres", "year", "tags"]), st.integers(1, 3), max_size=2
)
quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


def scores_for(query, items):
    return {own["item"]: float(np.dot(own["vector"], query)) for own in items}


@pytest.fixture(scope="module", params=["from a file", "from updates"])
def stocked(request, echo, tmp_path_factory):
    """The second catalog reaches the same items through changes, removals and additions."""
    model = tmp_path_factory.mktemp("oracle") / "shop"
    others = shop.films(300, seed=1)
    first = [ITEMS[-1 - n] | own for n, own in enumerate(others)] + [ITEMS[0] | {"item": "gone"}]
    shop.give_catalog(model, ITEMS if request.param == "from a file" else first)
    shop.compose(echo(WIDTH), "column:vector", model)
    if request.param == "from updates":
        embserve.update_items(model, ITEMS[:400], remove=["gone"])
        embserve.update_items(model, remove=shop.keys(COUNT)[250:])
        embserve.update_items(model, ITEMS[250:])
    return embserve.load(model, threads=2)


@quick
@given(QUERIES, FILTERS, st.lists(KEYS, max_size=30), st.sampled_from([1, 3, 10, 100, 1000]))
def test_filters_and_exclusions(stocked, query, condition, exclude, top_k):
    scores = scores_for(query, ITEMS)
    found = stocked.recommend({"vector": query}, top_k, filter=condition, exclude=exclude)
    assert shop.keys_in(found) == shop.best(ITEMS, scores, top_k, condition, exclude)
    assert [own["score"] for own in found] == [scores[own["item"]] for own in found]


@quick
@given(QUERIES, st.just({}) | FILTERS, LIMITS, st.sampled_from([1, 5, 30]))
def test_limits_on_a_column(stocked, query, condition, limits, top_k):
    found = stocked.recommend({"vector": query}, top_k, filter=condition, limit_per=limits)
    assert shop.keys_in(found) == shop.best(
        ITEMS, scores_for(query, ITEMS), top_k, condition, (), limits
    )


@quick
@given(QUERIES, st.just({}) | FILTERS, st.lists(KEYS, max_size=30), st.lists(KEYS, max_size=30))
def test_only_included_items(stocked, query, condition, include, exclude):
    options = {"filter": condition, "exclude": exclude}
    found = stocked.recommend({"vector": query}, include=include, retrieve=0, **options)
    included = [own for own in ITEMS if own["item"] in include]
    assert shop.keys_in(found) == shop.best(included, scores_for(query, ITEMS), **options)


def test_fields_come_back_as_they_were_given(stocked):
    columns = list(ITEMS[0])
    found = stocked.recommend({"vector": [0] * WIDTH}, COUNT, fields=columns)
    for own, item in zip(found, ITEMS, strict=True):
        added = item["added"] and item["added"].strftime("%Y-%m-%dT%H:%M:%SZ")
        assert own["fields"] == item | {"added": added}


CONTEXTS = st.fixed_dictionaries(
    {
        "user": st.sampled_from([*shop.USERS, "new"]),
        "history": st.lists(st.sampled_from(shop.keys(70)), max_size=7),
    }
)
FILMS = shop.films()
FILM_KEYS = st.lists(st.sampled_from(shop.keys(62)), max_size=8)
FILM_FILTERS = st.sampled_from(["year", "genres", "item"]).flatmap(
    lambda name: st.fixed_dictionaries({name: conditions_on(VALUES[name])})
)


@pytest.fixture(scope="module")
def composed(towers):
    return embserve.load(towers.folder / "home")


@quick
@given(CONTEXTS, st.just({}) | FILM_FILTERS, FILM_KEYS, FILM_KEYS, st.sampled_from([0, 5, 20, 100]))
def test_retrieval_and_ranking_agree_with_pytorch(
    towers, composed, context, condition, include, exclude, retrieve
):
    options = {"filter": condition, "exclude": exclude, "include": include, "retrieve": retrieve}
    found = composed.recommend(context, 5, outputs=["cvr"], **options)
    assert shop.keys_in(found) == towers.expected(context, FILMS, 5, **options)
    ctr, cvr = (towers.ranking(context, FILMS, name) for name in ("ctr", "cvr"))
    for own in found:
        assert own["score"] == pytest.approx(ctr[own["item"]], abs=1e-5)
        assert own["outputs"] == {"cvr": pytest.approx(cvr[own["item"]], abs=1e-5)}


def test_a_weighted_sum_counts_a_null_as_zero(towers, composed):
    context = {"user": "u3"}
    ctr, cvr = (towers.ranking(context, FILMS, name) for name in ("ctr", "cvr"))
    sums = {o["item"]: ctr[o["item"]] + 5 * cvr[o["item"]] - (o["price"] or 0) for o in FILMS}
    found = composed.recommend(context, 60, rank_by={"ctr": 1, "cvr": 5, "price": -1})
    assert shop.keys_in(found) == shop.best(FILMS, sums, 60)
    assert [own["score"] for own in found] == pytest.approx(sorted(sums.values())[::-1], abs=1e-5)
    assert shop.keys_in(composed.recommend(context, 60, rank_by="cvr")) == shop.best(FILMS, cvr, 60)


def test_a_limit_makes_a_ranker_look_beyond_the_items_retrieved(composed):
    limits = {"filter": {"brand": {"$exists": True}}, "limit_per": {"brand": 1}}
    for user in shop.USERS:
        found = composed.recommend({"user": user}, 5, retrieve=5, fields=["brand"], **limits)
        assert len({own["fields"]["brand"] for own in found}) == 5
