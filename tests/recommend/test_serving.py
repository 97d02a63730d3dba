"""The routes of a composed model, and what changes while it serves."""

import http.client
import itertools
import json
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import embserve
from embserve.errors import ModelError
from embserve.runtime.recommend import corpus
from tests.helpers.operating import InProcess, command, flip_last_byte
from tests.helpers.server import ADMIN, ADMIN_TOKEN, Server, die_with_parent, wait_until
from tests.recommend import shop

FILMS = shop.films()
CONTEXT = {"user": "u3", "history": ["m1", "m50"]}
ASKED = {"context": CONTEXT}


def found(server, **options):
    reply = server.recommend("home", ASKED | options)
    assert reply.status == 200, reply.body
    return shop.keys_in(reply.json()["items"])


@pytest.fixture(scope="module")
def server(towers):
    with Server(towers.folder / "home", "--admin-token", ADMIN_TOKEN) as running:
        yield running


@pytest.mark.cpu_only
def test_a_trace_and_the_metrics_show_each_stage(towers, server):
    names = "items_searched", "short_results", "unknown_keys", "recommendations"
    before = [server.metric(f"embserve_{name}_total") for name in names]
    options = {"filter": {"in_stock": True}, "exclude": ["m1", "nobody"]}
    reply = server.recommend("home", ASKED | options | {"trace": True, "fields": ["title"]})
    items, trace = reply.json()["items"], reply.json()["trace"]
    assert shop.keys_in(items) == towers.expected(CONTEXT, FILMS, **options)
    assert items[0]["fields"] == {"title": FILMS[int(items[0]["item"][1:]) - 1]["title"]}

    allowed = len(shop.best(FILMS, towers.ranking(CONTEXT, FILMS), 60, **options))
    stages = {own["stage"]: (own["items_in"], own["items_out"]) for own in trace["stages"]}
    assert list(stages) == ["query", "filter", "search", "join", "rank", "select"]
    assert list(stages.values())[1:] == [(60, allowed), (60, 20), (20, 20), (20, 20), (20, 10)]
    assert {"lookup", "search_exact"} <= {own["op"] for own in trace["kernels"]}
    assert server.get(f"/v2/traces/{reply.id}").json()["stages"] == trace["stages"]

    assert found(server, filter={"item": "m5"}) == ["m5"]
    wait_until(lambda: server.metric("embserve_request_contexts_open") == 0)
    after = [server.metric(f"embserve_{name}_total") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [61, 1, 1, 2]
    assert server.metric("embserve_request_duration_seconds_count", stage="search") >= 2
    assert server.metric("embserve_ids_total", table="query/seen") >= 10
    assert server.metric("embserve_catalog_items") == 60
    spent = (server.metric("embserve_request_duration_seconds_sum", stage=own) for own in stages)
    assert server.metric("embserve_worker_busy_seconds_total") >= sum(spent)


def test_feedback_counts_for_the_items_returned(server):
    reply = server.recommend("home", ASKED | {"top_k": 3})
    given = {"request_id": reply.id, "labels": [1, 0, 0]}
    assert server.post("home", given, route="feedback").json() == {"counted": True}


def test_bad_requests_fail_alone(towers, server):
    def ask(number):
        context = {"user": shop.USERS[number % 20]}
        bad = [{"filter": {"yaer": 1}}, {"context": {"user": ["u1", "u2"]}}, {"timeout": 1}]
        reply = server.recommend(
            "home", {"context": context} | (bad[number % 3] if number % 8 == 0 else {})
        )
        if number % 8:
            assert shop.keys_in(reply.json()["items"]) == towers.expected(context, FILMS)
        return reply.status

    with ThreadPoolExecutor(16) as pool:
        statuses = list(pool.map(ask, range(240)))
    assert statuses[::8] == [400, 504, 400] * 10
    server.request("POST", "/v1/models/home:recommend", b'{"top_k": 3').assert_refused(400, "JSON")
    server.recommend("nobody", ASKED).assert_refused(404)


def test_callers_that_leave_keep_nothing_open(server):
    body = json.dumps(ASKED).encode()
    whole = b"POST /v1/models/home:recommend HTTP/1.1\r\nHost: t\r\nContent-Length: %d\r\n\r\n%b"
    for cut in [0, 5] * 100:
        server.send_raw(whole % (len(body), body[: len(body) - cut])).close()
    assert len(found(server)) == 10
    wait_until(lambda: server.metric("embserve_request_contexts_open") == 0)


def test_inspect_prints_a_request_that_works(towers, server):
    printed = command("inspect", towers.folder / "home")
    assert "Catalog: 60 items" in printed and "list of text" in printed
    (line,) = (own for own in printed.splitlines() if ":recommend" in own)
    assert len(server.recommend("home", json.loads(shlex.split(line)[-1])).json()["items"]) == 10


def test_a_new_or_changed_item_goes_through_the_tower(towers, home):
    changes = [{"item": "m9", "price": 50.0}, {"item": "new", "year": 2026, "genres": ["War"]}]
    items = [
        own | changes[0] if own["item"] == "m9" else own for own in FILMS if own["item"] != "m4"
    ]
    with InProcess(home.parent) as server, InProcess(home.parent) as replica:
        server.post("home", {"items": changes}, route="items").assert_refused(401, "admin token")
        assert server.put_items("home", changes, ["m4"]).json() == {"name": "home", "update": 2}
        wait_until(lambda: replica.metric("embserve_last_item_update") == 2)
        for own, user in itertools.product([server, replica], shop.USERS):
            context = {"user": user}
            expected = towers.expected(context, [*items, changes[1]], 20)
            assert found(own, context=context, top_k=20) == expected
        assert found(server, filter={"year": {"$gt": 2000}}) == ["new"]
        assert server.get("/v2/models/home/items/m9").json()["year"] == FILMS[8]["year"]

        server.put_items("home", [{"item": "new", "price": -1}])
        assert found(server, filter={"year": {"$gt": 2000}}) == []
        assert server.metric("embserve_items_left_out_total") == 1


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({"items": [{"item": "m1", "year": 1}, {"item": "m2", "year": 1.5}]}, 400, "in item 1"),
        ({"items": [{"item": "m1", "yaer": 1}]}, 400, "did you mean 'year'"),
        ({"items": [{"item": "m1", "genres": "War"}]}, 400, "holds lists"),
        ({"items": [{"item": "m1", "added": "1/2/2024"}]}, 400, "timestamps such as"),
        ({"items": [{"item": "m1", "added": "2024-02-30"}]}, 400, "timestamps such as"),
        ({"items": [{"item": "m1", "price": float("inf")}]}, 400, "finite"),
        ({"items": [{"year": 1}]}, 400, "'item' is missing"),
        ({"items": [{"item": "m1"}], "remove": ["m1"]}, 400, "both"),
        ({"item": []}, 400, "did you mean 'items'"),
        ({}, 400, "needs"),
        ({"remove": ["m1"] * 100_001}, 413, "limit"),
    ],
)
def test_a_bad_update_stores_nothing(home, body, status, words):
    with InProcess(home.parent) as server:
        before = server.get("/v2/models/home/items/m1").json()
        server.post("home", body, ADMIN, "items").assert_refused(status, words)
        assert server.get("/v2/models/home/items/m1").json() == before
    assert [path.name for path in home.glob("catalog/updates/*.safetensors")] == ["1.safetensors"]


