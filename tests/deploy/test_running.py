"""A real server, started as the Kubernetes manifests start it, beside their sync script."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

import embserve
from tests.deploy.files import DEPLOY, image_variables, pod, queries
from tests.helpers.models import T, bare_tables, store
from tests.helpers.operating import command as run_command
from tests.helpers.server import Server, body, die_with_parent, wait_until
from tests.helpers.tools import PATH, ROOT, tool
from tests.recommend import shop

(CONTAINER,) = pod()["containers"]
SECRETS = {variable["name"]: f"a-secret-{i}" for i, variable in enumerate(CONTAINER["env"])}
WITH_KEY = {"Authorization": f"Bearer {SECRETS['EMBSERVE_API_KEY']}"}
LABELS_OF_THE_SCRAPE = {"job", "instance", "namespace", "pod"}


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    """Returns a function that writes the next version of a model with all three stages."""
    folder = tmp_path_factory.mktemp("stages")
    user = shop.save_user_tower(folder / "user", shop.UserTower())
    item = shop.save_item_tower(folder / "item", shop.ItemTower())
    ranker = shop.save_ranker(folder / "ranker", shop.Ranker())
    return lambda out: shop.compose(user, item, out, "--rank", ranker, "--index", "partitioned")


@pytest.fixture(scope="module")
def bucket(tmp_path_factory, compose):
    folder = tmp_path_factory.mktemp("bucket")
    shutil.copytree(ROOT / "models" / "demo" / "1", folder / "ranker" / "1")
    embserve.update_rows(folder / "ranker", "user", [], [])  # An update's age needs an update.
    store(bare_tables({"t": T}, {"f": ("t", "sum")}), folder / "rows")
    for version in "12":
        shutil.copytree(folder / "rows" / "1", folder / "halved" / version)
    run_command("split", folder / "halved", "1=50", "2=50")
    shop.give_catalog(folder / "home", shop.films(300))  # This is enough for two partitions.
    compose(folder / "home")
    return folder


@contextmanager
def syncing(bucket, folder, marker, most_mib, stderr=None):
    tool("rclone")
    script = DEPLOY / "kubernetes" / "object-storage" / "sync.sh"
    with subprocess.Popen(
        ["sh", script, bucket, folder, marker],
        env=os.environ | {"PATH": PATH, "SYNC_SECONDS": "0.5", "SYNC_MAX_MIB": str(most_mib)},
        stderr=stderr,
        preexec_fn=die_with_parent,
    ) as sync:
        try:
            wait_until(marker.exists)
            yield
        finally:
            sync.terminate()
    assert sync.returncode == 0


@pytest.fixture(scope="module")
def models(bucket, tmp_path_factory):
    folder, marker = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("state") / "synced"
    with syncing(bucket, folder, marker, most_mib=20 << 10):
        yield folder


def start_container(models, *flags, **variables):
    """Runs the entry point with the image's variables and the pod's flags, on free ports."""
    # Without its `serve`: the entry point adds that.
    command = ["sh", "-c", 'shift && exec sh "$0" "$@"', DEPLOY / "container" / "entrypoint.sh"]
    env = image_variables() | {"EMBSERVE_HOST": "127.0.0.1", "EMBSERVE_GRPC_PORT": "0"}
    env |= {"PATH": PATH, "EMBSERVE_REPOSITORY": str(models)} | variables
    # The last of a flag counts, and nobody need wait for this one to drain.
    return Server(*CONTAINER["args"], "--drain-seconds", 0, *flags, env=env, command=command)


@pytest.fixture(scope="module")
def server(models, tmp_path_factory):
    log = tmp_path_factory.mktemp("log")
    with start_container(models, "--log-predictions", log, **SECRETS) as running:
        yield running


def listening(server):
    """Returns the log record that has the server's addresses."""
    return wait_until(lambda: [record for record in server.log() if "url" in record])[0]


