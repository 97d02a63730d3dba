"""Runs the manual's own examples, and checks its links."""

import contextlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

import embserve
from tests.helpers.server import Server, wait_until
from tests.helpers.tools import PATH, ROOT, tool

DOCS = ROOT / "docs"
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
DECIMAL = re.compile(r"\d+\.\d+(?:e-\d+)?|\de-\d+")
SHOWN_ADDRESS = "127.0.0.1:8000"
# Training rounds differently on each CPU, so the scores on a page are only this exact.
TOLERANCE = 0.02


@dataclass
class Block:
    heading: str
    language: str
    code: str
    shown: str | None = None  # The output that the page shows below the block.


def blocks_of(page):
    text, blocks = (DOCS / page).read_text(), []
    for fence in FENCE.finditer(text):
        language, code = fence.groups()
        if language in ("text", "json"):
            blocks[-1].shown = code
        else:
            heading = re.findall(r"^#+ (.*)", FENCE.sub("", text[: fence.start()]), re.M)[-1]
            blocks.append(Block(heading, language, code))
    return blocks


def assert_alike(printed, shown):
    """Ignores white space, and compares decimal numbers to within the tolerance."""
    words = ["".join(DECIMAL.sub("#", text).split()) for text in (printed, shown)]
    assert words[0] == words[1], printed
    found, wanted = ([float(n) for n in DECIMAL.findall(text)] for text in (printed, shown))
    assert found == pytest.approx(wanted, abs=TOLERANCE), printed


class Reader:
    """Pastes a page's blocks into one Python session and a shell, in the current folder."""

    def __init__(self, cleanup):
        self.names, self.server, self._cleanup = {}, None, cleanup

    def follow(self, blocks):
        assert blocks
        for block in blocks:
            code = block.code
            if self.server:
                code = code.replace(SHOWN_ADDRESS, self.server.address)
            printed = getattr(self, f"_run_{block.language}")(code)
            if block.shown and printed is not None:
                assert_alike(printed, block.shown)

    def _run_python(self, code):
        if named := re.match(r"# (\S+\.py)\n", code):
            Path(named[1]).write_text(code)
            return None
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, self.names)
        return printed.getvalue()

    def _run_toml(self, code):
        if named := re.match(r"# (\S+\.toml)\n", code):
            Path(named[1]).write_text(code)

    def _run_sh(self, code):
        if "pip install" in code:  # The tests already run in an environment that has it all.
            return None
        if code.startswith("embserve serve"):  # The helper adds a free port, and stops the server.
            flags = shlex.split(code.removesuffix("&\n"))[2:]
            command = [Path(sys.executable).with_name("embserve")]
            self.server = self._cleanup.enter_context(Server(*flags, command=command))
            return None
        environment = os.environ | {"PATH": PATH}
        done = subprocess.run(
            ["sh", "-ec", code], env=environment, capture_output=True, text=True, timeout=300
        )
        assert done.returncode == 0, done.stderr
        return done.stdout


