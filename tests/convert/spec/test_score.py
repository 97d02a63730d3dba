"""The import finds out whether the score is a probability or a logit, or asks."""

import pytest
import torch
from torch import nn

from embserve import ModelError
from embserve.convert.importer import import_checkpoint
from embserve.convert.spec.apply import apply_spec
from embserve.convert.spec.schema import Spec
from embserve.model.manifest import Score
from tests.helpers.models import T, bare_tables, cut
from tests.helpers.tools import FIXTURES

KINDS = {
    "probability": ["click", "softmax", "esmm", "complement", "clamped", "exp"],
    "logit": ["logit"],
    None: ["other_column", "scaled", "gated", "rounded_log"],
}


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, ids):
        both = self.table(ids)
        logit = both[:, :1]
        click = logit.squeeze(1).sigmoid().view(-1, 1)
        return {
            "click": click,
            "softmax": both.softmax(1)[:, 1],
            "esmm": click * both[:, 1:].sigmoid(),
            "complement": 1 - click,
            "clamped": click.clamp(1e-6, 1 - 1e-6),
            "exp": both.log_softmax(1).exp()[:, 1],
            "logit": logit.flatten(),
            "other_column": both[:, 1],
            "scaled": click * 5,
            "gated": click * logit,
            "rounded_log": click.log().round(),
        }


@pytest.fixture(scope="module")
def heads():
    return cut(Heads(), torch.arange(3))


@pytest.mark.parametrize(("kind", "output"), [(k, o) for k, own in KINDS.items() for o in own])
def test_the_graph_gives_the_kind_or_the_spec_must(heads, kind, output):
    def found(stated):
        return apply_spec(heads, Spec(score=output, score_kind=stated), None).manifest.score.kind

    for stated in None, "probability", "logit":
        if {kind, stated} - {None} in ({"probability"}, {"logit"}):
            assert found(stated) == (kind or stated)
        else:
            with pytest.raises(ModelError, match=f"as a {kind}" if kind else "put score_kind ="):
                found(stated)


def test_bare_tables_show_no_kind():
    with pytest.raises(ModelError, match="score_kind"):
        apply_spec(bare_tables({"t": T}, {"f": ("t", "sum")}), Spec(score="f"), None)


def test_a_rankers_logit_is_known_under_another_name(tmp_path):
    spec = tmp_path / "spec.toml"
    own = (FIXTURES / "dlrm/spec.toml").read_text()
    spec.write_text(f'outputs = ["p", "raw"]\nscore = "raw"\n{own}')
    imported = import_checkpoint(FIXTURES / "dlrm/state_dict.pt", tmp_path / "m", spec)
    assert imported.manifest.score == Score("raw", "logit")
