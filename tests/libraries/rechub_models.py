"""Small models from torch-rechub's classes."""

import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import generative, matching, multi_task, ranking
from torch_rechub.models.matching import dssm_senet

from tests.libraries.specimen import DIM, HISTORY, ROWS, Specimen, history, ids

USER = "user", "city", "device", "age", "history", "seq"
MLP, TOWER = {"dims": [32, 16]}, {"dims": [32, DIM]}
TASKS, TOWERS = ["classification"] * 2, [{"dims": [8]}] * 2


def sparse(*names, rows=ROWS, dim=DIM):
    return [SparseFeature(name, rows, dim) for name in names]


def sequence(name, pooling="concat", table="item"):
    return [SequenceFeature(name, ROWS, DIM, pooling, shared_with=table, padding_idx=0)]


def users():
    return sparse("user", "city", "device")


def items():
    return sparse("item", "brand", "shop")


def fields(**sizes):
    return sparse("user", "city", "device", "item", "brand", "shop", **sizes)


def numbers():
    return [DenseFeature("age"), DenseFeature("price")]


def mixed():
    return fields() + sequence("history", "mean") + numbers()


def column(name, rows):
    if name in ("history", "seq", "pos", "neg"):
        return history(rows)
    if name == "negatives":
        return ids(rows, 3)
    return torch.rand(rows) if name in ("age", "price") else ids(rows)


def features_of(module):
    """Returns the names of the features that the module keeps, alone or in lists."""
    kept = [v if isinstance(v, list) else [v] for v in vars(module).values()]
    kinds = DenseFeature, SequenceFeature, SparseFeature
    return list(dict.fromkeys(f.name for group in kept for f in group if isinstance(f, kinds)))


def specimen(module, names=None):
    names = names or features_of(module)
    return Specimen(module, lambda rows: {name: column(name, rows) for name in names}, USER)


def user_tower(module, names=("user", "city", "device", "history")):
    """These models score sampled negatives in training, and are served as their user tower."""
    module.mode = "user"
    return specimen(module, names)


def of_tokens(module):
    return Specimen(module, lambda rows: {"x": history(rows)}, (), lambda request: request["x"])


def attending(kind, **more):
    others = users() + sparse("brand", "shop")
    return specimen(kind(others, sequence("history"), sparse("item"), MLP, **more))


def dien():
    histories = sequence("history"), sequence("neg")
    return specimen(ranking.DIEN(users(), *histories, sparse("item"), MLP))


def field_aware(kind, *more):
    return specimen(kind(fields(dim=1), fields(rows=ROWS * 6), DIM, *more, MLP))


def interests(kind, *more):
    groups = users(), sequence("history"), sparse("item"), sequence("negatives")
    return user_tower(kind(*groups, *more))


def session(kind, *more):
    (feature,) = sequence("history", table=None)
    return specimen(kind(feature, *more, item_feature=SparseFeature("item", ROWS, DIM)))


def pooled_users():
    return users() + sequence("history", "mean")


def facebook_dssm():
    negative = SparseFeature("negative", ROWS, DIM, shared_with="item")
    return specimen(matching.FaceBookDSSM(pooled_users(), sparse("item"), [negative], TOWER, TOWER))


def sasrec():
    features = sequence("seq", table=None) + sequence("pos", table="seq")
    features += sequence("neg", table="seq")
    return user_tower(matching.SASRec(features, HISTORY), ["seq"])


def sine():
    module = matching.SINE(["history"], ["item"], ["negatives"], ROWS, DIM, 32, 10, 2, HISTORY)
    return user_tower(module, ["history"])


MODELS = {
    "AFM": lambda: specimen(ranking.AFM(fields(), DIM, t=8)),
    "AutoInt": lambda: specimen(ranking.AutoInt(fields(), numbers(), mlp_params=MLP)),
    "BST": lambda: attending(ranking.BST, nhead=2, max_seq_len=HISTORY + 1),
    "DCN": lambda: specimen(ranking.DCN(mixed(), 3, MLP)),
    "DCNv2": lambda: specimen(ranking.DCNv2(mixed(), 2, MLP, low_rank=8, num_experts=2)),
    "DeepFFM": lambda: field_aware(ranking.DeepFFM),
    "DeepFM": lambda: specimen(ranking.DeepFM(mixed(), fields(), MLP)),
    "DIEN": dien,
    "DIN": lambda: attending(ranking.DIN, attention_mlp_params={"dims": [16, 8]}),
    "EDCN": lambda: specimen(ranking.EDCN(fields(), 2, dict(MLP))),
    "FatDeepFFM": lambda: field_aware(ranking.FatDeepFFM, 2),
    "FiBiNet": lambda: specimen(ranking.FiBiNet(fields(), MLP)),
    "WideDeep": lambda: specimen(ranking.WideDeep(numbers(), fields(), MLP)),
    "AITM": lambda: specimen(multi_task.AITM(mixed(), 2, MLP, TOWERS)),
    "ESMM": lambda: specimen(multi_task.ESMM(users(), items(), MLP, MLP)),
    "MMOE": lambda: specimen(multi_task.MMOE(mixed(), TASKS, 3, MLP, TOWERS)),
    "PLE": lambda: specimen(multi_task.PLE(mixed(), TASKS, 2, 1, 1, MLP, TOWERS)),
    "SharedBottom": lambda: specimen(multi_task.SharedBottom(mixed(), TASKS, MLP, TOWERS)),
    "ComirecDR": lambda: interests(matching.ComirecDR, HISTORY),
    "ComirecSA": lambda: interests(matching.ComirecSA),
    "DSSM": lambda: specimen(matching.DSSM(pooled_users(), items(), TOWER, TOWER)),
    "DSSM-SENet": lambda: specimen(dssm_senet.DSSM(users(), items(), TOWER, TOWER)),
    "FaceBookDSSM": facebook_dssm,
    "GRU4Rec": lambda: interests(matching.GRU4Rec, TOWER),
    "MIND": lambda: interests(matching.MIND, HISTORY),
    "NARM": lambda: session(matching.NARM, 16, 0.1, 0.1),
    "SASRec": sasrec,
    "SINE": sine,
    "STAMP": lambda: session(matching.STAMP, 0.1, 0.1),
    "YoutubeDNN": lambda: user_tower(
        matching.YoutubeDNN(pooled_users(), sparse("item"), sequence("negatives"), TOWER)
    ),
    "YoutubeSBC": lambda: user_tower(
        matching.YoutubeSBC(pooled_users(), items(), [DenseFeature("weight")], TOWER, TOWER, 4)
    ),
    "HSTU": lambda: of_tokens(generative.HSTUModel(ROWS, DIM, 2, 2, 8, 8, HISTORY)),
}
