"""Builds small models for tests. Unless a model is stored, this needs only torch and NumPy."""

import torch
from torch import nn

from embserve.convert.converted import Converted
from embserve.convert.export.cut import Cut
from embserve.convert.export.lowering import export
from embserve.limits import Limits
from embserve.model.manifest import Feature, Input, Manifest, Output, TableInfo
from embserve.model.parts import Parts
from embserve.runtime.build import Compute, build_engine
from embserve.runtime.runners.placement import choose_device
from embserve.tables.memory import build_tables
from embserve.tables.rows import encode_rows

# A table in which every value of row i is 10 * (i + 1).
T = torch.tensor([10.0, 20, 30, 40])[:, None].expand(4, 2).contiguous()


def bare_tables(weights, features, dtypes=None):
    """Returns a model with no dense stage.

    `features` maps each feature's name to its table, its pooling, and optionally more settings.
    """
    inputs, specs, outputs = [], [], []
    for name, (table, pooling, *more) in features.items():
        settings = dict(*more)
        weighted, pooled = settings.pop("weighted", False), pooling != "none"
        raw = settings.pop("raw", None)
        inputs.append(Input(name, "bag" if pooled else "tensor", weighted=weighted, raw=raw))
        sources = name, f"{name}.weights" if weighted else None, name if pooled else None
        specs.append(Feature(name, table, pooling, *sources, **settings))
        outputs.append(Output(name, shape=(weights[table].shape[1],) if pooled else None))
    tables = [
        TableInfo(name, *w.shape, (dtypes or {}).get(name, "fp32")) for name, w in weights.items()
    ]
    manifest = Manifest(
        inputs=tuple(inputs), features=tuple(specs), tables=tuple(tables), outputs=tuple(outputs)
    )
    return Converted(manifest, None, weights)


def cut(module, *example):
    return Cut(export(module, example)).converted()


def parts_of(model):
    infos = model.manifest.tables
    tables = build_tables([model.weights[t.name] for t in infos], [t.dtype for t in infos])
    return Parts(
        model.manifest, {t.name: table for t, table in zip(infos, tables, strict=True)}, model.graph
    )


def engine_of(model, device="cpu", on_host=(), limits=None, **compute):
    on_gpu = frozenset(model.weights) - set(on_host) if device == "cuda" else frozenset()
    on = Compute(choose_device(device), **compute)
    return build_engine(parts_of(model), "test", "1", on, limits or Limits(), on_gpu)


def run_together(engine, requests):
    """Queues every request before any runs. Returns the calls, and the size of each batch."""
    queue, calls = (
        engine.executor.new_queue(),
        [engine.decoder.accept(inputs) for inputs in requests],
    )
    assert all(queue.push(call, ticket) for ticket, call in enumerate(calls))
    sizes, ended = [], []
    while batch := queue.take():
        sizes.append(batch.rows)
        ended += engine.executor.run(batch)
    assert sorted(ended) == list(range(len(calls)))
    return calls, sizes


def store(model, path):
    from embserve.storage.table_file import write_tables
    from embserve.storage.version_folder import write_version

    (path / "1").mkdir(parents=True)
    tables = model.manifest.tables
    write_tables(path / "1", tables, lambda t: encode_rows(model.weights[t.name], t.dtype))
    write_version(path / "1", model.manifest, model.graph)
    return path


class Ranker(nn.Module):
    """A DLRM written in plain PyTorch, as a user might write one."""

    def __init__(self, dim=8, hidden=40):
        super().__init__()
        torch.manual_seed(0)
        self.user, self.item = nn.Embedding(50, dim), nn.Embedding(70, dim)
        self.tags = nn.EmbeddingBag(30, dim, mode="mean")
        self.bottom = nn.Sequential(nn.Linear(3, 19), nn.ReLU(), nn.Linear(19, dim), nn.ReLU())
        self.top = nn.Sequential(nn.Linear(dim + 6, hidden), nn.ReLU(), nn.Linear(hidden, 1))

    def forward(self, dense, user, item, tags):
        x = self.bottom(dense)
        parts = [x, self.user(user), self.item(item), self.tags(tags)]
        vectors = torch.cat(parts, dim=1).view(x.shape[0], 4, -1)
        i, j = torch.tril_indices(4, 4, offset=-1)
        logit = self.top(
            torch.cat([x, torch.bmm(vectors, vectors.transpose(1, 2))[:, i, j]], dim=1)
        )
        return {"probability": logit.sigmoid(), "logit": logit}

    @staticmethod
    def inputs(rows, tags=3):
        return {
            "dense": torch.randn(rows, 3),
            "user": torch.randint(50, (rows,)),
            "item": torch.randint(70, (rows,)),
            "tags": torch.randint(30, (rows, tags)),
        }


class Attender(nn.Module):
    """Attention over a history of any length, with a tied table, a mask and computed ids."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.bucket = nn.Embedding(70, 8), nn.Embedding(11, 4)
        self.head = nn.Sequential(
            nn.Linear(20, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Linear(12, 1)
        )
        self.head[1].running_mean.normal_()
        self.head[1].running_var.uniform_(0.5, 2)
        self.eval()

    def forward(self, item, history):
        query, keys = self.item(item), self.item(history)
        scores = (keys * query[:, None]).sum(-1).masked_fill(history == 0, -torch.inf)
        interest = (scores.softmax(-1)[..., None] * keys).sum(1)
        return self.head(torch.cat([query, interest, self.bucket(item % 11)], dim=1)).squeeze()

    @staticmethod
    def inputs(rows, length=4):
        history = torch.randint(1, 70, (rows, length))
        history[:, 1:][torch.rand(rows, length - 1) < 0.3] = 0
        return {"item": torch.randint(70, (rows,)), "history": history}


def converted(kind, **sizes):
    module = kind(**sizes)
    return module.requires_grad_(False), cut(module, *kind.inputs(5).values())
