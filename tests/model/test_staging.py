"""After any call, every list must still be the caller's own memory."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from embserve import Model, RequestError, TensorList
from embserve.model.manifest import Score
from tests.helpers.models import Ranker, converted, engine_of
from tests.helpers.reference import assert_close

KINDS = {
    "as it is": lambda tensor: tensor.clone(),
    "another dtype": lambda tensor: tensor.double() if tensor.is_floating_point() else tensor.int(),
    "strided": lambda tensor: torch.stack([tensor, tensor], dim=-1)[..., 0],
    "numpy": lambda tensor: tensor.numpy().copy(),
    "numpy, reversed": lambda tensor: tensor.numpy()[::-1].copy()[::-1],
    "numpy, big-endian": lambda tensor: tensor.numpy().astype(
        ">f8" if tensor.is_floating_point() else ">i4"
    ),
    "on the GPU": lambda tensor: tensor.cuda(),
}


@pytest.fixture(scope="module")
def ranker():
    module, model = converted(Ranker)
    return module, replace(model, manifest=replace(model.manifest, score=Score("probability")))


@pytest.fixture(params=[pytest.param(k, marks=[pytest.mark.gpu] * ("GPU" in k)) for k in KINDS])
def hold(request):
    return KINDS[request.param]


def test_edits_to_the_inputs_are_seen(ranker, device, hold):
    module, model = ranker
    served, plain = Model(engine_of(model, device)), Ranker.inputs(4)
    own = {name: hold(tensor) for name, tensor in plain.items()}
    inputs = TensorList(own)
    first = served.infer(inputs)["logit"]
    kept = first.clone()
    for step, (through_caller, fails) in enumerate([(True, False), (False, False), (True, True)]):
        if fails:
            own["item"][0] = 1000
            with pytest.raises(RequestError, match="id 1000"):
                served.infer(inputs)
        for target in plain, own if through_caller else inputs:
            target["dense"][1] = 0.5 + step
            target["item"][0] = step
        assert_close(served.infer(inputs)["logit"], module(**plain)["logit"])
        assert all(inputs[name] is own[name] for name in own)
    assert torch.equal(first, kept)


@pytest.mark.parametrize("failure", [None, "in the inputs", "in the extras"])
def test_edits_to_the_extras_are_seen(ranker, device, hold, failure):
    served, inputs = Model(engine_of(ranker[1], device)), TensorList(Ranker.inputs(4))
    labels, weights = hold(torch.zeros(4)), hold(torch.ones(4))
    extras = TensorList({"label": labels, "label.weights": weights})
    served.infer(inputs, extras)
    if failure:
        spoilt = inputs["user"] if failure == "in the inputs" else labels
        spoilt[0] = -1
        with pytest.raises(RequestError):
            served.infer(inputs, extras)
        spoilt[0] = 0
    labels[:] = 1
    extras["label.weights"][:] = 3
    served.infer(inputs, extras)
    assert extras["label"] is labels
    assert extras["label.weights"] is weights
    assert served.quality.compute()["click_rate"] == 0.75


def test_refuses_what_can_not_be_staged(ranker):
    served, inputs = Model(engine_of(ranker[1])), Ranker.inputs(2)
    with pytest.raises(TypeError, match="must be a tensor or a NumPy array"):
        TensorList(user=[1, 2])
    for bad in [[1], [2, 3]], np.array(["a", "b"]), torch.ones(2, dtype=torch.complex64):
        with pytest.raises(RequestError, match="input 'user'"):
            served.infer(inputs | {"user": bad})
    with pytest.raises(RequestError, match="not 'labels'"):
        served.infer(inputs, {"labels": [0, 1]})