@pytest.fixture
def reader(tmp_path, monkeypatch):
    tool("curl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with contextlib.ExitStack() as cleanup, torch.random.fork_rng(devices=[]):
        yield Reader(cleanup)


# One test, because the recipes continue from the tutorial's session and server.
def test_the_tutorial_and_the_recipes_give_what_they_show(reader):
    names, recipes = reader.names, blocks_of("recipes.md")
    reader.follow(blocks_of("tutorial.md"))
    torch.testing.assert_close(names["served"], names["expected"])
    assert names["served"].argsort(descending=True)[:2].tolist() == [3, 1]

    def cook(heading):
        blocks = [block for block in recipes if block.heading.startswith(heading)]
        reader.follow(blocks)
        for block in blocks:
            recipes.remove(block)
        return blocks

    def served(user, item):
        return names["predict"](instances=[{"user": user, "item": item, "price": 15}])[0]

    def trained(user, item, tolerance=1e-5):
        rows = names["pd"].DataFrame([{"user": user, "item": item, "history": [], "price": 15}])
        return pytest.approx(names["model"](*names["encode"](rows)).item(), abs=tolerance)

    _, section = cook("Make a vocabulary")
    assert torch.equal(names["training_ids"], names["inputs"][1])
    Path("csv.toml").write_text(section.code)
    version = embserve.save(names["model"], "other/csv", names["example"], spec="csv.toml")
    raw = {"item": ["i33"], "user": [names["user_row"]["u17"]], "price": [(15 - 50) / 25]}
    outputs = embserve.load(version).infer(raw | {"history": [[]]})
    assert outputs["output_0"].item() == trained("u17", "i33")

    cook("Score users and items")
    assert served("u100", "i40") == trained("unseen", "unseen")
    assert reader.server.metric("embserve_unknown_ids_total", table="items") == 3

    cook("Give new users and items")
    assert served("u100", "i40") == trained("u17", "i33")

    cook("Change an embedding")
    wait_until(lambda: served("u100", "i40") == trained("u17", "i2"))

    cook("Roll back")
    wait_until(lambda: served("u100", "i40") == trained("u17", "i2"))

    cook("Shrink the tables")
    names["wait_for_version"](3)
    assert served("u100", "i40") == trained("u17", "i33", TOLERANCE)
    manifest = json.loads(Path("models/ranker/3/manifest.json").read_text())
    assert {table["dtype"] for table in manifest["tables"]} == {"int8"}
    assert not recipes, "a recipe was not run"


def test_a_torchrec_model_is_served_and_follows_its_trainer(reader, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    blocks, names = blocks_of("training.md"), reader.names
    pushing = next(i for i, block in enumerate(blocks) if "publisher.push" in block.code)
    reader.follow(blocks[:pushing])
    wait_until(lambda: reader.server.get("/v2/health/ready").status == 200)
    untrained = names["served_click"]()
    reader.follow(blocks[pushing : pushing + 1])
    # The page's own loop would wait for ever if the scores differed.
    wait_until(lambda: reader.server.metric("embserve_last_update") == 5)
    with patch("time.sleep", side_effect=AssertionError("the scores differ")):
        reader.follow(blocks[pushing + 1 : pushing + 2])
    assert abs(names["trained"] - untrained) > 0.01


def test_a_sequence_model_and_two_towers_recommend_as_the_page_shows(reader):
    reader.follow(blocks_of("recommending.md"))
    assert reader.server.metric("embserve_recommendations_total", model="home") == 2


def test_an_experiment_finds_the_better_version_and_pins_it(reader):
    shutil.copytree(ROOT / "models" / "demo", "models/demo")
    *blocks, pin = blocks_of("experiments.md")
    waiting = next(i for i, block in enumerate(blocks) if "embserve compare" in block.code)
    reader.follow(blocks[:waiting])
    # The page's pause may be too short on a busy machine.
    rows = partial(reader.server.metric, "embserve_prediction_log_rows_total")
    wait_until(lambda: rows(folder="predictions") == 4000)
    wait_until(lambda: not list(Path("trial/logs/.pending").iterdir()))
    reader.follow(blocks[waiting:])
    result = json.loads(Path("trial/result.json").read_text())
    assert result["differences"]["2"]["outcome"] == "better"
    assert sum(version["users"] for version in result["versions"].values()) == 100
    assert not result["warnings"]
    reader.follow([pin])
    wait_until(lambda: reader.server.index("home").keys() == {"2"})


def test_the_sharded_trainer_runs(reader, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    files = [b for b in blocks_of("training.md") if b.code.startswith(("# ", "torchrun"))]
    reader.follow(files)
    assert Path("models/sharded/1/updates/2.safetensors").exists()
    assert embserve.load("models/sharded").version == 1


def test_the_python_examples_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    names = {}
    for block in blocks_of("python.md"):
        # These write to a model of the reader's own. Other pages run them.
        if not re.search(r"embserve\.(save|update_rows|Publisher)\(", block.code):
            exec(block.code, names)
    assert names["pooled"].shape == (2, 96)
    assert names["model"].quality.compute()["count"] == 4


def anchors_of(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    anchors = set()
    for heading in re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.M):
        anchor = stem = re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-")
        repeats = 0
        while anchor in anchors:
            repeats += 1
            anchor = f"{stem}-{repeats}"
        anchors.add(anchor)
    return anchors


def test_every_relative_link_resolves():
    broken = []
    for page in [*ROOT.glob("*.md"), *DOCS.glob("*.md")]:
        prose = re.sub(r"`[^`]*`", "", FENCE.sub("", page.read_text()))
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert not broken
