"""A version is served only if its files are intact, and it doesn't break existing callers."""

import gc
import json
import logging
import os
import shutil
import weakref

import pytest
import torch
from torch import nn

import embserve
from embserve.runtime import loader
from embserve.runtime.memory import load_bytes
from embserve.storage.version_folder import read_manifest
from tests.helpers.operating import (
    InProcess,
    as_format_1,
    command,
    flip_last_byte,
    publish,
    value_of,
)
from tests.helpers.server import wait_until
from tests.helpers.tools import FIXTURES, ROOT

LARGE = (5000, 2)  # The table is so long that no recorded case reads its last row.


@pytest.mark.parametrize("convert", [lambda version: version, as_format_1], ids=["2", "1"])
def test_checksums_are_verified_on_every_path(tmp_path, monkeypatch, convert):
    version = convert(publish(tmp_path / "m", 1, shape=LARGE))
    flip_last_byte(version / "tables.safetensors")
    for attempt in (
        lambda: embserve.load(version),
        lambda: embserve.load(version.parent, table_memory="mmap"),
        lambda: command("pin", version.parent, 1),
        lambda: embserve.update_rows(version, "t", [0], [[1, 1]]),
    ):
        with pytest.raises(embserve.ModelError, match=r"tables\.safetensors is corrupt"):
            attempt()
    # The checksum is verified even if the mapped tables exceed the free memory.
    monkeypatch.setattr("embserve.runtime.memory._FIXED_BYTES", 0)
    free = load_bytes(version, read_manifest(version), mapped={"t"})
    assert free < (version / "tables.safetensors").stat().st_size
    monkeypatch.setattr("embserve.runtime.memory.available_memory", lambda: free)
    with InProcess(tmp_path, table_memory="mmap") as server:
        server.infer("m", {"f": [0]}).assert_refused(503, "checksum")


def test_each_version_has_its_own_id_and_every_file_a_checksum(tmp_path):
    versions = [embserve.save(TwoHeads(), tmp_path / "m", IDS) for _ in range(2)]
    first, second = (json.loads((v / "manifest.json").read_text()) for v in versions)
    assert first["id"] != second["id"]
    listed = [file["name"] for file in first["files"]]
    assert {*listed, "manifest.json"} == set(os.listdir(versions[0]))  # noqa: PTH208
    for name in listed:
        flip_last_byte(versions[0] / name)
        with pytest.raises(embserve.ModelError, match=name):
            embserve.load(versions[0])
        flip_last_byte(versions[0] / name)
    assert embserve.load(versions[0]).version == 1


def copy_in_place(source, target):
    """Copies a version like a tool that preallocates files. Yields before the rows are written."""
    target.mkdir()
    tables = (source / "tables.safetensors").read_bytes()
    (target / "tables.safetensors").write_bytes(tables[:-32] + bytes(32))
    shutil.copy(source / "manifest.json", target)
    yield
    with (target / "tables.safetensors").open("r+b") as file:
        file.write(tables)
    shutil.copy(source / "cases.json", target)


def test_a_version_that_is_copied_in_place_is_served_only_once_whole(tmp_path):
    model, source = publish(tmp_path / "m", 1).parent, publish(tmp_path / ".source", 2)
    with InProcess(tmp_path, watch=True) as server:
        for _ in copy_in_place(source, model / "2"):
            wait_until(lambda: "cases.json is missing" in server.index("m").get("2", "  ")[1])
            assert value_of(server, "m") == 1
        wait_until(lambda: value_of(server, "m") == 2)


def test_such_a_copy_of_format_1_is_served_right_once_it_ends(tmp_path):
    model = publish(tmp_path / "m", 1).parent
    source = as_format_1(publish(tmp_path / ".source", 2))
    with InProcess(tmp_path, watch=True) as server:
        for _ in copy_in_place(source, model / "2"):
            wait_until(lambda: "READY" in server.index("m").get("2", ""))
        wait_until(lambda: value_of(server, "m") == 2)


