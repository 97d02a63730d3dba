"""The libraries' models do what the manual's table says. `make libraries-table` updates it.

Exporting every model takes several minutes, so these tests import a sample of them unless
EMBSERVE_ALL_LIBRARY_MODELS is set.
"""

import os

import pytest

import embserve
from embserve.runtime.runners.cuda.graph_cache import RUNS_BEFORE_CAPTURE
from tests.libraries import specimen, table

pytestmark = pytest.mark.slow

# The sample has each family of architectures, models that need torch, and refused models.
SAMPLE = {
    "torch-rechub": "BST ComirecDR DCNv2 DIEN DIN FiBiNet HSTU MMOE NARM SASRec YoutubeDNN",
    "DeepCTR-Torch": "AutoInt CCPM DeepFM DIN PLE xDeepFM",
    "FuxiCTR": "DIEN DIN FinalMLP SDIM TransAct TWIN",
    "RecBole": "BERT4Rec Caser DCNV2 DIN GRU4Rec LightGCN MultiVAE NeuMF NextItNet SRGNN",
}
LISTED = table.listed()
CHECKED = [
    (library, name)
    for library, name in LISTED
    if os.environ.get("EMBSERVE_ALL_LIBRARY_MODELS") or name in SAMPLE[library].split()
]


def test_the_page_lists_and_counts_every_model():
    assert list(LISTED) == table.models()
    assert table.PAGE.read_text().endswith(table.section(list(LISTED.values())))


@pytest.mark.parametrize(("library", "name"), CHECKED)
def test_a_model_imports_and_answers_as_listed(library, name):
    assert table.found(library, name) == LISTED[library, name]


@pytest.mark.gpu
@pytest.mark.parametrize(("library", "name"), [key for key in CHECKED if "| Yes |" in LISTED[key]])
def test_a_model_replays_as_a_cuda_graph_with_the_librarys_answers(library, name, tmp_path, caplog):
    pytest.importorskip(f"tests.libraries.{table.BUILDERS[library]}")
    model = specimen.built(table.builders(library)[name])
    served = embserve.load(specimen.save(model, tmp_path / "model"), device="cuda")
    for _ in range(RUNS_BEFORE_CAPTURE + 1):
        specimen.check_answers(model, served)
    assert [r.reason for r in caplog.records if "without a CUDA graph" in r.message] == []