def test_a_timestamp_is_one_instant_however_it_is_written(home):
    times = [
        "2030-01-02T03:04:05.25Z",
        "2030-01-02 08:34:05.250+05:30",
        "2030-01-01T22:04:05.25-05",
    ]
    embserve.update_items(home, [{"item": f"t{n}", "added": own} for n, own in enumerate(times)])
    asked = {"filter": {"added": {"$gt": "2030-01-02"}}, "fields": ["added"]}
    items = embserve.load(home).recommend(CONTEXT, **asked)
    assert [own["fields"]["added"] for own in items] == ["2030-01-02T03:04:05.250000Z"] * 3


def test_a_catalog_may_come_late_and_be_replaced(towers, home):
    shutil.rmtree(home / "catalog")
    with pytest.raises(ModelError, match="no catalog"):
        embserve.update_items(home, remove=["m1"])
    with InProcess(home.parent) as server:
        server.recommend("home", ASKED).assert_refused(404, "embserve catalog")
        for number, items in enumerate([FILMS[:30], FILMS[30:]], 1):
            shop.give_catalog(home, items)
            wait_until(lambda n=number: server.metric("embserve_last_item_update") == n)
            assert found(server) == towers.expected(CONTEXT, items)
        with pytest.raises(ModelError, match="item tower needs 'item'"):
            shop.give_catalog(home, {"id": ["m1"]}, "id")
        assert found(server) == towers.expected(CONTEXT, FILMS[30:])


