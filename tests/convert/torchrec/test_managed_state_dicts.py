"""Imports the state dicts of real managed-collision collections."""

import pytest
import torch

import embserve
from embserve.convert.importer import import_checkpoint
from embserve.convert.state_dict.draft_spec import SpecNeeded
from tests.helpers.torchrec_models import (
    Managed,
    assert_same,
    bag_table,
    managed,
    request_of,
    train_step,
)

SPEC = """
architecture = "tables"
[[features]]
name = "user"
table = "t_user"
pooling = "sum"
"""


def imported(folder, state, spec):
    torch.save(state, folder / "model.pt")
    (folder / "spec.toml").write_text(spec)
    return embserve.load(
        import_checkpoint(folder / "model.pt", folder / "m", folder / "spec.toml").version
    )


def test_raw_ids_get_torchrecs_rows_and_the_draft_needs_no_ignore(tmp_path):
    model = Managed()
    for seed in range(3):
        train_step(model, Managed.batch(8, seed=seed))
    (kjt,) = Managed.batch(30, seed=9)
    served = imported(tmp_path, model.state_dict(), SPEC).infer(request_of(user=kjt["user"]))
    assert_same(served, [model.eval().pooled(kjt)[0]["user"].detach()])

    with pytest.raises(SpecNeeded) as needed:
        import_checkpoint(tmp_path / "model.pt", tmp_path / "m")
    assert needed.value.draft.count("managed-collision map gives rows") == 3
    assert "ignore" not in needed.value.draft


def test_a_sharded_map_needs_the_range_that_divided_its_ids(tmp_path):
    collection = managed([bag_table("t_user", ["user"], rows=6)])
    state, free = collection.state_dict(), torch.iinfo(torch.int64).max
    module = "_managed_collision_collection._managed_collision_modules.t_user."
    state[module + "_mch_sorted_raw_ids"] = torch.tensor([7, 40, free, 60, free, free])
    state[module + "_mch_remapped_ids_mapping"] = torch.tensor([1, 0, 2, 4, 3, 5])
    state[module + "_output_segments_tensor"][:3] = torch.tensor([0, 3, 6])
    with pytest.raises(embserve.ModelError, match=r"`input_hash_size` under \[tables.t_user\]"):
        imported(tmp_path, state, SPEC)

    served = imported(tmp_path, state, SPEC + "[tables.t_user]\ninput_hash_size = 100")
    table = state["_embedding_module.embedding_bags.t_user.weight"]
    ids = [[7], [40], [60], [8], [61], [1000], [1001]]
    assert_same(served.infer({"user": ids}), [table[[1, 0, 4, 2, 5, 2, 5]]])