def check_health(port):
    env = {"EMBSERVE_HOST": "0.0.0.0", "EMBSERVE_PORT": str(port)}
    command = [sys.executable, "-I", "-S", DEPLOY / "container" / "healthcheck.py"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def recommended(server):
    asked = {"context": {"user": "u1"}, "top_k": 400}
    reply = server.request("POST", "/v1/models/home:recommend", asked, WITH_KEY)
    assert reply.status == 200, reply.body
    return set(shop.keys_in(reply.json()["items"]))


def test_probes_need_no_key(server):
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert server.get(CONTAINER[probe]["httpGet"]["path"]).status == 200
    assert server.get("/metrics").status == 401


def test_the_health_check_tells_a_server_from_none(server):
    assert check_health(server.port).returncode == 0
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        failed = check_health(unanswered.getsockname()[1])
    assert failed.returncode == 1 and "no answer" in failed.stderr


def test_the_images_grpc_check_passes_with_three_http_workers(tmp_path):
    shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / "mounted" / "1")
    with start_container(tmp_path, "--http-workers", 3) as server:
        command = [sys.executable, DEPLOY / "check_grpc.py", listening(server)["grpc"]]
        subprocess.run([*command, "mounted"], check=True)
        failed = subprocess.run([*command, "absent"], capture_output=True, text=True)
        assert failed.returncode == 1 and "NOT_FOUND" in failed.stderr
        # check-image.sh looks for these lines.
        wanted = {"embserve_http_workers 3.0", "embserve_http_worker_restarts_total 0.0"}
        assert wanted <= set(server.get("/metrics").body.decode().splitlines())


def test_the_manifests_example_of_require_ignores_another_broken_model(tmp_path):
    manifest = (DEPLOY / "kubernetes/base/deployment.yaml").read_text()
    flag, names = re.search(r"# - (--require=(\S+))", manifest).groups()
    for name in *names.split(","), "broken":
        shutil.copytree(ROOT / "models" / "demo" / "1", tmp_path / name / "1")
    (tmp_path / "broken" / "1" / "manifest.json").write_text("{")
    with start_container(tmp_path, flag, EMBSERVE_GRPC_PORT="") as server:
        assert server.metric("embserve_model_load_failures_total", model="broken") == 1
        assert check_health(server.port).returncode == 0
        assert "grpc" not in listening(server)  # An empty variable turns gRPC off.


def test_a_wrong_key_and_an_unknown_model_are_counted_as_the_alerts_expect(server):
    assert server.post("rows", body({"f": [0]})).status == 401
    assert server.post("absent", body({"f": [0]}), WITH_KEY).status == 404
    wanted = [f'requests_total{{model="",status="{status}",' for status in (401, 404)]
    wait_until(lambda: all(w in server.get("/metrics", WITH_KEY).body.decode() for w in wanted))


def test_the_sync_never_overfills_its_volume(tmp_path):
    bucket, folder, log = tmp_path / "bucket", tmp_path / "models", tmp_path / "log"
    bucket.mkdir()
    folder.mkdir()
    (bucket / "old").write_bytes(bytes(600 << 10))
    with log.open("w") as stderr, syncing(bucket, folder, tmp_path / "synced", 1, stderr):
        (tmp_path / "new").write_bytes(bytes(600 << 10))
        (tmp_path / "new").rename(bucket / "new")
        wait_until(lambda: "max transfer limit" in log.read_text().lower())
        assert list(folder.iterdir()) == [folder / "old"]

        # Deleting comes last, so the file that doesn't fit must leave the bucket to make room.
        (bucket / "new").rename(tmp_path / "new")
        (bucket / "old").unlink()
        wait_until(lambda: not any(folder.iterdir()))
        (tmp_path / "new").rename(bucket / "new")
        wait_until((folder / "new").exists)