def test_a_synced_replica_waits_out_a_catalog_that_does_not_suit_it(home, tmp_path):
    """A sync copies the log's files, and none of its hidden records."""

    def sync(items, key):
        shop.give_catalog(tmp_path / "source", items, key)
        (new,) = tmp_path.glob("source/catalog/updates/*.safetensors")
        old = [*(home / "catalog" / "updates").iterdir(), *home.glob("catalog/.*")]
        shutil.copy(new, tmp_path / "copy")
        (tmp_path / "copy").rename(home / "catalog" / "updates" / new.name)
        for path in old:
            path.unlink()

    shop.give_catalog(tmp_path / "source", FILMS)
    with InProcess(home.parent) as server:
        before = found(server)
        sync({"id": ["m1"]}, "id")
        wait_until(lambda: "needs 'item'" in server.index("home")["1"][1])
        assert found(server) == before
        sync({"item": ["m1"]}, "item")
        wait_until(lambda: found(server) == ["m1"])


def test_a_column_that_the_tower_goes_without_is_named(home):
    printed = shop.give_catalog(home, {"item": ["m1"], "Price": [2.0]})
    assert "the item tower takes its default for: genres, price" in printed


def test_a_lost_item_update_is_never_skipped_in_silence(home):
    for key in "m1", "m2":
        embserve.update_items(home, remove=[key])
    flip_last_byte(home / "catalog" / "updates" / "2.safetensors")
    with pytest.raises(ModelError, match="update 2 can't be read"):
        embserve.load(home)
    with InProcess(home.parent) as server:
        server.recommend("home", ASKED).assert_refused(503, "--skip-broken")
        assert "Left out: item update 2" in command("compact", home / "catalog", "--skip-broken")
        wait_until(lambda: server.get("/v2/health/ready").status == 200)
        assert found(server, filter={"item": {"$in": ["m1", "m2"]}}) == ["m1"]


def test_a_worn_index_is_rebuilt_with_the_same_answers(towers, home, monkeypatch):
    monkeypatch.setattr(corpus, "_LEAST_CHANGES_TO_REBUILD", 0)
    monkeypatch.setattr(corpus, "_LEAST_SECONDS_TO_REBUILD", 0)
    with InProcess(home.parent) as server:
        server.put_items("home", remove=shop.keys(60))
        assert found(server) == []
        server.put_items("home", [{"item": own["item"]} for own in FILMS])
        recommender = server.service.repository.find("home").recommender
        wait_until(lambda: recommender.corpus.catalog.native.size == 60)
        assert found(server) == towers.expected(CONTEXT, [{"item": key} for key in shop.keys(60)])


def test_row_updates_reach_every_stage(towers, home, tmp_path):
    """The expected answers come from composing sources that had the same updates."""
    sources = [shutil.copytree(path, tmp_path / path.name) for path in towers.paths]
    rows, asked = torch.randn(2, 8), {"context": {"user": "newcomer"}, "top_k": 20}
    updates = [
        ("query/user", ["newcomer", "u2"], rows),
        ("genre", ["War", "Drama"], 3 * rows),
        ("rank/user", ["u1", "newcomer"], rows[:, :4]),
    ]
    with InProcess(home.parent) as server:
        server.put_rows("home", [1], [[0] * 4], "user").assert_refused(
            400, "'rank/user' or 'query/user'"
        )
        replies = [server.recommend("home", asked).json()]
        for source, (table, keys, values) in zip(sources, updates, strict=True):
            assert server.put_keys("home", keys, values.tolist(), table).status == 200
            embserve.update_rows(source, table.rpartition("/")[2], keys=keys, rows=values)
            replies.append(server.recommend("home", asked).json())
            assert replies[-1] != replies[-2]
    command("compact", home)
    assert embserve.load(home).recommend(**asked) == replies[-1]["items"]
    shop.compose(*sources[:2], home, "--rank", sources[2], "--retrieve", 20)
    for source in sources:
        shutil.rmtree(source)
    assert embserve.load(home / "2").recommend(**asked) == replies[-1]["items"]


def test_swaps_and_updates_under_load_never_mix(towers, home, tmp_path):
    other = shop.save_user_tower(tmp_path / "user", shop.UserTower(seed=7))
    tower = shop.save_item_tower(tmp_path / "item", shop.ItemTower(seed=8))
    shop.compose(
        other, tower, home, "--rank", shop.save_ranker(tmp_path / "ranker", shop.Ranker(seed=9))
    )
    embserve.update_items(home, [{"item": key, "brand": "0"} for key in shop.keys(60)])
    answers = [embserve.load(home / version).recommend(CONTEXT) for version in "12"]
    seen, stop = set(), threading.Event()

    def ask(server):
        while not stop.is_set():
            items = server.recommend("home", ASKED | {"fields": ["brand"]}).json()["items"]
            assert len({own.pop("fields")["brand"] for own in items}) == 1
            scores = pytest.approx([own["score"] for own in items], abs=1e-5)
            seen.add([[own["score"] for own in each] for each in answers].index(scores))

    with Server(home.parent, "--admin-token", ADMIN_TOKEN) as server, ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(ask, server) for _ in range(3)]
        try:
            for turn in range(1, 13):
                (home / "pinned").write_text(f"{1 + turn % 2}\n")
                assert server.control("home", "load").status == 200
                changes = [{"item": key, "brand": str(turn)} for key in shop.keys(60)]
                assert server.put_items("home", changes).status == 200
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    assert seen == {0, 1}


