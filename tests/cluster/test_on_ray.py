"""One cluster of three nodes, and two servers one after the other."""

import http.client
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import embserve
from embserve.tables.rows import ROW_TYPES
from embserve.updates.compaction import compact
from loadtest.harness.ray_nodes import ray_nodes
from loadtest.killed_pushes import ASKED, Counter
from tests.cluster.sharded import SHAPES, Sharded, every_kind, inputs_of_every_kind, under_load
from tests.helpers.models import Attender, Ranker, converted, store
from tests.helpers.operating import publish, value_of
from tests.helpers.server import ADMIN, wait_until
from tests.helpers.tools import missing
from tests.recommend import shop

pytestmark = pytest.mark.slow

# Split evenly by rows. These ids reach every shard.
SHAPE, IDS = (90, 2), [0, 45, 89]
PATIENCE = 120


@pytest.fixture(scope="module")
def nodes():
    if not find_spec("ray"):
        missing("needs Ray: install embserve[ray]")
    with pytest.MonkeyPatch.context() as patch:
        # Ray lowers its actors' priority, and the other tests would then starve them.
        patch.setenv("RAY_worker_niceness", "0")
        with ray_nodes(3) as cluster:
            yield cluster


def values(server, model):
    return server.infer(model, {"f": IDS}).outputs["f"][:, 0].tolist()


def distinct_values(replies):
    return {tuple(np.unique(reply.outputs["f"]).tolist()) for reply in replies}


def more_arrive(replies):
    count = len(replies) + 20
    wait_until(lambda: len(replies) > count)


def mappings_of(pid, folder):
    return Path(f"/proc/{pid}/maps").read_text().count(str(folder))


@contextmanager
def stalled(pid):
    def is_stopped(thread):
        with suppress(OSError):  # It may have ended.
            return "State:\tT" in (thread / "status").read_text()

    os.kill(pid, signal.SIGSTOP)
    try:
        # The signal only asks: each thread stops when it next runs.
        wait_until(lambda: all(map(is_stopped, Path(f"/proc/{pid}/task").iterdir())))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


