"""What the files under deploy/ hold."""

import json
import re

import yaml

from tests.helpers.tools import ROOT

DEPLOY = ROOT / "deploy"


def read(path):
    return yaml.safe_load((DEPLOY / path).read_text())


def pod(path="kubernetes/base/deployment.yaml"):
    return read(path)["spec"]["template"]["spec"]


def resources(folder):
    """Returns the objects that a kustomization and its bases list, without applying patches."""
    found = []
    for name in read(f"{folder}/kustomization.yaml")["resources"]:
        path = DEPLOY / folder / name
        found += resources(path) if path.is_dir() else yaml.safe_load_all(path.read_text())
    return found


def image_variables():
    """Returns the server's variables that both images set."""
    runtime = (ROOT / "Dockerfile").read_text().split(" AS runtime\n")[1].split("\nFROM ")[0]
    return dict(re.findall(r"(EMBSERVE_\w+)=(\S+)", runtime))


def adapter_rules():
    return read("kubernetes/monitoring/adapter-values.yaml")["rules"]["custom"]


def queries():
    """The PromQL of the alerts, the dashboard and the autoscaler, with variables filled in."""
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    found = [r["expr"] for group in read("prometheus/alerts.yml")["groups"] for r in group["rules"]]
    found += [t["expr"] for panel in dashboard["panels"] for t in panel.get("targets", [])]
    for variable in dashboard["templating"]["list"]:
        if listed := re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]):
            found.append(f"count by ({listed[2]}) ({listed[1]})")
    found += [rule[key] for rule in adapter_rules() for key in ("seriesQuery", "metricsQuery")]
    filled = {"$__rate_interval": "1m", "<<.GroupBy>>": "pod", "<<.LabelMatchers>>": 'pod="a"'}
    for variable, value in filled.items():
        found = [query.replace(variable, value) for query in found]
    return found
