"""Models that rank or mask their scores are not refused for their ties or their infinities."""

import json

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.runtime.tolerance import require_close
from tests.convert.export.sequences import DIM, ROWS, OverHistory, assert_imports, histories
from tests.helpers.server import Server


def retriever(items, shift):
    """Ranks 40 items. Only outside of export, `shift` moves the score of every other item."""

    def body(m, ids):
        scores = m.table(ids).sum(1) @ m.items.T
        if not torch.compiler.is_exporting():
            scores = scores + shift * torch.tensor([1.0, 0, -1, 0]).repeat(10)
        best = scores.topk(9).indices
        return best, m.items[best].sum(1) + best[:, :1]

    return OverHistory(body, items=nn.Buffer(items))


def test_a_near_tie_may_fall_either_way(tmp_path):
    pairs = torch.randn(20, DIM).repeat_interleave(2, dim=0)
    module, ids = retriever(pairs, 2e-6), histories(4, 3)
    best = embserve.load(embserve.save(module, tmp_path, ids)).infer({"ids": ids})["output_0"]
    expected = module(ids)[0]
    assert not torch.equal(best, expected)
    assert torch.equal(best // 2, expected // 2)


def test_another_order_is_still_refused(tmp_path):
    with pytest.raises(ModelError, match="its exported graph doesn't"):
        embserve.save(retriever(torch.randn(40, DIM), 5.0), tmp_path, histories(4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10))
def test_a_long_ranking_imports_for_any_weights(tmp_path, seed):
    torch.manual_seed(seed)
    module = OverHistory(
        lambda m, ids: (m.table(ids).sum(1) @ m.items.T).topk(200).indices,
        nn.Embedding(ROWS, 32),
        items=nn.Buffer(torch.randn(2000, 32)),
    )
    ids = histories(8, 1)
    best = embserve.load(embserve.save(module, tmp_path, ids)).infer({"ids": ids})["output_0"]
    assert (best == module(ids)).float().mean() > 0.98


def test_a_load_accepts_a_reordered_ranking_but_not_another():
    recorded = torch.arange(20).view(2, 10)
    require_close({"best": recorded.double()}, {"best": recorded.flip(1)}, "here")
    with pytest.raises(ModelError, match="other values in 20 of its 20 places"):
        require_close({"best": recorded.double()}, {"best": recorded.flip(0)}, "here")


def hide_seen(m, ids):
    return (m.table(ids).sum(1) @ m.table.weight.T).scatter(1, ids, -torch.inf)


def test_masked_scores_are_recorded_in_strict_json_and_checked_at_load(tmp_path):
    assert_imports(OverHistory(hide_seen), tmp_path)
    json.loads((tmp_path / "1" / "cases.json").read_text(), parse_constant=pytest.fail)
    recorded = {"scores": torch.tensor([[1.0, -torch.inf]]).nan_to_num()}
    for wrong in [1.1, -torch.inf], [1.0, 0.0], [-torch.inf, -torch.inf]:
        with pytest.raises(ModelError, match="is off by"):
            require_close(recorded, {"scores": torch.tensor([wrong])}, "here")


class Unseen(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(ROWS, DIM).requires_grad_(False)

    def forward(self, seen, item):
        scores = (self.table(seen).sum(1) * self.table(item)).sum(1)
        return scores.masked_fill((seen == item[:, None]).any(1), -torch.inf)


def test_masked_candidates_come_last_in_strict_json(tmp_path):
    module, seen, items = Unseen(), torch.tensor([[4, 7]]), torch.tensor([7, 1, 4, 2, 3])
    embserve.save(module, tmp_path / "unseen", (histories(3, 4), items[:3]))
    scores = module(seen, items)
    order = scores.argsort(descending=True, stable=True)
    assert order[-2:].tolist() == [0, 2]
    expected = pytest.approx(scores[order].nan_to_num().tolist(), rel=1e-4)

    with Server(tmp_path) as server:
        outputs = server.infer("unseen", {"seen": seen, "item": items}, top_k=5).outputs
        assert (outputs["index"].tolist(), outputs["output_0"].tolist()) == (
            order.tolist(),
            expected,
        )
        request = {"context": {"seen": [4, 7]}, "instances": [{"item": i} for i in items.tolist()]}
        ranked = server.predict("unseen", request | {"top_k": 5}).json()["predictions"]
        assert [row["index"] for row in ranked] == order.tolist()
        assert [row["output_0"] for row in ranked] == expected


def test_masked_scores_have_a_finite_drift(tmp_path):
    with pytest.raises(ModelError, match=r"moves output 'output_0' by up to 0\.\d"):
        embserve.save(OverHistory(hide_seen), tmp_path, histories(3, 4), dtype="int8", max_drift=0)


def test_a_lookup_of_the_models_own_choice_stays_in_the_dense_stage(tmp_path):
    def body(m, ids):
        return m.prototypes((m.table(ids).sum(1) @ m.prototypes.weight.T).topk(2).indices)

    assert_imports(OverHistory(body, prototypes=nn.Embedding(6, DIM)), tmp_path)
