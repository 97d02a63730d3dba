"""A table may be computed from weights, as a graph network's is, and be read in any way."""

import pytest
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.storage.version_folder import read_graph, read_manifest
from tests.convert.export.sequences import DIM, ROWS, OverHistory, assert_imports, histories


def links(size):
    return (torch.rand(size, size) * (torch.rand(size, size) < 0.2)).to_sparse()


def propagate(m, ids):
    neighbours = torch.sparse.mm(m.links.to(ids.device), m.table.weight)
    return (m.table.weight + m.links @ neighbours @ m.mix)[ids]


@pytest.mark.parametrize("hold", [lambda matrix: matrix, nn.Buffer], ids=["attribute", "buffer"])
def test_products_with_a_sparse_matrix_become_a_table(tmp_path, hold):
    module = OverHistory(propagate, links=hold(links(ROWS)), mix=nn.Buffer(torch.randn(DIM, DIM)))
    assert_imports(module, tmp_path)
    assert module.links.is_sparse
    assert [table.name for table in read_manifest(tmp_path / "1").tables] == ["table"]
    assert not read_graph(tmp_path / "1").constants


def test_a_sparse_matrix_may_not_multiply_a_request(tmp_path):
    def body(m, ids):
        return torch.sparse.mm(m.links, m.table(ids).sum(1).T).T

    with pytest.raises(ModelError, match=r"store it with `.to_dense.*`return torch.sparse.mm"):
        embserve.save(OverHistory(body, links=links(DIM)), tmp_path, histories(3, 4))


def test_index_select_is_a_lookup(tmp_path):
    module = OverHistory(lambda m, ids: m.table.weight.index_select(0, ids[:, -1]))
    assert_imports(module, tmp_path)
    assert not read_graph(tmp_path / "1").constants
