"""Small models from DeepCTR-Torch's classes."""

import sys
from functools import partial
from types import SimpleNamespace

import torch

from tests.libraries.specimen import DIM, HISTORY, ROWS, Specimen, history, ids

# Importing the package would otherwise ask a server on the internet for its newest version.
sys.modules["deepctr_torch.utils"] = SimpleNamespace(check_version=lambda version: None)

from deepctr_torch import models  # noqa: E402
from deepctr_torch.inputs import DenseFeat, SparseFeat, VarLenSparseFeat  # noqa: E402

USER = "user", "city", "age", "hist_item", "seq_length"
HIDDEN = {"dnn_hidden_units": (32, 16)}
FIELDS = [SparseFeat(name, ROWS, DIM) for name in ("user", "city", "item", "brand", "shop")]
NUMBERS = [DenseFeat("age"), DenseFeat("price")]
PAST_ITEM = SparseFeat("hist_item", ROWS, DIM, embedding_name="item")
SINGLE = FIELDS + NUMBERS
POOLED = [*FIELDS, VarLenSparseFeat(PAST_ITEM, HISTORY), *NUMBERS]
ATTENDED = [*FIELDS, VarLenSparseFeat(PAST_ITEM, HISTORY, length_name="seq_length"), *NUMBERS]


def specimen(kind, *arguments, **options):
    """The models take one float matrix, which the spec splits into an input for each feature."""
    module = kind(*arguments, **options)
    spans = module.feature_index

    def draw(rows):
        past = history(rows)
        special = {"hist_item": past, "seq_length": (past > 0).sum(1)}
        special |= {number.name: torch.rand(rows) for number in NUMBERS}
        return {name: special.get(name, ids(rows)) for name in spans}

    def pack(request):
        return torch.column_stack([request[name].float() for name in spans])

    columns = {n: start if end == start + 1 else [start, end] for n, (start, end) in spans.items()}
    return Specimen(module, draw, USER, pack, spec={"inputs": {"X": {"columns": columns}}})


def wide_and_deep(kind, columns=POOLED, **options):
    return partial(specimen, kind, columns, columns, **options)


def two_tasks(kind, **options):
    return partial(specimen, kind, POOLED, tower_dnn_hidden_units=(16,), **options)


EXPERTS = {"expert_dnn_hidden_units": (32, 16), "gate_dnn_hidden_units": (8,)}
MODELS = {
    "AFM": wide_and_deep(models.AFM, FIELDS),
    "AFN": wide_and_deep(models.AFN, SINGLE, ltl_hidden_size=8, afn_dnn_hidden_units=(32, 16)),
    "AutoInt": wide_and_deep(models.AutoInt, SINGLE, **HIDDEN),
    "CCPM": wide_and_deep(models.CCPM, FIELDS, conv_kernel_width=(3, 2), **HIDDEN),
    "DCN": wide_and_deep(models.DCN, **HIDDEN),
    "DCNMix": wide_and_deep(models.DCNMix, low_rank=8, num_experts=2, **HIDDEN),
    "DeepFM": wide_and_deep(models.DeepFM, **HIDDEN),
    "DIEN": partial(specimen, models.DIEN, ATTENDED, ["item"], **HIDDEN),
    "DIFM": wide_and_deep(models.DIFM, **HIDDEN),
    "DIN": partial(specimen, models.DIN, ATTENDED, ["item"], **HIDDEN),
    "FiBiNET": wide_and_deep(models.FiBiNET, SINGLE, **HIDDEN),
    "IFM": wide_and_deep(models.IFM, **HIDDEN),
    "MLR": partial(specimen, models.MLR, SINGLE, region_num=2),
    "NFM": wide_and_deep(models.NFM, **HIDDEN),
    "ONN": wide_and_deep(models.ONN, SINGLE, **HIDDEN),
    "PNN": partial(specimen, models.PNN, POOLED, use_outter=True, **HIDDEN),
    "WDL": wide_and_deep(models.WDL, **HIDDEN),
    "xDeepFM": wide_and_deep(models.xDeepFM, SINGLE, cin_layer_size=(16, 8), **HIDDEN),
    "ESMM": two_tasks(models.ESMM),
    "MMOE": two_tasks(models.MMOE, **EXPERTS),
    "PLE": two_tasks(models.PLE, **EXPERTS),
    "SharedBottom": two_tasks(models.SharedBottom, bottom_dnn_hidden_units=(32, 16)),
}
