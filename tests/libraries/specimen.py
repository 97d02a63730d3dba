"""Imports one library model, checks its answers, and says how it runs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import embserve
from embserve.runtime.loader import read_parts
from embserve.runtime.torch_share import torch_shares
from embserve.storage.version_folder import read_manifest
from loadtest.workloads.weights import randomize

ROWS, DIM, HISTORY = 200, 16, 10


@dataclass
class Specimen:
    module: nn.Module
    # Returns a random request with the given number of rows.
    draw: Callable[[int], dict[str, torch.Tensor]]
    # The inputs that describe the user, which all candidates may share.
    user: Collection[str]
    # Turns a request into the one argument that the library's model takes.
    pack: Callable = dict
    method: str | None = None
    spec: Mapping | None = None

    @property
    def entry(self):
        return getattr(self.module, self.method) if self.method else self.module


def ids(*shape):
    return torch.randint(1, ROWS, shape)


def history(rows):
    """Returns histories of 1 to HISTORY ids, padded on the right with id 0."""
    lengths = torch.randint(1, HISTORY + 1, (rows, 1))
    lengths[0] = HISTORY  # Some libraries expect a batch to be padded only to its longest history.
    return ids(rows, HISTORY) * (torch.arange(HISTORY) < lengths)


def built(builder):
    torch.manual_seed(0)
    specimen = builder()
    randomize(specimen.module)
    return specimen


def save(specimen, folder):
    example = specimen.pack(specimen.draw(4))
    return embserve.save(specimen.entry, folder, (example,), spec=specimen.spec)


def requests(specimen):
    """Returns a batch, a lone row and a request with a shared user, each with its answers."""

    @torch.no_grad()
    def answers(request):
        return tree_leaves(specimen.entry(specimen.pack(request)))

    batch = specimen.draw(9)
    # Several models squeeze away a batch of one row, so the lone row's answer comes from the batch.
    lone = {name: tensor[:1] for name, tensor in batch.items()}
    expected = answers(batch)
    shared = {n: t[:1] if n in specimen.user else t for n, t in specimen.draw(6).items()}
    rows = max(map(len, shared.values()))
    repeated = {n: t.expand(6, *t.shape[1:]).contiguous() for n, t in shared.items()}
    return [
        (batch, expected),
        (lone, [output[:1] for output in expected]),
        (shared, [output[:rows] for output in answers(repeated)]),
    ]


def check_answers(specimen, model):
    for request, expected in requests(specimen):
        found = list(model.infer(request).values())
        for output, wanted in zip(found, expected, strict=True):
            assert wanted.isfinite().all(), "the library's own answer is not finite"
            torch.testing.assert_close(output.view_as(wanted), wanted, rtol=2e-4, atol=2e-5)


def ops_in_torch(specimen, version):
    """Checks the stored model against the library's, and returns the operations left to torch."""
    check_answers(specimen, embserve.load(version))
    calls = torch_shares(read_parts(version, read_manifest(version), mapped=()))
    return sorted({op.removeprefix("aten.").split(".")[0] for call in calls for op in call})
