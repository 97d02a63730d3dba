"""Small models from RecBole's classes, built by its own Config and datasets."""

import os
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from recbole.config import Config
from recbole.data import create_dataset
from recbole.data.interaction import Interaction
from scipy.sparse import dok_matrix

from tests.libraries.specimen import DIM, HISTORY, Specimen

USERS, ITEMS = 40, 60
ITEM_INPUTS = "item_id", "brand", "tags", "price"
SMALL = {
    **dict.fromkeys(["embedding_size", "hidden_size", "attention_size"], DIM),
    "inner_size": 32,
    "mlp_hidden_size": [32, 16],
    "MAX_ITEM_LIST_LENGTH": HISTORY,
}

# RecBole reads these names, which NumPy 2 has removed.
np.float_, np.complex_, np.unicode_ = np.float64, np.complex128, np.str_
# RecBole's graph models call this method, which SciPy has removed.
dok_matrix._update = lambda matrix, entries: matrix._dict.update(entries)


def write_dataset(folder):
    """Writes RecBole's atomic files. Each user walks through the items in order."""
    random = np.random.default_rng(0)
    files = {
        "user": [("user_id:token", "city:token", "age:float")],
        "item": [("item_id:token", "brand:token", "tags:token_seq", "price:float")],
        "inter": [("user_id:token", "item_id:token", "label:float", "timestamp:float")],
    }
    for item in range(ITEMS):
        tags = " ".join(f"t{tag}" for tag in random.choice(9, 1 + item % 3, replace=False))
        files["item"].append((f"i{item}", f"b{item % 7}", tags, random.random()))
    for user in range(USERS):
        files["user"].append((f"u{user}", f"c{user % 5}", random.random()))
        start = random.integers(ITEMS)
        for step in range(HISTORY + 4):
            files["inter"].append((f"u{user}", f"i{(start + step) % ITEMS}", step % 2, step))
    folder.mkdir(parents=True)
    for suffix, rows in files.items():
        text = "".join("\t".join(map(str, row)) + "\n" for row in rows)
        (folder / f"{folder.name}.{suffix}").write_text(text)


def configure(name, scratch, **settings):
    """Writes the dataset into the folder `scratch`, and returns RecBole's Config for it."""
    write_dataset(scratch / "shop")
    settings = SMALL | settings | {"data_path": str(scratch), "checkpoint_dir": str(scratch)}
    settings |= {"load_col": None, "numerical_features": ["age", "price"], "gpu_id": ""}
    # Config reads the command line, and sets CUDA_VISIBLE_DEVICES.
    with mock.patch("sys.argv", [""]), mock.patch.dict(os.environ):
        return Config(name, "shop", config_dict=settings)


def specimen(name, **settings):
    with tempfile.TemporaryDirectory() as scratch:
        config = configure(name, Path(scratch), **settings)
        training = create_dataset(config).build()[0]

    def draw(rows):
        return training[torch.randperm(len(training))[:rows]].interaction

    user = set(draw(1)) - set(ITEM_INPUTS)
    return Specimen(config.model_class(config, training), draw, user, Interaction, "predict")


def group(names, **settings):
    return {name: partial(specimen, name, **settings) for name in names.split()}


NO_NEGATIVES = {"train_neg_sample_args": None}
MODELS = {
    **group("AFM AutoInt DCN DCNV2 DeepFM DSSM EulerNet FFM FiGNN FM FNN FwFM LR NFM PNN"),
    **group("KD_DAGFM WideDeep xDeepFM"),
    **group("BERT4Rec Caser CORE GRU4Rec LightSANs NARM", **NO_NEGATIVES),
    **group("NextItNet", block_num=1, **NO_NEGATIVES),
    **group("RepeatNet SASRec SINE SRGNN STAMP", **NO_NEGATIVES),
    **group("FDSA GRU4RecF SASRecF", selected_features=["brand", "tags"], **NO_NEGATIVES),
    **group("FOSSIL HGN HRM NPE", **NO_NEGATIVES),
    **group("DIEN DIN FPMC TransRec"),
    **group("FEARec GCSAN", **NO_NEGATIVES),
    **group("BPR CDAE DGCF DMF EASE ENMF FISM LightGCN LINE MultiDAE MultiVAE NAIS NeuMF NGCF"),
    **group("SGL SimpleX"),
    **group("ConvNCF", embedding_size=64),
}
