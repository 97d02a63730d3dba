import json

import pytest
import torch

from tests.helpers.busy import GatedServer
from tests.helpers.models import T, bare_tables, store
from tests.helpers.server import ADMIN_TOKEN
from tests.helpers.tools import FIXTURES


@pytest.fixture(scope="session")
def repository(tmp_path_factory):
    from embserve.convert.importer import import_checkpoint

    root = tmp_path_factory.mktemp("models")
    for name in "dlrm", "ebc", "ebc_weighted":
        import_checkpoint(
            FIXTURES / name / "state_dict.pt", root / name, FIXTURES / name / "spec.toml"
        )
    import_checkpoint(FIXTURES / "custom_pt2" / "model.pt2", root / "custom_pt2")

    single = {
        "sum": ("t", "sum"),
        "mean": ("t", "mean"),
        "rows": ("t", "none"),
        "weighted": ("t", "sum", {"weighted": True}),
        "skip": ("t", "mean", {"unknown": "skip"}),
        "default": ("t", "mean", {"unknown": "default", "default_id": 3}),
    }
    for name, feature in single.items():
        store(bare_tables({"t": T}, {"f": feature}), root / name)
    shared = {
        "a": ("large", "sum"),
        "b": ("small", "sum"),
        "c": ("large", "sum", {"weighted": True}),
    }
    store(bare_tables({"small": T, "large": torch.arange(100.0)[:, None]}, shared), root / "shared")
    # A bag of its wide rows is enough work to go to a worker, where a gate can hold it.
    wide = {"f": ("t", "sum"), "ballast": ("wide", "sum")}
    store(bare_tables({"t": T, "wide": torch.ones(1, 1 << 17)}, wide), root / "slow")
    return root


@pytest.fixture(scope="session")
def server(repository):
    flags = "--demo", "--threads", 1, "--access-log", "--admin-token", ADMIN_TOKEN
    with GatedServer(repository, *flags, "--max-queue-seconds", 600, "--grpc-port", 0) as running:
        yield running
        assert running.stop() == 0


@pytest.fixture(scope="session")
def cases():
    """For a fixture's name, its cases as inputs by name and outputs by name."""

    def read(name):
        for case in json.loads((FIXTURES / name / "cases.json").read_text())["cases"]:
            inputs = {"dense": torch.tensor(case["dense"])} if case.get("dense") else {}
            for feature, parts in case["sparse"].items():
                inputs[feature] = torch.tensor(parts["values"], dtype=torch.int64)
                inputs[f"{feature}.lengths"] = torch.tensor(parts["lengths"])
                if "weights" in parts:
                    inputs[f"{feature}.weights"] = torch.tensor(parts["weights"])
            logits = "output_0" if name == "custom_pt2" else "logit"
            outputs = {
                logits if key == "logits" else key: value for key, value in case["outputs"].items()
            }
            yield {key: value.numpy() for key, value in inputs.items()}, outputs

    return lambda name: list(read(name))