class TestThreeShards:
    @pytest.fixture(scope="class")
    @classmethod
    def repository(cls, tmp_path_factory):
        root = tmp_path_factory.mktemp("repository")
        for dtype in ROW_TYPES:
            store(every_kind(dtype), root / dtype)
        for kind in Ranker, Attender:
            store(converted(kind)[1], root / kind.__name__)
        publish(root / "m", 1, shape=SHAPE)
        return root

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, repository, nodes):
        with Sharded(repository, nodes, "--shards", 3, "--max-batch-rows", 32) as started:
            yield started

    @pytest.fixture
    def model(self, server, repository, request):
        """A model of the test's own, with every row 1."""
        path = publish(repository / request.node.name, 1, shape=SHAPE).parent
        assert server.control(path.name, "load").status == 200
        yield path
        server.control(path.name, "unload")

    def assert_same(self, server, repository, name, inputs):
        expected = embserve.load(repository / name).infer(inputs)
        reply = server.infer(name, inputs, trace=True)
        for output, found in reply.outputs.items():
            np.testing.assert_allclose(found, expected[output], rtol=0, atol=1e-5, err_msg=output)
        assert reply.outputs.keys() == expected.keys()
        return reply.json()["trace"]

    @pytest.mark.parametrize("dtype", ROW_TYPES)
    def test_answers_equal_a_single_process(self, server, repository, dtype):
        torch.manual_seed(0)
        for rows, share in (1, 0), (9, 0), (70, 0), (9, 0.5), (70, 0.5):
            trace = self.assert_same(server, repository, dtype, inputs_of_every_kind(rows, share))
        devices = {kernel["device"] for kernel in trace["kernels"] if kernel["rows"] == dtype}
        assert devices == {"cpu", "shard:0", "shard:1", "shard:2"}

    @pytest.mark.parametrize(("kind", "shared"), [(Ranker, "user"), (Attender, "history")])
    def test_so_do_those_of_graphs(self, server, repository, kind, shared):
        inputs = kind.inputs(40)
        for each in inputs, inputs | {shared: inputs[shared][:1]}:
            assert self.assert_same(server, repository, kind.__name__, each)["shards"]

    def test_a_trace_has_each_shard_and_a_shared_row_crosses_once(self, server):
        inputs = Ranker.inputs(30, tags=5)
        inputs |= {name: inputs[name][:1] for name in ("user", "tags")}
        calls = server.infer("Ranker", inputs, trace=True).json()["trace"]["shards"]
        assert [call["shard"] for call in calls] == [0, 1, 2]
        assert sum(call["ids"] for call in calls) == 30 + 1 + 5
        assert sum(call["bytes_received"] for call in calls) < 33 * 8 * 4 + 3 * 300
        assert all([k["op"] for k in call["kernels"]] == ["lookup"] for call in calls)

    def test_shards_are_spread_and_answer_no_one_else(self, server, nodes):
        assert len({actor["node"] for actor in nodes.actors()}) == 3
        shard = server.shard(0)
        assert shard["host"] == "127.0.0.1"
        for method, path, headers in (
            ("POST", "/v2/models/m/infer", {}),
            ("POST", "/v2/models/m/infer", ADMIN),
            ("GET", "/metrics", {}),
        ):
            connection = http.client.HTTPConnection(shard["host"], shard["port"])
            assert server.request(method, path, b"", headers, connection).status == 401
            connection.close()

    def test_no_reply_mixes_two_versions(self, server, model):
        with under_load(server, model.name, {"f": IDS}) as replies:
            more_arrive(replies)
            for number, value in (2, 2), (2, 3):  # The same number, and then other files.
                shutil.rmtree(model / str(number), ignore_errors=True)
                publish(model, number, value, shape=SHAPE)
                assert server.control(model.name, "load").status == 200
                more_arrive(replies)
        assert distinct_values(replies) == {(1,), (2,), (3,)}

    def test_no_reply_sees_half_an_update(self, server, model):
        with under_load(server, model.name, {"f": IDS * 30}) as replies:
            for value in range(2, 20):
                assert server.put_rows(model.name, IDS, [[value] * 2] * 3).status == 200
                assert values(server, model.name) == [value] * 3
            embserve.update_rows(model, "t", IDS, [[20.0] * 2] * 3)
            wait_until(lambda: values(server, model.name) == [20] * 3)
        assert {len(seen) for seen in distinct_values(replies)} == {1}

    def test_no_reply_sees_half_a_push(self, server, repository):
        trained = Counter()
        embserve.save(trained, repository / "pushed", (torch.arange(3),))
        assert server.control("pushed", "load").status == 200
        publisher, inputs = embserve.Publisher(trained, repository / "pushed"), {"f": list(ASKED)}
        with under_load(server, "pushed", inputs) as replies:
            for step in range(1, 10):
                trained.step(step)
                publisher.push()
                if step == 5:
                    compact(repository / "pushed" / "1")
                wait_until(
                    lambda s=step: server.infer("pushed", inputs).outputs["output_0"].min() == s
                )
        server.control("pushed", "unload")
        assert {len(np.unique(reply.outputs["output_0"])) for reply in replies} == {1}

    def test_ids_in_any_order_reach_their_rows(self, server, model):
        ids = np.random.default_rng(0).permutation(SHAPE[0]).tolist()
        assert server.put_rows(model.name, ids, [[id_] * 2 for id_ in ids]).status == 200
        assert server.infer(model.name, {"f": ids}).outputs["f"][:, 0].tolist() == ids

    def test_cases_are_checked_before_updates_are_applied(self, server, model):
        embserve.update_rows(publish(model, 2, shape=SHAPE), "t", range(90), [[7.0] * 2] * 90)
        assert server.control(model.name, "load").status == 200
        assert values(server, model.name) == [7] * 3

    def test_updates_reach_local_whole_and_split_tables(self, server, repository):
        for table, (rows, width) in SHAPES.items():
            new = torch.randn(rows // 2 + 1, width).tolist()
            assert server.put_rows("int4", list(range(len(new))), new, table).status == 200
        self.assert_same(server, repository, "int4", inputs_of_every_kind(20))

    def test_shards_search_their_rows_as_one_process_would(self, server, repository, tmp_path):
        module = shop.Sequential(lambda own, h: h[:, -1] @ own.items.weight.T + own.bias, items=200)
        # These rows tie, and lie on different shards.
        module.items.weight.data[[5, 90, 91, 190]], module.bias.data[[5, 90, 91, 190]] = 0, 50
        source = shop.save_sequential(repository / "next", module)
        shop.give_catalog(repository / "home", shop.films(200)[::-1])
        ranker = shop.save_ranker(tmp_path / "ranker", shop.Ranker(items=200))
        shop.compose(source, "table:items", repository / "home", "--rank", ranker, "--retrieve", 2)
        context = {"history": ["m1", "m150", "new"]}
        contexts = {"next": context, "home": context | {"user": "u1"}}
        options = [
            {"top_k": 2},
            {"top_k": 300},
            {"exclude": shop.keys(100)},
            {"similar_to": ["m7"]},
        ]

        def assert_same():
            for (name, own), more in itertools.product(contexts.items(), options):
                reply = server.recommend(name, {"context": own, "trace": True, **more}).json()
                expected = embserve.load(repository / name).recommend(own, **more)
                assert shop.keys_in(reply["items"]) == shop.keys_in(expected)
                assert "shards" in [kernel["device"] for kernel in reply["trace"]["kernels"]]

        for name in contexts:
            assert server.control(name, "load").status == 200
        assert_same()
        for name in contexts:
            assert (
                server.put_keys(name, ["m7", "new"], torch.randn(2, 8).tolist(), "items").status
                == 200
            )
        server.put_items("home", [{"item": "new"}], ["m190"])
        assert_same()
        found = server.predict("next", {"instances": [context]}).json()["predictions"]
        expected = embserve.load(source).infer({"history": [context["history"]]})["output_0"]
        np.testing.assert_allclose(found, expected, atol=1e-5)
        for name in contexts:
            server.control(name, "unload")

    def test_a_version_that_is_cut_off_is_refused(self, server, model):
        publish(model, 2, shape=SHAPE, spoil=lambda v: os.truncate(v / "tables.safetensors", 300))
        server.control(model.name, "load").assert_refused(400, "cut off")
        assert values(server, model.name) == [1] * 3

    def test_a_stalled_shard_is_timed_out_and_its_contexts_close(self, server):
        with stalled(server.shard(1)["pid"]):
            server.infer("m", {"f": IDS}, timeout=50_000).assert_refused(504)
            server.infer("m", {"f": IDS}).assert_refused(503, "shard 1")
            wait_until(lambda: not server.is_ready())
        wait_until(lambda: server.is_ready() and value_of(server, "m", 45) == 1)
        wait_until(lambda: server.metric("embserve_shard_up") == 3)
        wait_until(lambda: server.metric("embserve_shard_contexts_open") == 0)
        assert server.metric("embserve_request_contexts_open") == 0

    def test_a_killed_shard_gives_503_and_returns_with_its_updates(self, server, model):
        assert server.put_rows(model.name, [45], [[5, 5]]).status == 200
        os.kill(server.shard(1)["pid"], signal.SIGKILL)
        refusal = server.infer(model.name, {"f": IDS})
        refusal.assert_refused(503, "shard 1")
        assert refusal.headers["retry-after"]
        assert value_of(server, model.name, 89) == 1
        wait_until(lambda: not server.is_ready())
        assert server.put_rows(model.name, [46], [[6, 6]]).status == 200
        with under_load(server, model.name, {"f": [45, 46]}) as replies:
            wait_until(server.is_ready, PATIENCE)
            more_arrive(replies)
        assert distinct_values(reply for reply in replies if reply.status != 503) == {(5, 6)}
        assert values(server, "m") == [1] * 3

    def test_stopping_leaves_no_actor(self, server, nodes):
        assert len(nodes.actors()) == 3
        assert server.stop() == 0
        wait_until(lambda: not nodes.actors() and not nodes.placement_groups())


class TestTwoReplicas:
    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        return publish(tmp_path_factory.mktemp("repository") / "m", 1, shape=SHAPE).parent

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model, nodes):
        flags = "--shards", 2, "--replicas", 2, "--table-memory", "mmap"
        with Sharded(model.parent, nodes, *flags) as started:
            yield started

    def row_1_by_replica(self, server):
        """Every value that shard 0 gives for it, until both replicas have answered."""
        seen = {0: set(), 1: set()}

        def both_have():
            reply = server.infer("m", {"f": [1]}, trace=True)
            seen[reply.json()["trace"]["shards"][0]["replica"]].add(reply.outputs["f"][0, 0])
            return all(seen.values())

        wait_until(both_have, PATIENCE)
        return seen

    def test_replicas_are_on_different_nodes(self, server, nodes):
        node_of = {actor["pid"]: actor["node"] for actor in nodes.actors()}
        for shard in 0, 1:
            assert len({node_of[server.shard(shard, replica)["pid"]] for replica in (0, 1)}) == 2

    def test_shards_let_go_of_a_version_that_is_retired(self, server, model):
        pid = server.shard(0)["pid"]
        assert mappings_of(pid, model / "1")
        publish(model, 2, 1, shape=SHAPE)
        assert server.control("m", "load").status == 200
        wait_until(lambda: not mappings_of(pid, model / "1"))

    def test_an_update_reaches_every_replica(self, server):
        assert server.put_rows("m", [1], [[8, 8]]).status == 200
        assert self.row_1_by_replica(server) == {0: {8}, 1: {8}}

    def test_a_stalled_replica_fails_no_request_and_gives_no_old_rows(self, server):
        with under_load(server, "m", {"f": IDS}) as replies, stalled(server.shard(0)["pid"]):
            more_arrive(replies)
            assert server.put_rows("m", [1], [[9, 9]]).status == 200
            assert server.is_ready()
        assert distinct_values(replies) == {(1,)}
        assert self.row_1_by_replica(server) == {0: {9}, 1: {9}}

    @pytest.mark.parametrize("victim", ["shard", "node"])
    def test_a_death_fails_no_request(self, server, nodes, victim):
        assert server.put_rows("m", [1], [[7, 7]]).status == 200
        pid = server.shard(0)["pid"]
        with under_load(server, "m", {"f": IDS}) as replies:
            more_arrive(replies)
            nodes.kill_node_of(pid) if victim == "node" else os.kill(pid, signal.SIGKILL)
            wait_until(lambda: server.metric("embserve_shard_up") < 4)
            assert server.is_ready()
            more_arrive(replies)
            wait_until(lambda: server.metric("embserve_shard_up") == 4, PATIENCE)
        assert self.row_1_by_replica(server) == {0: {7}, 1: {7}}
        assert server.shard(0)["pid"] != pid
        assert distinct_values(replies) == {(1,)}

    def test_killing_the_front_end_leaves_no_actor(self, server, nodes):
        assert len(nodes.actors()) == 4
        server.process.kill()
        wait_until(lambda: not nodes.actors() and not nodes.placement_groups(), PATIENCE)


def test_a_cluster_that_cant_be_used_is_reported(nodes):
    def refusal(address, *flags, **variables):
        serve = [sys.executable, "-m", "embserve", "serve", "--demo", "--port=0", "--shards=2"]
        env = os.environ | nodes.variables | variables
        ended = subprocess.run(
            [*serve, "--ray", address, *flags], env=env, capture_output=True, timeout=PATIENCE
        )
        assert ended.returncode == 1
        return ended.stderr.decode()

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "can't join" in refusal(f"127.0.0.1:{deaf.getsockname()[1]}")
    assert "can't join" in refusal(nodes.address, RAY_AUTH_TOKEN="another")
    assert "no room" in refusal(nodes.address, "--shard-cpus=9", "--shard-start-seconds=0.5")
    assert not nodes.placement_groups()
