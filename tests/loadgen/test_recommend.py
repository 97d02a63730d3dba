"""Load tests of the `:recommend` route, against a real server."""

import json

import pytest

from embserve.errors import EmbserveError
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, body
from tests.helpers.tools import ROOT
from tests.loadgen.fake_server import TRIALS
from tests.recommend import shop

LIGHT = "--rate", 100, "--distinct", 20
STEPS = ["query", "filter", "search", "join", "rank", "select"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    user = shop.save_user_tower(root / "user", shop.UserTower())
    item = shop.save_item_tower(tmp_path_factory.mktemp("item") / "item", shop.ItemTower())
    ranker = shop.save_ranker(root / "ranker", shop.Ranker())
    shop.save_sequential(root / "sequential", shop.Sequential())
    for name in "home", "towers", "ranker":
        shop.give_catalog(root / name, shop.films())
    shop.compose(user, item, root / "home", "--rank", ranker)
    shop.compose(user, item, root / "towers")
    return root


@pytest.fixture(scope="module")
def server(models):
    with Server(models, "--threads", 1, "--admin-token", ADMIN_TOKEN) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "flags", "steps"),
    [
        ("home", ["--output", "cvr"], STEPS),
        ("home", ["--scenario", ROOT / "loadtest/scenarios/recommend.toml"], STEPS),
        ("towers", ["--model-version", 1], ["query", "filter", "search", "select"]),
        ("sequential", ["--recommend"], ["query", "filter", "search", "select"]),
        ("ranker", ["--recommend"], ["filter", "join", "rank", "select"]),
    ],
)
def test_made_up_requests_are_answered_and_no_stage_counts_twice(
    loadtest, server, tmp_path, model, flags, steps
):
    before = server.metric("embserve_recommendations_total", model=model)
    run = loadtest(server.address, *LIGHT, *flags, "--report", tmp_path / "page", model=model)
    assert (run.status, run.json["errors"], run.json["route"]) == (0, {}, "recommend")
    served = server.metric("embserve_recommendations_total", model=model) - before
    assert served - TRIALS == run.json["answered"] > 0
    stages = run.json["server_stages_ms"]
    assert list(stages) == ["receive", "decode", "queue", *steps, "encode", "total"]
    page = (tmp_path / "page").read_text()
    assert "the :recommend route" in run.printed and "the :recommend route" in page
    assert run.json["scenario"]["batch"] is None and "batch" not in page
    assert "got no items" not in run.printed


@pytest.mark.parametrize(
    ("model", "flags"), [("ranker", []), ("sequential", []), ("home", ["--no-recommend"])]
)
def test_only_a_composed_model_is_asked_to_recommend_by_default(loadtest, server, model, flags):
    run = loadtest(server.address, *LIGHT, "--batch", 3, *flags, model=model)
    assert (run.status, run.json["errors"], run.json["route"]) == (0, {}, "infer")
    assert "the infer route" in run.printed
    assert "dense" in run.json["server_stages_ms"]


def test_a_model_folder_gives_the_vocabularies_of_every_stage(loadtest, server, models):
    flags = *LIGHT, "--admin-token", ""
    assert (
        "hides the vocabulary of 'user', so"
        in loadtest(server.address, *flags, model="home").printed
    )
    run = loadtest(server.address, *flags, "--model-folder", models / "home", model="home")
    assert (run.status, run.json["errors"]) == (0, {})
    drawn = {
        name: (own["source"], own["of"]) for name, own in run.json["workload"]["values"].items()
    }
    assert drawn == {"user": ("vocabulary", 20), "history": ("vocabulary", 60)}


@pytest.mark.parametrize(("model", "candidates"), [("home", 25), ("towers", 60)])
def test_keys_are_drawn_from_the_catalog_and_candidates_are_counted(
    loadtest, server, model, candidates
):
    flags = "--recommend-with", '{"exclude": 2, "retrieve": 25, "exact": true}'
    before = server.metric("embserve_unknown_keys_total", model=model)
    run = loadtest(server.address, *LIGHT, *flags, model=model)
    assert (run.status, run.json["errors"]) == (0, {})
    assert run.json["workload"]["values"]["exclude"]["distinct"] > 10
    assert server.metric("embserve_unknown_keys_total", model=model) == before
    assert run.json["candidates_per_request"] == pytest.approx(candidates, abs=2)


def test_only_the_keys_of_a_stored_catalog_are_shown_to_any_caller(server):
    assert server.put_items("ranker", remove=["m7"]).status == 200
    keys = server.get("/v2/models/ranker/values/keys").json()
    assert (keys["total"], {*keys["values"]}) == (59, {*shop.keys(60)} - {"m7"})
    server.get("/v2/models/sequential/values/keys").assert_refused(401, "admin token")
    assert server.get("/v2/models/sequential/values/keys", ADMIN).json()["total"] == 60


def test_a_filter_that_nothing_passes_earns_a_warning(loadtest, server):
    flags = "--recommend-with", '{"filter": {"brand": "none"}}'
    assert "got no items" in loadtest(server.address, *LIGHT, *flags, model="ranker").printed


def test_a_file_is_replayed_to_its_route(loadtest, server, tmp_path):
    file, context = tmp_path / "r.jsonl", {"user": "u1"}
    lines = [{"context": context, "retrieve": 0, "include": ["m1"]}, {"context": context}]
    file.write_text("\n".join(map(json.dumps, lines)))
    url = f"http://{server.address}/v1/models/home:recommend"
    run = loadtest(url, "--rate", 100, "--requests", file, model="home")
    assert (run.status, run.json["errors"], run.json["route"]) == (0, {}, "recommend")
    assert set(STEPS) < set(run.json["server_stages_ms"])
    for flag, message in ("--binary", "only to the infer route"), ("--no-recommend", "leave out"):
        with pytest.raises(EmbserveError, match=message):
            loadtest(url, "--requests", file, flag, model="home")

    file.write_text(json.dumps(body({"user": ["u1"], "item": ["m1"]})))
    run = loadtest(url, "--rate", 100, "--requests", file, model="home")
    assert (run.status, run.json["errors"], run.json["route"]) == (0, {}, "infer")
    with pytest.raises(EmbserveError, match="for the infer route: leave out --recommend"):
        loadtest(url, "--requests", file, "--recommend", model="home")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("home", ["--batch", 1], "--batch applies only to the infer route.* --no-recommend"),
        ("ranker", ["--recommend", "--binary"], "--binary applies only .* leave it out$"),
        ("ranker", ["--recommend", "--shared", "user"], "--shared applies only"),
        ("home", ["--input-data", "-"], "perf_analyzer, which can't call :recommend"),
        ("home", ["--recommend-with", '{"filtr": {}}'], "answered 400: .*did you mean 'filter'"),
        ("home", ["--top-k", 5, "--recommend-with", '{"retrieve": 4}'], "'top_k', which is 5"),
        ("user", ["--recommend"], "'user' has no items to recommend"),
    ],
)
def test_a_mistake_is_explained_before_any_load(loadtest, server, model, flags, message):
    with pytest.raises(EmbserveError, match=message):
        loadtest(server.address, *LIGHT, *flags, model=model)
