"""Networks in common styles. Each has a method that makes its arguments for any number of rows."""

from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


def mlp(*sizes):
    layers = []
    for before, after in pairwise(sizes[:-1]):
        norm = nn.BatchNorm1d(after)
        norm.running_mean.normal_()
        layers += [nn.Linear(before, after), norm, nn.ReLU(), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]))


class WideAndDeep(nn.Module):
    """In torchfm's style: one wide table with field offsets. It also crosses two fields."""

    FIELDS = (10, 20, 5)

    def __init__(self):
        super().__init__()
        self.offsets = (0, 10, 30)
        self.wide, self.deep = nn.Embedding(35, 1), nn.Embedding(35, 4)
        self.crossed, self.age = nn.Embedding(97, 1), nn.Embedding(4, 4)
        self.edges = nn.Buffer(torch.tensor([-1.0, 0.0, 1.0]))
        self.mlp = mlp(16, 8, 1)

    def forward(self, x, age):
        ids = x + x.new_tensor(self.offsets).unsqueeze(0)
        wide = self.wide(ids).sum(dim=1) + self.crossed((x[:, 0] * 31 + x[:, 1]) % 97)
        vectors = [self.deep(ids).view(-1, 12), self.age(torch.bucketize(age, self.edges))]
        return torch.sigmoid(wide + self.mlp(torch.cat(vectors, dim=1))).squeeze(1)

    def arguments(self, rows):
        x = torch.stack([torch.randint(size, (rows,)) for size in self.FIELDS], dim=1)
        return {"x": x, "age": torch.randn(rows)}


class PackedDeepFm(nn.Module):
    """In DeepCTR's style: one float matrix holds ids, a padded sequence and dense values."""

    def __init__(self):
        super().__init__()
        self.index = {"user": (0, 1), "item": (1, 2), "genres": (2, 5), "price": (5, 7)}
        sizes = {"user": 40, "item": 60, "genres": 9}
        self.embedding_dict = nn.ModuleDict({n: nn.Embedding(s, 4) for n, s in sizes.items()})
        self.dnn = mlp(14, 8, 1)

    def forward(self, X):
        column = {name: X[:, start:stop] for name, (start, stop) in self.index.items()}
        found = {n: table(column[n].long()) for n, table in self.embedding_dict.items()}
        mask = (column["genres"].long() != 0).float().unsqueeze(2)
        genres = (found["genres"] * mask).sum(1, keepdim=True) / (mask.sum(1, keepdim=True) + 1e-8)
        fields = torch.cat([found["user"], found["item"], genres], dim=1)
        fm = 0.5 * (fields.sum(1).pow(2) - fields.pow(2).sum(1)).sum(1, keepdim=True)
        return torch.sigmoid(fm + self.dnn(torch.cat([fields.flatten(1), column["price"]], -1)))

    def arguments(self, rows):
        ids = [torch.randint(size, (rows, n)) for size, n in [(40, 1), (60, 1), (9, 3)]]
        return {"X": torch.cat([*ids, torch.randn(rows, 2)], dim=1)}


class TwoTower(nn.Module):
    """A tied table, bags by their lengths, weights for each id, and ids from a mapping."""

    def __init__(self):
        super().__init__()
        self.user, self.item, self.category = (nn.Embedding(n, 6) for n in (30, 50, 7))
        self.seen = nn.EmbeddingBag(50, 6, mode="sum")
        self.seen.weight = self.item.weight
        self.category_of = nn.Buffer(torch.randint(7, (50,)))
        self.query, self.candidate = mlp(12, 8, 4), mlp(12, 8, 4)

    def forward(self, user, seen, seen_lengths, seen_weights, item):
        history = self.seen(seen, seen_lengths.cumsum(0) - seen_lengths, seen_weights)
        query = functional.normalize(self.query(torch.cat([self.user(user), history], 1)))
        described = torch.cat([self.item(item), self.category(self.category_of[item])], 1)
        return functional.cosine_similarity(query, self.candidate(described)) / 0.2, query

    def arguments(self, rows):
        lengths = (torch.arange(rows) + 2) % 4
        return {
            "user": torch.randint(30, (rows,)),
            "seen": torch.randint(50, (int(lengths.sum()),)),
            "seen_lengths": lengths,
            "seen_weights": torch.rand(int(lengths.sum())),
            "item": torch.randint(50, (rows,)),
        }


