"""A real server whose tables are on a real Ray cluster, and models that exercise it."""

import threading
from contextlib import contextmanager

import torch

from tests.helpers.models import bare_tables
from tests.helpers.server import ADMIN_TOKEN, Server, body

# Of bags: the pooling, and further settings.
POOLED = {
    "sum": ("sum", {}),
    "mean": ("mean", {"unknown": "skip", "padding_id": 0}),
    "weighted": ("sum", {"weighted": True}),
    "weighted_mean": ("mean", {"weighted": True, "unknown": "default", "default_id": 1}),
}
# With three shards and a least size of 100 bytes, at every row type.
SHAPES = {"split": (900, 16), "whole": (40, 16), "narrow": (50, 5), "local": (3, 4)}


class Sharded(Server):
    def __init__(self, repository, nodes, *flags):
        usual = ["--ray", nodes.address, "--admin-token", ADMIN_TOKEN, "--shard-min-bytes", 100]
        super().__init__(repository, *usual, *flags, env=nodes.variables)

    def shard(self, shard, replica=0):
        """Where it last came up."""
        ups = [line for line in self.log() if line["message"] == "a shard is up"]
        return [up for up in ups if (up["shard"], up["replica"]) == (shard, replica)][-1]

    def is_ready(self):
        return self.get("/v2/health/ready").status == 200


def every_kind(dtype):
    """Each table, under each pooling."""
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    kinds = POOLED | {"unpooled": ("none", {})}
    features = {f"{table}_{kind}": (table, *how) for table in SHAPES for kind, how in kinds.items()}
    return bare_tables(weights, features, dict.fromkeys(weights, dtype))


def inputs_of_every_kind(rows, share=0.0):
    """Each feature has a single row for all, with the chance `share`."""
    inputs = {}
    for table, (size, _) in SHAPES.items():
        own_rows = 1 if torch.rand(()) < share else rows
        inputs[f"{table}_unpooled"] = torch.randint(size, (own_rows, 3))
        for kind, (_, settings) in POOLED.items():
            name, own_rows = f"{table}_{kind}", 1 if torch.rand(()) < share else rows
            inputs[f"{name}.lengths"] = lengths = torch.randint(int(own_rows == 1), 7, (own_rows,))
            beyond = size // 3 * ("unknown" in settings)
            inputs[name] = torch.randint(size + beyond, (int(lengths.sum()),))
            if settings.get("weighted"):
                inputs[f"{name}.weights"] = torch.randn(len(inputs[name]))
    return inputs


@contextmanager
def under_load(server, model, inputs):
    """Yields a list that grows by each reply."""
    replies, stopping = [], threading.Event()

    def ask():
        while not stopping.wait(0.005):
            replies.append(server.post(model, body(inputs)))

    threads = [threading.Thread(target=ask) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        yield replies
    finally:
        stopping.set()
        for thread in threads:
            thread.join()
