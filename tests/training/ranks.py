"""Runs on each rank of a sharded trainer. It takes its rank, a folder and any scenarios."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import embserve
from embserve.training import changed_rows, scanner
from tests.helpers.torchrec_models import (
    CPU,
    DIM,
    Ads,
    Managed,
    PositionWeighted,
    assert_same,
    bag_table,
    bags,
    request_of,
    scores_of,
    train_step,
)

META = torch.device("meta")
SHARDINGS = {
    "table_wise": lambda index: sharding_plan.table_wise(rank=index % 2),
    "row_wise": lambda _: sharding_plan.row_wise(),
    "column_wise": lambda index: sharding_plan.column_wise(ranks=[index % 2, 1 - index % 2]),
    "columns_interleaved": lambda _: sharding_plan.column_wise(ranks=[1, 0, 1, 0]),
    "data_parallel": lambda _: sharding_plan.data_parallel(),
    "mixed": lambda index: [*SHARDINGS.values()][(index + 1) % 3](index),
}
SHARDERS = [
    EmbeddingBagCollectionSharder(),
    EmbeddingCollectionSharder(),
    FeatureProcessedEmbeddingBagCollectionSharder(),
    ManagedCollisionEmbeddingBagCollectionSharder(),
    ManagedCollisionEmbeddingCollectionSharder(),
]


def sharded(model, sharding, fused=(torch.optim.SGD, {"lr": 0.3})):
    """Returns the model under DistributedModelParallel, and its optimizer."""
    plans = {}
    for name, child in model.named_children():
        if sharder := next((own for own in SHARDERS if own.module_type is type(child)), None):
            tables = sharder.shardable_parameters(child)
            # FBGEMM has no CPU kernel for data-parallel sequences.
            own = "table_wise" if (sharding, name) == ("data_parallel", "sequences") else sharding
            if own != "data_parallel":
                _apply_optimizer_in_backward(fused[0], list(tables.values()), dict(fused[1]))
            places = {table: SHARDINGS[own](index) for index, table in enumerate(tables)}
            plans[name] = sharding_plan.construct_module_sharding_plan(
                child, places, sharder, local_size=2, world_size=2, device_type="cpu"
            )
    model = DistributedModelParallel(model, device=CPU, plan=ShardingPlan(plans), sharders=SHARDERS)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda own: torch.optim.AdamW(own, 0.05))
    return model, CombinedOptimizer([model.fused_optimizer, adam])


def assert_served(model, batch, folder):
    served = embserve.load(folder)
    for rows, longest in (5, 11), (2, 0), (33, 2):
        args = batch(rows, longest, seed=rows)
        found, expected = served.infer(request_of(*args)), scores_of(model.module, *args)
        # Each rank has batch norm statistics of its own, and the first rank's are served.
        if dist.get_rank() == 0:
            assert_same(found, expected)


def follows_training(kind, sharding, folder, **options):
    model, optimizer = sharded(kind(META), sharding, **options)
    rank = dist.get_rank()
    train_step(model, kind.batch(8, seed=rank), optimizer)
    assert embserve.save(model, folder, kind.batch(seed=rank)) == folder / "1"
    assert_served(model, kind.batch, folder)
    publisher = embserve.Publisher(model, folder)
    for number in 1, 2, 3:
        for step in range(number):
            train_step(model, kind.batch(6, seed=100 * number + 10 * step + rank), optimizer)
        assert publisher.push() == number
        assert_served(model, kind.batch, folder)
    train_step(model, kind.batch(6, seed=7 + rank), optimizer)
    assert embserve.Publisher(model, folder).push() == 4
    assert_served(model, kind.batch, folder)


def saved_before_the_first_step(folder):
    model, optimizer = sharded(Ads(META), "mixed")
    embserve.save(model.module, folder, Ads.batch(), dtype="int8")
    publisher = embserve.Publisher(model.module, folder)
    train_step(model, Ads.batch(seed=dist.get_rank()), optimizer)
    publisher.push()
    args = Ads.batch(9)
    found, wanted = embserve.load(folder).infer(request_of(*args)), scores_of(model.module, *args)
    assert dist.get_rank() or 0 < (found["click"] - wanted[0]).abs().max() < 0.01


def one_ranks_error_is_everyones(folder):
    model, optimizer = sharded(Ads(META), "row_wise")
    state = model.state_dict()["pooled.embedding_bags.t_ad.weight"]
    rows = state.local_shards()[0].tensor
    kept = rows[3].clone()
    rows[3] = torch.nan if dist.get_rank() else kept
    with pytest.raises(embserve.ModelError, match=r"t_ad.*row 28 holds a NaN"):
        embserve.save(model, folder, Ads.batch())
    dist.barrier()
    assert not folder.exists()
    rows[3] = kept
    with pytest.raises(embserve.ModelError, match="no feature 'nothing'"):
        embserve.save(model, folder, Ads.batch(), spec={"features": [{"name": "nothing"}]})
    embserve.save(model, folder, Ads.batch())
    publisher = embserve.Publisher(model, folder)
    train_step(model, Ads.batch(seed=dist.get_rank()), optimizer)
    rows[3] = torch.inf if dist.get_rank() else kept
    with pytest.raises(embserve.ModelError, match="row 28 of table 't_ad' holds a NaN or an inf"):
        publisher.push()
    rows[3] = kept
    assert publisher.push() == 1
    assert_served(model, Ads.batch, folder)


class Large(nn.Module):
    ROWS = 1 << 22

    def __init__(self, device):
        super().__init__()
        tables = [bag_table("t", ["a"], rows=self.ROWS)]
        self.pooled, self.top = (
            torchrec.EmbeddingBagCollection(tables, device=device),
            nn.Linear(DIM, 1),
        )

    def forward(self, sparse):
        return self.top(self.pooled(sparse).wait().values())

    @classmethod
    def batch(cls, rows=4, longest=3, seed=0):
        return (bags(["a"], rows, longest, ids=cls.ROWS, seed=seed),)


def no_rank_holds_a_table(sharding, folder):
    model, optimizer = sharded(Large(META), sharding)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak of resident memory.
    before = peak_bytes()
    embserve.save(model, folder, Large.batch())
    publisher = embserve.Publisher(model, folder)
    assert peak_bytes() - before < Large.ROWS * DIM * 4 // 2

    train_step(model, Large.batch(64, seed=dist.get_rank()), optimizer)
    hashed, digests_of = [], changed_rows.digests_of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(changed_rows, "digests_of", lambda t: hashed.append(len(t)) or digests_of(t))
        publisher.push()
    assert sum(hashed) < 400
    assert_served(model, Large.batch, folder)

    for shard in model.state_dict()["pooled.embedding_bags.t.weight"].local_shards():
        shard.tensor[::8] += 1
    publisher.push()
    assert list(folder.glob("1/updates/segments-*/*.safetensors"))
    assert_served(model, Large.batch, folder)


def peak_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


FUSED = {
    "adagrad": (torch.optim.Adagrad, {"lr": 0.3}),
    "row_wise_adagrad": (RowWiseAdagrad, {"lr": 0.3, "weight_decay": 0.1}),
}
SCENARIOS = {
    **{name: partial(follows_training, Ads, name) for name in SHARDINGS},
    **{name: partial(follows_training, Ads, "mixed", fused=own) for name, own in FUSED.items()},
    **{
        f"position_weights_{name}": partial(follows_training, PositionWeighted, name)
        for name in ("table_wise", "row_wise", "column_wise")
    },
    "managed": partial(follows_training, Managed, "row_wise"),
    "saved_before_the_first_step": saved_before_the_first_step,
    "one_ranks_error_is_everyones": one_ranks_error_is_everyones,
    "large_row_wise": partial(no_rank_holds_a_table, "row_wise"),
    "large_column_wise": partial(no_rank_holds_a_table, "column_wise"),
}


def main(rank, folder, *names):
    folder = Path(folder)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", world_size=2, rank=int(rank))
    torch.set_num_threads(1)
    scanner._SWEEP_BYTES = 0  # The sweep would make up for rows that the tracking misses.
    for name in names or SCENARIOS:
        torch.manual_seed(int(rank))
        SCENARIOS[name](folder=folder / name)
        (folder / f"{name}.{rank}.passed").touch()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