class Din(nn.Module):
    """In FuxiCTR's style: a dict in, and a dict out. The padding row was trained, and is not 0."""

    def __init__(self):
        super().__init__()
        self.item = nn.Embedding(50, 4, padding_idx=0)
        nn.init.normal_(self.item.weight)
        self.attention = nn.Sequential(nn.Linear(16, 8), nn.PReLU(), nn.Linear(8, 1))
        self.head = mlp(12, 8, 1)

    def forward(self, inputs):
        target, history = self.item(inputs["itemId"]), self.item(inputs["histItems"])
        query = target.unsqueeze(1).expand(-1, history.size(1), -1)
        joined = torch.cat([query, history, query - history, query * history], dim=-1)
        scores = self.attention(joined.view(-1, 16)).view(-1, history.size(1))
        weights = scores.masked_fill(inputs["histItems"] == 0, float("-inf")).softmax(dim=-1)
        interest = torch.bmm(weights.unsqueeze(1), history).squeeze(1)
        return {"y_pred": self.head(torch.cat([target, interest, history.mean(1)], 1)).squeeze()}

    def arguments(self, rows, length=5):
        history = torch.randint(1, 50, (rows, length))
        history[:, 1:] *= torch.arange(1, length) < torch.randint(length, (rows, 1))
        return {"inputs": {"itemId": torch.randint(50, (rows,)), "histItems": history}}


class Mmoe(nn.Module):
    """Two tasks over shared experts, with a table for each column of a matrix."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, 4) for size in (11, 13, 17))
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(14, 6), nn.ReLU()) for _ in range(2))
        self.gates = nn.ModuleList(nn.Linear(14, 2, bias=False) for _ in range(2))
        self.towers = nn.ModuleList(nn.Linear(6, 1) for _ in range(2))

    def forward(self, dense, fields):
        vectors = [t(fields[:, i] % t.num_embeddings) for i, t in enumerate(self.tables)]
        x = torch.cat([*vectors, dense], dim=1)
        experts = torch.stack([expert(x) for expert in self.experts], dim=1)
        return [
            tower(torch.einsum("be,bed->bd", gate(x).softmax(1), experts)).sigmoid()
            for gate, tower in zip(self.gates, self.towers, strict=True)
        ]

    def arguments(self, rows):
        return {"dense": torch.randn(rows, 2), "fields": torch.randint(1000, (rows, 3))}


class SelfAttentive(nn.Module):
    """A transformer whose batch axis is second, and whose longest sequence is its example's."""

    def __init__(self):
        super().__init__()
        self.item, self.position = nn.Embedding(50, 8), nn.Embedding(4, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16)

    def forward(self, history, target):
        places = torch.arange(history.size(1), device=history.device)
        encoded = self.encoder(self.item(history.t()) + self.position(places)[:, None])
        candidates = self.item(target.view(-1)).view(-1, 3, 8)
        return (candidates * encoded[-1, :, None]).sum(-1)

    def arguments(self, rows):
        return {"history": torch.randint(50, (rows, 4)), "target": torch.randint(50, (rows, 3))}


class Keyed(nn.Module):
    """Takes a KeyedJaggedTensor's values and lengths apart, as TorchRec's export does."""

    def __init__(self):
        super().__init__()
        self.embedding_bags = nn.ModuleDict(
            {
                name: nn.EmbeddingBag(20, 4, mode=mode, include_last_offset=True)
                for name, mode in [("t_item", "mean"), ("t_user", "sum")]
            }
        )
        self.top = nn.Linear(14, 1)

    def forward(self, dense, values, lengths):
        lengths = lengths.view(3, -1)
        ids = values.split(lengths.sum(1).tolist())
        offsets = torch.cat([lengths.new_zeros(3, 1), lengths.cumsum(1)], dim=1).unbind()
        order = [(2, "t_item"), (0, "t_user"), (1, "t_item")]
        pooled = [self.embedding_bags[table](ids[i], offsets[i]) for i, table in order]
        return self.top(torch.cat([dense, *pooled], dim=1))

    def arguments(self, rows):
        lengths = (torch.arange(3 * rows) + 1) % 4
        values = torch.randint(20, (int(lengths.sum()),))
        return {"dense": torch.randn(rows, 2), "values": values, "lengths": lengths}