@pytest.mark.parametrize("inner", ["", "m"], ids=["a lone model", "a repository"])
def test_watch_follows_a_link_under_the_links_name(tmp_path, inner):
    link = tmp_path / ("current" if inner else "m")

    def point_at(target, value, **more):
        publish(tmp_path / target / inner, 1, value, **more)
        (tmp_path / "next").symlink_to(tmp_path / target)
        (tmp_path / "next").rename(link)

    for folder in "abc" if inner else ():
        (tmp_path / folder).mkdir()
    point_at("a", 10)
    with InProcess(link, watch=True) as server:
        assert server.put_rows("m", [1], [[5, 5]]).status == 200
        point_at("b", 20)
        wait_until(lambda: value_of(server, "m") == 20)
        assert value_of(server, "m", 1) == 20
        point_at("c", 30, feature="g")
        wait_until(lambda: "input 'f' is gone" in server.index("m")["1"][1])
        assert value_of(server, "m") == 20


def test_a_touch_or_a_new_mode_reloads_nothing(tmp_path):
    version = publish(tmp_path / "m", 1)
    with InProcess(tmp_path, watch=True) as server:
        holding = server.service.repository.models["m"]
        (version / "tables.safetensors").touch()
        wait_until(lambda: server.service.repository.models["m"] is not holding)
        assert server.service.repository.find("m") is holding.default


class TwoHeads(nn.Module):
    def __init__(self, order=("click", "skip")):
        super().__init__()
        self.order, self.table = order, nn.Embedding.from_pretrained(torch.eye(4)[:, :1] * 9 + 1)

    def forward(self, item):
        heads = {"click": self.table(item), "skip": -self.table(item)}
        return {name: heads[name] for name in self.order}


IDS = torch.arange(4)


def test_an_import_into_a_repository_or_a_version_is_refused(tmp_path):
    version = publish(tmp_path / "m", 1)
    for out, words in (tmp_path, "add the model's name"), (version, "names a version"):
        with pytest.raises(embserve.ModelError, match=words):
            embserve.save(TwoHeads(), out, IDS)
    with pytest.raises(embserve.ModelError, match="names a version"):
        embserve.save(TwoHeads(), version.with_name("2"), IDS)
    assert [path.name for path in tmp_path.glob("*")] == ["m"]
    assert [path.name for path in version.parent.glob("*")] == ["1"]


def test_a_stray_folder_unloads_nothing(tmp_path):
    version = publish(tmp_path / "models" / "m", 1)
    with InProcess(version.parents[1], watch=True) as repository, InProcess(version.parent) as lone:
        publish(tmp_path / "other", 1, 7).rename(tmp_path / "models" / "1")
        wait_until(lambda: repository.index("models"))
        assert value_of(repository, "m") == value_of(lone, "m") == 1
    (version.parent / "logs" / "1").mkdir(parents=True)
    with InProcess(version.parent) as lone:
        assert (value_of(lone, "m"), lone.get("/v2/health/ready").status) == (1, 200)


def best_of(server):
    reply = server.infer("m", {"item": [1, 0, 2]}, top_k=1)
    return reply.json()["model_version"], reply.outputs["index"].item()


@pytest.mark.parametrize("accept", ["pin", "load"])
def test_every_server_refuses_swapped_outputs_until_they_are_accepted(tmp_path, caplog, accept):
    model = embserve.save(TwoHeads(), tmp_path / "m", IDS).parent
    with caplog.at_level(logging.WARNING):
        assert embserve.save(TwoHeads(("skip", "click")), model, IDS).name == "2"
    assert "output 0 is now 'skip', not 'click'" in caplog.text
    for settings in {}, {"watch": True}, {"versions": "all"}:
        with InProcess(tmp_path, **settings) as server:
            assert best_of(server) == ("1", 1)
            assert "outputs are in another order" in server.index("m")["2"][1]
    shutil.rmtree(model / "1")  # Pruning the old version accepts nothing, nor does a new import.
    embserve.save(TwoHeads(("skip", "click")), model, IDS)
    with InProcess(tmp_path) as server:
        server.infer("m", {"item": [0]}).assert_refused(503, "another order")
        command("pin", model, 3) if accept == "pin" else server.control("m", "load")
    with InProcess(tmp_path) as server:
        assert best_of(server) == ("3", 0)


def test_a_version_that_follows_an_accepted_one_is_served(tmp_path):
    model = embserve.save(TwoHeads(), tmp_path / "m", IDS).parent
    for _ in range(2):
        embserve.save(TwoHeads(("skip", "click")), model, IDS)
    command("pin", model, 2)
    command("pin", model, "--clear")
    for pruned in "12":
        shutil.rmtree(model / pruned)
    with InProcess(tmp_path) as server:
        assert best_of(server)[0] == "3"


