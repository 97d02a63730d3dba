"""What the NetworkPolicies allow, worked out by Kubernetes' rules and without a cluster."""

from dataclasses import dataclass, field
from ipaddress import ip_address, ip_network

import pytest

from tests.deploy.files import read, resources

BASE, BUCKET, RAY = VARIANTS = "kubernetes/base", "kubernetes/object-storage", "kuberay"
HTTP, GRPC, RAY_HEAD, ANY_OTHER = 8000, 8001, 6379, 40000


@dataclass
class Peer:
    """A pod, or a host outside the cluster if `address` is set."""

    labels: dict = field(default_factory=dict)
    namespace: str = "own"
    namespace_labels: dict = field(default_factory=dict)
    address: str | None = None


def labels_in(path):
    return read(path)["spec"]["template"]["metadata"]["labels"]


SERVER = Peer(labels_in("kubernetes/base/deployment.yaml"))
FRONT_END = Peer(SERVER.labels | labels_in("kuberay/front-end.yaml"))
SHARD = Peer(
    read("kuberay/cluster.yaml")["spec"]["workerGroupSpecs"][0]["template"]["metadata"]["labels"]
)
NEIGHBOR, STRANGER = Peer(), Peer(namespace="other")
CLIENT = Peer(namespace="shop", namespace_labels={"embserve-client": "true"})
PROMETHEUS, DNS = Peer(namespace="monitoring"), Peer(namespace="kube-system")
OUTSIDE, LINK_LOCAL = Peer(address="192.0.2.1"), Peer(address="169.254.1.1")


def selects(selector, labels):
    assert set(selector) <= {"matchLabels"}
    return selector.get("matchLabels", {}).items() <= labels.items()


def matches(entry, peer):
    if "ipBlock" in entry:
        return peer.address and ip_address(peer.address) in ip_network(entry["ipBlock"]["cidr"])
    if peer.address or not selects(entry.get("podSelector", {}), peer.labels):
        return False
    if "namespaceSelector" not in entry:
        return peer.namespace == "own"
    named = {"kubernetes.io/metadata.name": peer.namespace}
    return selects(entry["namespaceSelector"], peer.namespace_labels | named)


def allows(variant, source, target, port, protocol="TCP"):
    """Traffic must be allowed both out of its source and into its target."""
    policies = [each["spec"] for each in resources(variant) if each["kind"] == "NetworkPolicy"]

    def passes(kind, key, own, other):
        applied = [
            p
            for p in policies
            if kind in p["policyTypes"] and matches({"podSelector": p["podSelector"]}, own)
        ]
        return not applied or any(
            (key not in rule or any(matches(entry, other) for entry in rule[key]))
            and (
                "ports" not in rule
                or (port, protocol)
                in [(p["port"], p.get("protocol", "TCP")) for p in rule["ports"]]
            )
            for policy in applied
            for rule in policy.get(kind.lower(), [])
        )

    return passes("Egress", "to", source, target) and passes("Ingress", "from", target, source)


@pytest.mark.parametrize("variant", VARIANTS)
def test_only_callers_and_prometheus_reach_the_server(variant):
    server = FRONT_END if variant == RAY else SERVER

    def open_to(peer):
        return [port for port in (HTTP, GRPC, ANY_OTHER) if allows(variant, peer, server, port)]

    assert open_to(NEIGHBOR) == open_to(CLIENT) == [HTTP, GRPC]
    assert open_to(PROMETHEUS) == [HTTP]
    assert open_to(STRANGER) == open_to(OUTSIDE) == []


def test_the_plain_server_reaches_nothing():
    for peer in NEIGHBOR, DNS, OUTSIDE, LINK_LOCAL:
        assert not any(allows(BASE, SERVER, peer, port) for port in (53, 80, 443))


def test_the_sidecar_reaches_dns_its_credentials_and_the_bucket():
    assert allows(BUCKET, SERVER, DNS, 53, "UDP") and allows(BUCKET, SERVER, DNS, 53)
    assert allows(BUCKET, SERVER, LINK_LOCAL, 80) and allows(BUCKET, SERVER, OUTSIDE, 443)
    assert not allows(BUCKET, SERVER, OUTSIDE, 80) and not allows(BUCKET, SERVER, NEIGHBOR, 80)


def test_rays_pods_reach_each_other_and_are_closed_to_others():
    for source, target in (FRONT_END, SHARD), (SHARD, FRONT_END), (SHARD, SHARD):
        assert allows(RAY, source, target, ANY_OTHER) and allows(RAY, source, DNS, 53, "UDP")
    for peer in NEIGHBOR, CLIENT, PROMETHEUS:
        assert not any(allows(RAY, peer, SHARD, port) for port in (HTTP, RAY_HEAD, ANY_OTHER))
    assert not allows(RAY, FRONT_END, OUTSIDE, 443)
