"""Which version is served, and that the folder alone decides it."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import embserve
from embserve.machine import available_memory
from embserve.model.manifest import Input, Output
from embserve.model.preprocessing import Modulus
from embserve.protocol.compatibility import breaks
from embserve.storage import version_folder
from tests.helpers.models import Ranker, T, bare_tables
from tests.helpers.operating import InProcess, as_format_1, command, publish, value_of
from tests.helpers.server import wait_until


@pytest.fixture
def model(tmp_path):
    return publish(tmp_path / "m", 1).parent


def test_load_and_unload_last_and_other_replicas_follow(model):
    with InProcess(model.parent) as server, InProcess(model.parent, watch=True) as replica:
        publish(model, 2)
        wait_until(lambda: value_of(replica, "m") == 2)
        assert value_of(server, "m") == 1
        assert server.control("m", "load").json() == {"name": "m", "version": "2"}
        assert value_of(server, "m") == 2

        assert server.control("m", "unload", {"parameters": {"unload_dependents": False}}).json()
        server.infer("m", {"f": [0]}).assert_refused(404, "unloaded")
        wait_until(lambda: value_of(replica, "m") == 404)
        with InProcess(model.parent) as restarted:
            assert restarted.index("m") == {"": ("UNAVAILABLE", "unloaded")}
            assert restarted.get("/v2/health/ready").status == 200
        assert server.control("m", "load").status == 200
        wait_until(lambda: value_of(replica, "m") == 2)

        server.control("m", "load", {"parameters": {"config": "{}"}}).assert_refused(400, "config")
        server.control("n", "load").assert_refused(404, "no model 'n'")


def test_watch_follows_models_that_come_and_go(tmp_path):
    with InProcess(tmp_path, watch=True) as server:
        assert server.get("/v2/health/ready").status == 503
        for name in "a", "b":
            publish(tmp_path / name, 1)
        publish(tmp_path / "broken", 1, spoil=cut_off)
        wait_until(lambda: value_of(server, "b") == 1 and server.index("broken"))
        assert server.get("/v2/health/ready").status == 200
        shutil.rmtree(tmp_path / "b")
        wait_until(lambda: value_of(server, "b") == 404)
        assert value_of(server, "a") == 1


def test_a_pin_rolls_back_and_holds(model):
    publish(model, 2)
    with InProcess(model.parent, watch=True) as server:
        assert "pinned to version 1" in command("pin", model, 1)
        wait_until(lambda: value_of(server, "m") == 1)
        publish(model, 3)
        assert server.control("m", "load").json()["version"] == "1"
        command("pin", model, "--clear")
        wait_until(lambda: value_of(server, "m") == 3)

        (model / "pinned").write_text("9")
        wait_until(lambda: "names '9'" in server.index("m").get("", ("", ""))[1])
        assert value_of(server, "m") == 3
    publish(model, 4, spoil=cut_off)
    for number, words in (4, "cut off"), (5, "no version 5"):
        with pytest.raises(embserve.ModelError, match=words):
            command("pin", model, number)


def test_all_versions(model):
    publish(model, 2)
    with InProcess(model.parent, versions="all", watch=True) as server:
        publish(model, 10)
        wait_until(lambda: value_of(server, "m") == 10)
        assert server.get("/v2/models/m").json()["versions"] == ["1", "2", "10"]
        assert server.put_rows("m/versions/2", [0], [[7, 7]]).json()["version"] == "2"
        assert [value_of(server, f"m/versions/{n}") for n in (1, 2, 3, 10)] == [1, 7, 404, 10]
        command("pin", model, 1)
        wait_until(lambda: value_of(server, "m") == 1)
        shutil.rmtree(model / "2")
        wait_until(lambda: list(server.index("m")) == ["1", "10"])


def cut_off(version):
    os.truncate(version / "tables.safetensors", (version / "tables.safetensors").stat().st_size - 1)


def zero_end(count):
    def spoil(version):
        path = version / "tables.safetensors"
        path.write_bytes(path.read_bytes()[:-count] + bytes(count))

    return spoil


def without_checksums(spoil):
    def spoil_unseen(version):
        cases = as_format_1(version) / "cases.json"
        cases.write_text(json.dumps(json.loads(cases.read_text()) | {"crc32": {}}))
        spoil(version)

    return spoil_unseen


def enlarge(version):
    manifest = json.loads((version / "manifest.json").read_text())
    manifest["tables"][0]["rows"] = 2**46
    (version / "manifest.json").write_text(json.dumps(manifest))


def link_outside(version):
    outside = version.parents[1] / ".outside"
    (version / "tables.safetensors").rename(outside)
    (version / "tables.safetensors").symlink_to(outside)


def make_pipe(version):
    (version / "manifest.json").unlink()
    os.mkfifo(version / "manifest.json")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cut_off, "cut off"),
        (without_checksums(zero_end(8000)), "case 0 of cases.json, output 'f' is off by 8"),
        (zero_end(2), "checksum"),
        (lambda version: (version / "manifest.json").unlink(), "manifest.json can't be read"),
        (lambda v: (as_format_1(v) / "cases.json").write_text("[]"), "cases.json is invalid"),
        (lambda version: (version / "graph.json").touch(), "not among the files"),
        (enlarge, "too large"),
        (link_outside, "leads out"),
        (make_pipe, "not a regular file"),
    ],
)
def test_a_bad_version_is_refused_and_the_old_one_serves_even_after_a_restart(model, spoil, words):
    with InProcess(model.parent, watch=True) as server:
        bad = publish(model, 2, shape=(1000, 2), spoil=spoil)
        state, reason = wait_until(lambda: server.index("m").get("2"))
        assert state == "UNAVAILABLE" and words in reason
        assert server.metric("embserve_model_load_failures_total") == 1
        server.control("m", "load").assert_refused(400, words)
        with InProcess(model.parent) as restarted:
            for each in server, restarted:
                assert (value_of(each, "m"), each.get("/v2/health/ready").status) == (1, 200)
                assert words in each.index("m")["2"][1]

        (bad / "graph.json").unlink(missing_ok=True)
        for path in publish(model.parent / ".good", 2).iterdir():
            path.replace(bad / path.name)
        wait_until(lambda: server.index("m") == {"2": ("READY", "")})


def test_a_version_that_was_too_large_loads_once_there_is_room(model, monkeypatch):
    with InProcess(model.parent, watch=True) as server:
        monkeypatch.setattr("embserve.runtime.memory.available_memory", lambda: 1 << 20)
        shutil.copytree(model / "1", model.parent / ".copy")
        (model.parent / ".copy").rename(model / "2")
        wait_until(lambda: "1.0 MiB is free" in server.index("m").get("2", ("", ""))[1])
        monkeypatch.undo()
        wait_until(lambda: list(server.index("m")) == ["2"])


def test_a_version_that_breaks_callers_is_refused_until_it_is_asked_for(model):
    with InProcess(model.parent, watch=True) as server:
        publish(model, 2, feature="g")
        assert "input 'f' is gone" in wait_until(lambda: server.index("m").get("2"))[1]
        with InProcess(model.parent, watch=True) as restarted:
            assert restarted.index("m") == server.index("m")
            assert value_of(server, "m") == value_of(restarted, "m") == 1
            assert restarted.control("m", "load").json()["version"] == "2"
        wait_until(lambda: server.infer("m", {"g": [0]}).status == 200)
        publish(model, 3, feature="g")
        wait_until(lambda: list(server.index("m")) == ["3"])


def test_a_corrupt_version_holds_back_no_later_one(model):
    publish(model, 2, spoil=cut_off)
    manifest = json.loads((model / "2" / "manifest.json").read_text())
    manifest["inputs"][0]["weighted"] = True  # Which version 3 would take away again.
    (model / "2" / "manifest.json").write_text(json.dumps(manifest))
    publish(model, 3)
    with InProcess(model.parent, watch=True) as server:
        assert value_of(server, "m") == 3


def test_updates_of_another_import_under_the_same_number_are_not_applied(model):
    with InProcess(model.parent) as server:
        shutil.rmtree(model / "1")
        publish(model, 1, 100, shape=(5, 2))
        embserve.update_rows(model, "t", [0], [[5, 5]])
        wait_until(lambda: "another import" in server.index("m")["1"][1])
        assert value_of(server, "m") == 1
        assert server.control("m", "load").status == 200
        assert [value_of(server, "m", id_) for id_ in (0, 1)] == [5, 100]


def test_a_load_never_goes_back_on_applied_updates(model):
    for id_ in range(3):
        embserve.update_rows(model, "t", [id_], [[7, 7]])
    with InProcess(model.parent) as server:
        for number in 1, 3:
            (model / "1" / "updates" / f"{number}.safetensors").unlink()
        wait_until(lambda: server.index("m")["1"][1])
        server.control("m", "load").assert_refused(400, "update 1 is missing")
        assert value_of(server, "m") == 7
    with pytest.raises(embserve.ModelError, match="update 1 is missing"):
        embserve.load(model)


BASE = bare_tables({"t": T}, {"a": ("t", "sum"), "b": ("t", "sum")}).manifest
A, B = BASE.inputs
DENSE = Input("x", datatype="FP32", shape=(3,))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"inputs": (A, B, replace(DENSE, datatype="FP64", shape=("n",)))}, None),
        ({"inputs": (replace(A, weighted=True), B, DENSE, Input("y", optional=True))}, None),
        ({"inputs": (A, B, replace(DENSE, shape=(4,)))}, "now FP32 [-1, 4], not FP32 [-1, 3]"),
        ({"inputs": (A, B, replace(DENSE, datatype="INT64"))}, "now INT64"),
        ({"inputs": (A, B, DENSE, Input("y"))}, "'y' is now required"),
        ({"inputs": (replace(A, kind="tensor"), B, DENSE)}, "'a.lengths' is gone"),
        ({"inputs": (B, A, DENSE)}, "another order"),
        ({"outputs": (Output("a", shape=(2,)),)}, "output 'b' is gone"),
        ({"outputs": (*BASE.outputs, Output("c", shape=()))}, None),
        ({"outputs": (Output("c", shape=()), *BASE.outputs)}, "output 0 is now 'c'"),
        ({"outputs": BASE.outputs[::-1], "format_version": 1}, None),
        ({"outputs": (Output("a", "INT64", (2,)), BASE.outputs[1])}, "'a' is now INT64"),
        ({"outputs": (Output("a", shape=(1,)), BASE.outputs[1])}, "'a' is now FP32 [-1, 1]"),
        ({"inputs": (replace(A, raw=Modulus(size=3)), B, DENSE)}, "'a' now takes raw values"),
    ],
)
def test_what_breaks_callers(change, words):
    old = replace(BASE, inputs=(A, B, DENSE))
    found = breaks(old, replace(old, **change))
    assert words in found if words else found is None


def test_an_import_stores_cases_that_catch_a_changed_graph(tmp_path):
    version = embserve.save(Ranker(), tmp_path / "m", Ranker.inputs(5))
    assert len(json.loads((version / "cases.json").read_text())["cases"]) == 16
    graph = as_format_1(version) / "graph.json"
    graph.write_text(graph.read_text().replace("aten.sigmoid", "aten.tanh"))
    with pytest.raises(embserve.ModelError, match="output 'probability' is off"):
        embserve.load(version)
    (version / "cases.json").unlink()
    assert embserve.load(version).version == 1


def test_inspect_prints_what_a_swap_needs(tmp_path):
    version = publish(tmp_path / "m", 1, shape=(2**20, 2))
    assert "needs 40.0 MiB of free memory, or 32.0 MiB with mapped" in command("inspect", version)


@pytest.mark.parametrize(
    ("group", "files"),
    [
        (
            "0::/pod/app",
            {"pod/memory.max": "9000", "pod/memory.current": "8000", "pod/app/memory.max": "max"}
            | {"pod/memory.stat": "file 900\ninactive_file 200\nactive_file 34\n"},
        ),
        (
            "4:memory:/",
            {"memory/memory.limit_in_bytes": "2000\n", "memory/memory.usage_in_bytes": "1000\n"}
            | {"memory/memory.stat": "inactive_file 7\ntotal_inactive_file 234\n"},
        ),
    ],
)
def test_free_memory_follows_the_cgroup(tmp_path, group, files):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | {"proc/self/cgroup": group}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 1234
    (tmp_path / "proc/meminfo").write_text("MemFree: 0 kB\nMemAvailable:    1 kB\n")
    assert available_memory(tmp_path) == 1024


@pytest.mark.cpu_only
def test_threads_are_sized_to_the_affinity_mask_and_not_the_host(model, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    with InProcess(model.parent) as server:
        assert server.metric("embserve_workers") == torch.get_num_threads() == 1


def resident_bytes(file):
    mapping = Path("/proc/self/smaps").read_text().partition(str(file))[2]
    return int(mapping.partition("Rss:")[2].split()[0]) << 10


@pytest.mark.cpu_only
def test_mapped_tables_are_touched_before_they_serve(tmp_path):
    first = publish(tmp_path / "m", 1, shape=(2**21, 2))
    with InProcess(tmp_path, table_memory="mmap") as server:
        assert resident_bytes(first / "tables.safetensors") >= 16 << 20
        second = publish(tmp_path / "m", 2, shape=(2**21, 2))
        server.control("m", "load")
        assert resident_bytes(second / "tables.safetensors") >= 16 << 20
        assert server.metric("embserve_batch_rows_count") == 0  # Warming up is not traffic.
        wait_until(lambda: str(first) not in Path("/proc/self/maps").read_text())


@pytest.mark.parametrize("memory", ["copy", "mmap"])
def test_files_that_are_replaced_while_served_change_no_answer(model, memory):
    tables = model / "1" / "tables.safetensors"
    with InProcess(model.parent, table_memory=memory, watch=True) as server:

        def still_answers():
            survey = lambda: server.service.repository.models["m"].survey  # noqa: E731
            wait_until(lambda: survey().stamps[1] == version_folder.stamp(model / "1"))
            assert value_of(server, "m") == 1

        if memory == "copy":
            os.truncate(tables, 0)
            still_answers()
        (publish(model.parent / ".other", 5) / tables.name).replace(tables)
        still_answers()
        tables.unlink()
        still_answers()
        server.control("m", "load").assert_refused(400, "tables.safetensors")
        still_answers()


def test_a_model_whose_batches_all_fail_is_not_ready_until_it_recovers(model, monkeypatch):
    with InProcess(model.parent) as server:
        runner = server.python_runner("m")
        working = runner.run

        def fails_for_pairs(batch):
            return working(batch) if batch.rows == 1 else 1 / 0

        monkeypatch.setattr(runner, "run", fails_for_pairs)
        for _ in range(5):
            assert server.infer("m", {"f": [0, 0]}).status == 500
        assert server.get("/v2/health/ready").status == 200

        def lost(batch):
            raise RuntimeError("the device is lost")

        monkeypatch.setattr(runner, "run", lost)
        assert value_of(server, "m") == 500
        server.get("/v2/models/m/ready").assert_refused(503, "device is lost")
        ready = server.get("/v2/health/ready")
        assert ready.status == 503 and "device is lost" in ready.json()["error"]
        assert server.index("m")["1"][0] == "UNAVAILABLE"
        assert server.metric("embserve_model_ready") == 0
        monkeypatch.undo()
        wait_until(lambda: server.get("/v2/health/ready").status == 200)