def test_queries_name_only_metrics_and_labels_that_are_exported(server):
    inputs = {"dense": [[0.5, 0.1]], "user": [7], "item": [3, 4], "genres": [1], "label": [0, 1]}
    assert server.post("ranker", body(inputs), WITH_KEY).status == 200
    assert recommended(server)

    def scrape():
        text = server.request("GET", "/metrics", headers=WITH_KEY).body.decode()
        return list(text_string_to_metric_families(text))

    wait_until(lambda: any(f.samples for f in scrape() if f.name == "embserve_quality_auc"))
    families = scrape()
    samples = [sample for family in families for sample in family.samples]
    # A counter of failures has no sample until the first.
    names = {s.name for s in samples} | {f"{f.name}_total" for f in families if f.type == "counter"}
    for query in queries():
        used = re.findall(r"\b((?:embserve|process)_\w+)(\{.*?\})?", query)
        assert {name for name, _ in used} <= names, query
        grouped = re.findall(r"\w+", " ".join(re.findall(r"\b(?:by|on) \((.*?)\)", query)))
        own = {label for s in samples if s.name in dict(used) for label in s.labels}
        assert set(grouped) <= own | LABELS_OF_THE_SCRAPE, query
        for name, selector in used:
            series = [s.labels for s in samples if s.name == name]
            for label, operator, value in re.findall(r'(\w+)(\W+?)"(.*?)"', selector):
                if series and label not in LABELS_OF_THE_SCRAPE:
                    values = {labels[label] for labels in series}
                    assert operator != "=" or label == "status" or value in values, query


def test_updates_versions_and_pins_come_from_the_bucket(server, bucket, models):
    def serves(version, row):
        reply = server.post("rows", body({"f": [0]}), WITH_KEY)
        return (reply.outputs["f"].tolist(), reply.json()["model_version"]) == ([row], version)

    assert serves("1", [10, 10])
    embserve.update_rows(bucket / "rows", "t", torch.tensor([0]), torch.tensor([[1.0, 2.0]]))
    wait_until(lambda: serves("1", [1, 2]))

    staged = store(bare_tables({"t": T * 2}, {"f": ("t", "sum")}), bucket / ".staged")
    (staged / "1").rename(bucket / "rows" / "2")
    wait_until(lambda: serves("2", [20, 20]))

    (bucket / "rows" / "pinned").write_text("1\n")
    wait_until(lambda: serves("1", [1, 2]))
    shutil.rmtree(bucket / "rows" / "2")
    wait_until(lambda: not (models / "rows" / "2").exists())


def test_catalogs_and_composed_versions_come_from_the_bucket(server, bucket, models, compose):
    """Every request must be answered meanwhile, which `recommended` asserts."""
    source, copy = bucket / "home", models / "home"

    def arrives(keys, *numbers):
        log, files = copy / "catalog" / "updates", {f"{n}.safetensors" for n in numbers}
        wait_until(lambda: recommended(server) == keys and {f.name for f in log.iterdir()} == files)

    keys = set(shop.keys(300))
    arrives(keys, 1)
    embserve.update_items(source, items=[{"item": "new"}])
    embserve.update_items(source, remove=["m1"])
    arrives(keys ^ {"new", "m1"}, 1, 2, 3)
    run_command("compact", source)
    embserve.update_items(source, remove=["m2"])
    arrives(keys ^ {"new", "m1", "m2"}, 3, 4)
    shop.give_catalog(source, shop.films(40))
    arrives(set(shop.keys(40)), 5)
    assert not list(copy.rglob(".*"))

    compose(source)
    route = "/v2/models/home/versions/2/ready"
    wait_until(lambda: recommended(server) and server.get(route, WITH_KEY).status == 200)
    # The script copies the oldest file first, so a version's manifest must be its newest file.
    written = {f: f.stat().st_mtime_ns for f in (source / "2").rglob("*") if f.is_file()}
    assert {file.parent.name for file in written} == {"2", "query", "items"}
    assert written[source / "2" / "manifest.json"] == max(written.values())


@pytest.mark.parametrize("key", [None, SECRETS["EMBSERVE_API_KEY"]])
def test_composes_prometheus_scrapes_with_the_key_if_there_is_one(tmp_path, key):
    """Its `prometheus` is a script that checks the configuration, and prints it."""
    (tmp_path / "prometheus").write_text(
        f'#!/bin/sh\n{tool("promtool")} check config "$2" >&2 && cat "$2" "${{2%/*}}"/api-key'
    )
    (tmp_path / "prometheus").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{PATH}", "TMPDIR": str(tmp_path)}
    env |= {"EMBSERVE_API_KEY": key} if key else {}
    script = DEPLOY / "prometheus" / "start.sh"
    printed = subprocess.run(["sh", script], env=env, capture_output=True, text=True).stdout
    assert "job_name: embserve" in printed
    assert ("credentials_file" in printed, printed.endswith(str(key))) == (bool(key), bool(key))