@pytest.mark.parametrize("fixture", ["format_1_versions", "format_2"])
@pytest.mark.parametrize("has_cases", [True, False])
def test_what_each_format_stored_opens_whole_and_takes_updates(tmp_path, fixture, has_cases):
    """Format 1's second version has its features reordered, which only --watch refused."""
    model = shutil.copytree(FIXTURES / fixture, tmp_path / "m")
    if not has_cases:
        for cases in model.glob("*/cases.json") if fixture != "format_2" else ():
            cases.unlink()
    inputs, last = {"user": ["cy"] * 4, "item": [0, 1, 2, 3]}, 40 if fixture == "format_2" else 80
    with InProcess(tmp_path) as server:
        outputs = server.infer("m", inputs).outputs
        assert (outputs["user"][0, 0], *outputs["item"][:, 0]) == (3, 1, 2, 3, last)
        assert embserve.update_rows(model, "t", [3], [[4, 4]]) == 4
        assert server.put_rows("m", [0], [[0, 0]]).json()["update"] == 5
    command("compact", model)
    assert embserve.load(model).infer(inputs)["item"][:, 0].tolist() == [0, 2, 3, 4]


def test_stored_stages_catalogs_and_added_keys_open_whole(tmp_path):
    """`home` retrieves by `user . (item + price)`, and ranks by `appeal + price`."""
    models = shutil.copytree(FIXTURES / "format_3", tmp_path / "models")

    def scores(model, context, **options):
        found = embserve.load(models / model).recommend(context, **options)
        return [(own["item"], own["score"]) for own in found]

    cells = {"tags": ["x", "é"], "year": 1999, "new": True, "since": "2024-05-17T00:00:00Z"}
    for _ in "as stored", "compacted":
        assert scores("next", {"last": "a"}) == [("d", 3), ("c", 2), ("a", 1), ("b", 0)]
        assert scores("home", {"user": "ann"}) == [("c", 33), ("a", 11), ("d", 9)]
        assert scores("home", {"user": "ann"}, top_k=1, retrieve=1) == [("d", 9)]
        assert scores("home", {"user": "bob"}, top_k=1, retrieve=1) == [("a", 11)]
        found = embserve.load(models / "home").recommend({"user": "ann"}, fields=[*cells])
        assert [own["fields"] for own in found[1:]] == [
            cells,
            dict.fromkeys(cells) | {"tags": ["z"]},
        ]
        for model in models.iterdir():
            command("compact", model)


def test_a_refused_load_keeps_no_table(tmp_path, monkeypatch):
    version, tables, engine = publish(tmp_path / "m", 1), [], loader.build_engine

    def watched(parts, *more):
        tables.append(weakref.ref(parts.tables["t"].data))
        return engine(parts, *more)

    with InProcess(tmp_path) as server:
        assert server.put_rows("m", [0], [[5, 5]]).status == 200
        monkeypatch.setattr(loader, "build_engine", watched)
        gc.disable()
        try:
            (version / "updates" / "1.safetensors").unlink()
            wait_until(lambda: server.index("m")["1"][1])
            server.control("m", "load").assert_refused(400, "update 1 is missing")
            shutil.rmtree(version / "updates")
            (version / ".last-update").unlink()
            server.control("m", "load").assert_refused(400, "would lose the updates")
            assert [table() for table in tables] == [None, None]
        finally:
            gc.enable()


def test_a_refusal_quotes_no_stored_case(tmp_path):
    version = shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / "m" / "1")
    cases = json.loads((version / "cases.json").read_text())
    cases["cases"][0] |= {
        "raw": True,
        "inputs": {"user": ["ann"], "item": ["m3"], "dense": [["secret"]]},
    }
    (version / "cases.json").write_text(json.dumps(cases))
    with InProcess(tmp_path) as server:
        assert "case 0" in (reason := server.index("m")["1"][1]) and "dense" not in reason


def test_a_load_that_the_machine_failed_is_tried_again(tmp_path, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    model = publish(tmp_path / "m", 1).parent
    draft = publish(tmp_path / ".draft-2", 2)
    monkeypatch.setattr("embserve.serving.holding._SECONDS_BETWEEN_TRIES", 0.1)
    with InProcess(tmp_path, watch=True) as server:
        with monkeypatch.context() as patch:
            patch.setattr(loader, "build_engine", no_memory)
            draft.rename(model / "2")
            wait_until(lambda: "memory ran out" in server.index("m").get("2", "  ")[1])
        wait_until(lambda: value_of(server, "m") == 2)
