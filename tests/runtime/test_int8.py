"""Loads models in int8: which layers it takes, its bound on the drift, and pushes."""

import json
import logging

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError, Publisher
from embserve.runtime import int8
from embserve.runtime.build import Compute
from embserve.runtime.loader import Loader
from tests.helpers.models import cut, store


class Priced(nn.Module):
    """Its layer `priced` reads a raw price beside an embedding, and `head` is too small to gain."""

    def __init__(self, price=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.item, self.priced = nn.Embedding(50, 63), nn.Linear(64, 64)
        self.hidden, self.head = nn.Linear(64, 48), nn.Linear(48, 8)
        self.priced.weight.data[:, 0] /= price
        self.example = {"item": torch.randint(50, (12,)), "price": price * (1 + torch.rand(12, 1))}

    def forward(self, item, price):
        first = self.priced(torch.cat([price, self.item(item)], dim=1))
        return self.head(self.hidden(first.relu()).relu())

    def saved(self, folder):
        embserve.save(self, folder, self.example)
        return folder


@pytest.fixture(autouse=True)
def informed(caplog):
    caplog.set_level(logging.INFO, "embserve.model")


def report_in(caplog):
    return [record for record in caplog.records if hasattr(record, "drift")][-1]


def opened(folder):
    return Loader(Compute(dense_dtype="int8")).open(folder / "1", "m")


def layers_run(engine, inputs):
    """Returns how often a layer ran in each dtype."""
    call, counts = engine.decoder.accept(inputs), {}
    engine.run_here(call)
    for kernel in json.loads(call.trace())["kernels"]:
        if kernel["op"].startswith("linear"):
            dtype = kernel.get("rows", "fp32")
            counts[dtype] = counts.get(dtype, 0) + kernel["calls"]
    return counts


def error_of(answer, module):
    (found,), expected = answer.values(), module(**module.example).detach()
    return float((found - expected).norm() / expected.norm())


def test_a_load_reports_the_drift_and_a_trace_the_layers(tmp_path, caplog):
    module = Priced()
    model = embserve.load(module.saved(tmp_path), dense_dtype="int8")
    error, report = error_of(model.infer(module.example), module), report_in(caplog)
    assert 1e-3 < error < 0.03 and error / 3 < report.drift < error * 3
    assert (report.int8_layers, report.lossy_layers) == (2, "")
    assert f"drift by {report.drift:.2%} on its recorded cases" in report.message
    assert layers_run(opened(tmp_path).engine, module.example) == {"int8": 2, "fp32": 1}


def test_a_layer_that_loses_too_much_stays_in_fp32(tmp_path, caplog):
    module = Priced(price=1000)
    engine = opened(module.saved(tmp_path)).engine
    assert "priced" in report_in(caplog).lossy_layers and report_in(caplog).int8_layers == 1
    assert layers_run(engine, module.example) == {"int8": 1, "fp32": 2}
    assert error_of(engine.infer(module.example), module) < 0.02


def test_a_version_past_the_bound_is_refused(tmp_path, monkeypatch):
    folder = Priced().saved(tmp_path)
    monkeypatch.setattr(int8, "MOST_DRIFT", 0.001)
    with pytest.raises(ModelError, match=r"drift by [\d.]+% on its recorded cases.*--dense-dtype"):
        embserve.load(folder, dense_dtype="int8")


def test_without_recorded_cases_a_made_up_batch_is_measured(tmp_path, caplog):
    module = Priced()
    engine = opened(store(cut(module, *module.example.values()), tmp_path)).engine
    assert "on a made-up batch" in report_in(caplog).message and report_in(caplog).drift > 1e-3
    assert layers_run(engine, module.example)["int8"] == 2


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.mix = nn.Embedding(90, 64), nn.Linear(64, 64)

    def forward(self, history):
        return self.mix(self.items(history).sum(1)) @ self.items.weight.T


def test_a_recommendations_query_runs_in_int8_before_and_after_a_push(tmp_path):
    module, history = Scorer(), torch.tensor([[3, 5, 8], [1, 2, 9]])
    embserve.save(module, tmp_path, {"history": history})
    served, publisher = opened(tmp_path), Publisher(module, tmp_path)
    model = embserve.Model(served.engine, recommender=served.recommender)
    for _ in range(2):
        (best,) = model.recommend({"history": history[0].tolist()}, top_k=1)
        assert 1e-5 < abs(best["score"] / module(history)[0].max().item() - 1) < 0.03
        module.mix.weight.data *= -2
        publisher.push()
        served.updater.catch_up()


def test_pushed_weights_run_in_int8_unless_they_drift_too_far(tmp_path, caplog):
    module = Priced()
    served, publisher = opened(module.saved(tmp_path)), Publisher(module, tmp_path)

    @torch.no_grad()
    def push(factor):
        """Makes one hidden unit `factor` times larger, which leaves the others fewer codes."""
        module.priced.weight[0] *= factor
        module.priced.bias[0] *= factor
        module.hidden.weight[:, 0] /= factor
        module.hidden.weight[:, 1:] *= -1
        module.item.weight += 0.1
        publisher.push()
        served.updater.catch_up()
        answer = served.engine.infer(module.example)
        assert error_of(answer, module) < 0.03
        # A replica that starts now gives the same answers as the one that took every push.
        assert torch.equal(
            *answer.values(), *opened(tmp_path).engine.infer(module.example).values()
        )
        return layers_run(served.engine, module.example)

    assert push(1) == {"int8": 2, "fp32": 1} and "pushed weights" not in caplog.text
    assert push(1000) == {"fp32": 3} and "the pushed weights run in fp32" in caplog.text
    assert push(0.001) == {"int8": 2, "fp32": 1}
