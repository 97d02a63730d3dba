"""Runs the recipes of docs/libraries.md, and compares the saved models with the libraries' own."""

import shutil

import numpy as np
import pytest
import torch

import embserve
from tests.helpers.reference import assert_close
from tests.helpers.server import Server
from tests.libraries import specimen, table
from tests.test_docs import blocks_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning:recbole", "ignore:__array_wrap__"),
    pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad"),
]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def recipe(library):
    return [block.code for block in blocks_of("libraries.md") if block.heading == library]


def built(library, name):
    return specimen.built(table.builders(library)[name])


def test_torch_rechub():
    din = built("torch-rechub", "DIN")
    from torch_rechub.utils.data import DataGenerator

    data = {name: column.numpy() for name, column in din.draw(20).items()}
    loader, _, _ = DataGenerator(data, np.zeros(20)).generate_dataloader(
        data, np.zeros(20), data, np.zeros(20), batch_size=8, num_workers=0
    )
    (code,) = recipe("torch-rechub")
    exec(code, {"model": din.module, "loader": loader})
    request = din.draw(5)
    assert_close(embserve.load("models/rechub").infer(request)["output_0"], din.module(request))


def test_deepctr_torch():
    deepfm = built("DeepCTR-Torch", "DeepFM")
    data = {name: column.numpy() for name, column in deepfm.draw(20).items()}
    (code,) = recipe("DeepCTR-Torch")
    exec(code, {"model": deepfm.module, "data": data})
    served = embserve.load("models/deepctr").infer(data)["output_0"]
    assert_close(served, deepfm.module.predict(dict(data)))


def test_fuxictr():
    deepfm, din = built("FuxiCTR", "DeepFM"), built("FuxiCTR", "DIN")
    deepfm.module.feature_map.labels = ["click"]
    (code,) = recipe("FuxiCTR")
    names = {"model": deepfm.module, "batch": deepfm.draw(8) | {"click": torch.ones(8)}}
    exec(code, names)
    request = deepfm.draw(5)
    served = embserve.load("models/fuxictr").infer(request)
    assert_close(served["y_pred"], deepfm.module(request)["y_pred"])

    def as_loaded(request):
        users, items, mask = din.pack(request)
        return users, {name: ids.flatten() for name, ids in items.items()}, mask

    shutil.rmtree("models")
    exec(code, names | {"model": din.module, "batch": as_loaded(din.draw(8))})
    request = din.draw(5)
    served = embserve.load("models/fuxictr").infer(request)
    assert_close(served["y_pred"], din.module(as_loaded(request))["y_pred"])


def train_sasrec(scratch):
    from recbole.data import create_dataset, data_preparation
    from recbole.trainer import Trainer

    from tests.libraries.recbole_models import NO_NEGATIVES, configure

    settings = {"epochs": 8, "train_batch_size": 32, "learning_rate": 0.01}
    config = configure("SASRec", scratch, **settings, **NO_NEGATIVES)
    torch.manual_seed(0)
    dataset = create_dataset(config)
    train_data, _, test_data = data_preparation(config, dataset)
    model = config.model_class(config, train_data.dataset)
    trainer = Trainer(config, model)
    trainer.fit(train_data, saved=False, verbose=False)
    trainer.tensorboard.close()
    return {"model": model, "dataset": dataset, "test_data": test_data}


def test_a_sasrec_that_recbole_trained_is_served_with_its_scores(tmp_path):
    names = train_sasrec(tmp_path)
    for code in recipe("RecBole"):
        exec(code, names)
    # In the dataset, each item follows the one before it. An untrained model wouldn't know that.
    assert names["scores"][0] > names["scores"][1] + 1

    assert names["best"][0]["item"] == "i6"

    model, dataset = names["model"].eval(), names["dataset"]
    # The training rows have histories of every length, while the test rows' are all full.
    rows = dataset[torch.randperm(len(dataset))[:40]]
    lengths = rows["item_length"].tolist()
    assert min(lengths) < model.max_seq_length == max(lengths)
    histories = [
        {"item_id_list": dataset.id2token("item_id", ids[:length]).tolist(), "item_length": length}
        for ids, length in zip(rows["item_id_list"], lengths, strict=True)
    ]
    candidates = [{"item_id": token} for token in dataset.id2token("item_id", rows["item_id"])]
    pairs = [history | candidate for history, candidate in zip(histories, candidates, strict=True)]
    catalog = model.full_sort_predict(rows)

    with Server("models") as server:

        def served(name, **request):
            reply = server.predict(name, request)
            assert reply.status == 200, reply.body
            return reply.json()["predictions"]

        assert_close(served("ranker", instances=pairs), model.predict(rows))
        assert_close(served("next", instances=histories), catalog)
        found = server.recommend("next", {"context": histories[0], "top_k": 3}).json()["items"]
        best = catalog[0, 1:].topk(3).indices + 1
        assert [own["item"] for own in found] == dataset.id2token("item_id", best).tolist()
        ranked = served("ranker", context=histories[0], instances=candidates)
        assert_close(ranked, catalog[0, rows["item_id"]])
