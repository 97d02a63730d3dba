"""TorchRec models as teams write them, and random batches for them."""

import torch
import torchrec
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.modules.regroup import KTRegroupAsDict

ROWS, DIM = 50, 16
CPU = torch.device("cpu")


def bag_table(name, keys, pooling="SUM", rows=ROWS, **options):
    return torchrec.EmbeddingBagConfig(
        rows, DIM, name, feature_names=keys, pooling=torchrec.PoolingType[pooling], **options
    )


def sequence_table(name, keys, rows=ROWS):
    return torchrec.EmbeddingConfig(rows, DIM, name, feature_names=keys)


def bags(keys, rows=4, longest=3, weighted=False, ids=ROWS, seed=0, fixed=None):
    """Returns a KeyedJaggedTensor. `fixed` maps some keys to the length of all their bags."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(longest + 1, (len(keys), rows), generator=random, dtype=torch.int32)
    for key, length in (fixed or {}).items():
        lengths[keys.index(key)] = lengths[keys.index(length)] if length in keys else length
    count = int(lengths.sum())
    return KeyedJaggedTensor(
        keys,
        torch.randint(ids, (count,), generator=random),
        torch.rand(count, generator=random) if weighted else None,
        lengths.flatten(),
    )


def request_of(*args, **tensors):
    """Turns KeyedJaggedTensors and named tensors into a request. An unnamed tensor is `dense`."""
    request = {}
    for own in args:
        tensors |= {"dense": own} if torch.is_tensor(own) else own.to_dict()
    for name, own in tensors.items():
        if not isinstance(own, JaggedTensor):
            request[name] = own
            continue
        request |= {name: own.values(), f"{name}.lengths": own.lengths()}
        if own.weights_or_none() is not None:
            request[f"{name}.weights"] = own.weights()
    return request


def scores_of(model, *args):
    """Returns the model's outputs in eval mode, in order."""
    training = model.training
    with torch.no_grad():
        result = model.eval()(*args)
    model.train(training)
    return [result] if torch.is_tensor(result) else list(result.values())


def assert_same(served, expected):
    for found, wanted in zip(served.values(), expected, strict=True):
        found = torch.as_tensor(found).float().reshape(wanted.shape)
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)


class Ads(nn.Module):
    """Pooled features, a history under attention, batch norm and two heads."""

    def __init__(self, device=CPU, rows=ROWS):
        super().__init__()
        self.pooled = torchrec.EmbeddingBagCollection(
            [
                bag_table("t_user", ["user"], rows=rows),
                bag_table("t_tag", ["tags", "topics"], "MEAN", rows),
                bag_table("t_ad", ["ad"], rows=rows),
            ],
            device=device,
        )
        self.sequences = torchrec.EmbeddingCollection(
            [sequence_table("t_item", ["history"], rows)], device=device
        )
        self.norm = nn.BatchNorm1d(3)
        self.trunk = nn.Sequential(nn.Linear(3 + 5 * DIM, 24), nn.ReLU(), nn.Dropout(0.1))
        self.click, self.buy = nn.Linear(24, 1), nn.Linear(24, 1)

    def forward(self, dense, sparse):
        pooled, history = self.pooled(sparse), self.sequences(sparse)["history"]
        items = history.to_padded_dense(8)
        is_real = torch.arange(8) < history.lengths().unsqueeze(1)
        scores = (items @ pooled["ad"].unsqueeze(2)).squeeze(2).masked_fill(~is_real, -1e9)
        interest = (scores.softmax(1).unsqueeze(2) * items).sum(1)
        hidden = self.trunk(torch.cat([self.norm(dense), pooled.values(), interest], 1))
        return {"click": self.click(hidden).sigmoid(), "buy": self.buy(hidden).sigmoid()}

    @staticmethod
    def batch(rows=4, longest=3, seed=0, ids=ROWS):
        keys = ["ad", "history", "topics", "user", "tags"]
        dense = torch.randn(rows, 3, generator=torch.Generator().manual_seed(seed))
        return dense, bags(keys, rows, longest, ids=ids, seed=seed)


