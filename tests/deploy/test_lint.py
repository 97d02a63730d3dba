"""The deployment files, without a server. deploy/check-image.sh builds and runs the image."""

import json
import re
import subprocess

import pytest

from embserve.settings import Settings
from tests.deploy.files import DEPLOY, adapter_rules, pod, queries, read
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
        "test rules tests/deploy/alerts_test.yml",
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
    assert fired == {rule["alert"] for group in groups for rule in group["rules"]}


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
    assert pod()["enableServiceLinks"] is False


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