COMPACT_FOR_EVER = """
import sys, pathlib
from embserve.catalog.store import compact_catalog
while True:
    compact_catalog(pathlib.Path(sys.argv[1]))
    print(flush=True)
"""


def test_killing_the_server_and_the_compaction_loses_no_acknowledged_update(home):
    acknowledged = []

    def write(server, writer):
        for number in itertools.count():
            pair = [{"item": f"{writer}-{number}{half}", "year": 3000} for half in "ab"]
            try:
                status = server.put_items("home", pair, ["m1"]).status
            except (OSError, http.client.HTTPException):
                return
            assert status == 200
            acknowledged.extend(shop.keys_in(pair))

    compacting = [sys.executable, "-c", COMPACT_FOR_EVER, home]
    with (
        subprocess.Popen(
            compacting, stdout=subprocess.PIPE, preexec_fn=die_with_parent
        ) as compactor,
        Server(home.parent, "--admin-token", ADMIN_TOKEN) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        try:
            compactor.stdout.readline()
            writers = [pool.submit(write, server, writer) for writer in range(3)]
            wait_until(lambda: len(acknowledged) > 200)
        finally:
            server.process.kill()
            compactor.kill()
        for writer in writers:
            writer.result()
    model = embserve.load(home)
    kept = set(shop.keys_in(model.recommend(CONTEXT, 10_000, filter={"year": 3000})))
    assert kept >= set(acknowledged)
    assert {key[:-1] + half for key in kept for half in "ab"} == kept
    assert model.recommend(CONTEXT, filter={"item": "m1"}) == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--items", "table:sen"], "did you mean 'seen'"),
        (["--items", "column:year"], "lists of numbers"),
        (["--items", "column:sizes"], "not 8 finite numbers"),
        (["--items", "{ranker}"], "one vector of fp32"),
        (["--items", "{item}", "--rank-by", "ctr"], "--rank"),
        (["--items", "{item}", "--rank", "{ranker}", "--rank-by", "ctrr"], "did you mean 'ctr'"),
        (["--items", "{home}"], "composed already"),
    ],
)
def test_stages_that_do_not_fit_are_refused(towers, home, flags, words):
    paths = {path.name: path for path in [*towers.paths, home]}
    with pytest.raises(ModelError, match=words):
        command(
            "compose", "--query", paths["user"], "--out", home, *(f.format(**paths) for f in flags)
        )
    assert sorted(path.name for path in home.iterdir()) == ["1", "catalog"]


def test_inspect_places_the_tables_of_every_stage(home):
    def places(*flags):
        lines = [line.split() for line in command("inspect", home, *flags).splitlines()]
        return {own[0]: " ".join(own[6:]) for own in lines if own[3:4] == ["fp32"]}

    # The budget fits the ranker's 1,312 bytes, and then the query model's smaller table.
    on_gpu = [name for name, own in places("--gpu-table-bytes", 2500).items() if own == "cuda"]
    assert sorted(on_gpu) == ["item", "query/user", "user"]
    sharded = places("--shards", 2, "--shard-min-bytes", 1)
    assert "shard" in sharded["query/seen"] and sharded["items/item"] == "cpu"


def test_a_publisher_is_sent_to_the_sources(home):
    with pytest.raises(ModelError, match="push to the models that it was made of"):
        embserve.Publisher(shop.Ranker(), home).push()


def test_python_gets_what_the_route_gives(towers, server):
    for options in {}, {"rank_by": {"ctr": 1, "year": 0.5}}, {"outputs": ["cvr"]}:
        served = server.recommend("home", ASKED | options).json()["items"]
        assert embserve.load(towers.folder / "home").recommend(CONTEXT, **options) == served


def test_a_damaged_stage_refuses_its_version(home):
    flip_last_byte(home / "1" / "items" / "tables.safetensors")
    with pytest.raises(ModelError, match="checksum"):
        embserve.load(home)