class PositionWeighted(nn.Module):
    def __init__(self, device=CPU):
        super().__init__()
        tables = [bag_table("t_seen", ["seen"]), bag_table("t_liked", ["liked"])]
        self.sparse = FeatureProcessedEmbeddingBagCollection(
            torchrec.EmbeddingBagCollection(tables, is_weighted=True, device=device),
            PositionWeightedModuleCollection({"seen": 12, "liked": 100}),
        )
        for weights in self.sparse._feature_processors.parameters():
            nn.init.uniform_(weights)
        self.top = nn.Linear(2 * DIM, 1)

    def forward(self, sparse):
        (joined,) = KeyedTensor.regroup([self.sparse(sparse)], [["liked", "seen"]])
        return self.top(joined)

    @staticmethod
    def batch(rows=4, longest=3, seed=0):
        return (bags(["seen", "liked"], rows, longest, seed=seed),)


def managed(tables, device=CPU, **options):
    maps = {
        table.name: MCHManagedCollisionModule(
            table.num_embeddings, device, LFU_EvictionPolicy(), eviction_interval=1, **options
        )
        for table in tables
    }
    if isinstance(tables[0], torchrec.EmbeddingBagConfig):
        collection = torchrec.EmbeddingBagCollection(tables, device=device)
        wrapper = ManagedCollisionEmbeddingBagCollection
    else:
        collection = torchrec.EmbeddingCollection(tables, device=device)
        wrapper = ManagedCollisionEmbeddingCollection
    return wrapper(collection, ManagedCollisionCollection(maps, tables))


class Managed(nn.Module):
    def __init__(self, device=CPU, **options):
        super().__init__()
        tables = [bag_table("t_user", ["user", "friends"], rows=20), bag_table("t_ad", ["ad"])]
        self.pooled = managed(tables, device, **options)
        self.sequences = managed([sequence_table("t_item", ["history"], 30)], device, **options)
        self.top = nn.Linear(4 * DIM, 1)

    def forward(self, sparse):
        (pooled, _), (sequences, _) = self.pooled(sparse), self.sequences(sparse)
        history = sequences["history"].to_padded_dense(5).sum(1)
        return self.top(torch.cat([pooled["user"], pooled["friends"], pooled["ad"], history], 1))

    @staticmethod
    def batch(rows=4, longest=3, seed=0):
        sparse = bags(["ad", "user", "history", "friends"], rows, longest, ids=70, seed=seed)
        sparse.values().mul_(2**63 // 70)  # Raw ids from the whole range.
        return (sparse,)


def train_step(model, batch, *optimizers):
    result = model.train()(*batch)
    outputs = [result] if torch.is_tensor(result) else result.values()
    sum((output - 1).square().mean() for output in outputs).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


class Custom(nn.Module):
    """Pools `a` and `b`, and has sequences for `h` and `g`. `body` is the rest of its `forward`."""

    def __init__(self, body, weighted=False):
        super().__init__()
        tables = [bag_table("t_a", ["a"]), bag_table("t_b", ["b"], "SUM" if weighted else "MEAN")]
        self.ebc = torchrec.EmbeddingBagCollection(tables, weighted)
        tables = [sequence_table("t_h", ["h"]), sequence_table("t_g", ["g"])]
        self.ec = torchrec.EmbeddingCollection(tables, need_indices=True)
        self.linear, self.bag = nn.Linear(DIM, DIM), nn.EmbeddingBag(ROWS, DIM, mode="max")
        self.positions = nn.Embedding(40, DIM)
        self.regroup = KTRegroupAsDict([["b"], ["a"]], ["x", "y"])
        self.body = body

    def forward(self, kjt):
        return self.body(self, kjt)


def custom_batch(**fixed):
    weighted = fixed.pop("weighted", False)
    return lambda **sizes: (bags(["h", "a", "g", "b"], weighted=weighted, fixed=fixed, **sizes),)
