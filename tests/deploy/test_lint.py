"""The deployment files, without a server. deploy/check-image.sh builds and runs the image."""

import json
import re
import subprocess

import pytest

from embserve.settings import Settings
from tests.deploy.files import DEPLOY, adapter_rules, image_variables, pod, queries, read, resources
from tests.helpers.tools import ROOT, tool

PLACES = [ROOT / "Dockerfile", ROOT / "docs" / "deploying.md", *DEPLOY.rglob("*")]
BUILD_VARIABLES = {"EMBSERVE_CUDA"}


def passes(name, *arguments):
    result = subprocess.run([tool(name), *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_hadolint_accepts_the_dockerfile():
    passes("hadolint", "--failure-threshold", "style", "Dockerfile")


@pytest.mark.parametrize(
    "command",
    [
        "check config deploy/prometheus/prometheus.yml",
        "check rules deploy/prometheus/alerts.yml",
        "test rules tests/deploy/alerts_test.yml tests/deploy/alerts_week_test.yml",
    ],
)
def test_promtool_passes(command):
    passes("promtool", *command.split())


def test_every_alert_is_seen_to_fire():
    cases = read("../tests/deploy/alerts_test.yml")["tests"]
    fired = {
        c["alertname"] for case in cases for c in case["alert_rule_test"] if c.get("exp_alerts")
    }
    groups = read("prometheus/alerts.yml")["groups"]
    assert fired == {rule["alert"] for g in groups for rule in g["rules"] if "alert" in rule}


def test_every_query_parses(tmp_path):
    rules = [{"record": f"query_{i}", "expr": query} for i, query in enumerate(queries())]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    passes("promtool", "check", "rules", tmp_path / "rules.yml")


def test_the_adapter_gives_what_the_autoscaler_reads():
    metrics = read("kubernetes/base/autoscaler.yaml")["spec"]["metrics"]
    wanted = {metric["pods"]["metric"]["name"] for metric in metrics if metric["type"] == "Pods"}
    assert wanted == {rule["name"]["as"] for rule in adapter_rules()}


def test_every_variable_is_a_setting():
    texts = [path.read_text() for path in PLACES if path.is_file() and path.suffix != ".pyc"]
    used = {name for text in texts for name in re.findall(r"EMBSERVE_[A-Z_]+", text)}
    known = {f"EMBSERVE_{name.upper()}" for name in Settings.model_fields}
    assert used - known == BUILD_VARIABLES


def test_the_service_sets_no_variable_of_the_server():
    # A Service named embserve would set EMBSERVE_PORT to tcp://ADDRESS:PORT.
    ray = read("kuberay/cluster.yaml")["spec"]
    groups = [ray["headGroupSpec"], *ray["workerGroupSpecs"]]
    for spec in pod(), *(group["template"]["spec"] for group in groups):
        assert spec["enableServiceLinks"] is False


def test_both_protocols_are_exposed_on_the_images_ports():
    variables, dockerfile = image_variables(), (ROOT / "Dockerfile").read_text()
    ports = {"http": int(variables["EMBSERVE_PORT"]), "grpc": int(variables["EMBSERVE_GRPC_PORT"])}
    assert f"\nEXPOSE {ports['http']} {ports['grpc']}\n" in dockerfile
    assert re.findall(r'"\.\[([\w,]*)', dockerfile) == ["catalog,experiments,grpc"] * 2
    published = read("compose.yaml")["services"]["embserve"]["ports"]
    assert published == [f"127.0.0.1:{port}:{port}" for port in ports.values()]
    assert {p["name"]: p["containerPort"] for p in pod()["containers"][0]["ports"]} == ports
    (service,) = [r["spec"] for r in resources("kubernetes/base") if r["kind"] == "Service"]
    assert {p["targetPort"]: p["port"] for p in service["ports"]} == ports
    assert service["ports"][1]["appProtocol"] == "kubernetes.io/h2c"


def test_the_server_mounts_the_repository_read_only():
    for spec in pod(), pod("kubernetes/object-storage/sidecar.yaml"):
        mounts = {mount["mountPath"]: mount for mount in spec["containers"][0]["volumeMounts"]}
        assert mounts["/models"]["readOnly"] is True


def test_replicas_spread_over_zones_and_nodes_but_are_always_scheduled():
    spreads = {c["topologyKey"]: c["whenUnsatisfiable"] for c in pod()["topologySpreadConstraints"]}
    keys = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
    assert spreads == dict.fromkeys(keys, "ScheduleAnyway")


def test_the_pod_reserves_the_disk_that_its_copy_of_the_bucket_may_fill():
    spec = pod("kubernetes/object-storage/sidecar.yaml")
    sizes = {v["name"]: v["emptyDir"]["sizeLimit"] for v in spec["volumes"] if "emptyDir" in v}
    (sync,), (server,) = spec["initContainers"], spec["containers"]
    for kind in "requests", "limits":
        assert sync["resources"][kind]["ephemeral-storage"] == sizes["models"]
        assert "ephemeral-storage" in server["resources"][kind]
    limit = {"resourceFieldRef": {"resource": "limits.ephemeral-storage", "divisor": "1Mi"}}
    assert {"name": "SYNC_MAX_MIB", "valueFrom": limit} in sync["env"]


def test_no_dashboard_panels_overlap():
    panels = json.loads((DEPLOY / "grafana/dashboard.json").read_text())["panels"]
    cells = [
        (place["x"] + x, place["y"] + y)
        for place in (panel["gridPos"] for panel in panels)
        for x in range(place["w"])
        for y in range(place["h"])
    ]
    assert len(set(cells)) == len(cells) and len({panel["id"] for panel in panels}) == len(panels)


def test_compose_mounts_files_that_exist():
    services = read("compose.yaml")["services"].values()
    sources = [v.split(":")[0] for service in services for v in service["volumes"] if v[0] == "."]
    assert sources and all((DEPLOY / source).exists() for source in sources)


def test_no_deployment_is_open_beyond_loopback():
    server = read("compose.yaml")["services"]["embserve"]
    assert server["environment"]["EMBSERVE_API_KEY"] is None  # So it is passed only if it is set.
    assert all(port.startswith("127.0.0.1:") for port in server["ports"])
    for path in "kubernetes/base/deployment.yaml", "kuberay/front-end.yaml":
        names = [variable["name"] for variable in pod(path)["containers"][0]["env"]]
        assert "EMBSERVE_API_KEY" in names
    anonymous = [p.name for p in PLACES if p.is_file() and b"ALLOW_ANONYMOUS" in p.read_bytes()]
    assert sorted(anonymous) == ["compose.yaml", "deploying.md"]
