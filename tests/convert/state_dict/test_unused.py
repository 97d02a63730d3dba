"""A tensor that could change the answers is used, or is listed as ignored, or stops the import."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import embserve
from embserve import ModelError
from embserve.convert.checkpoints.read import read_state_dict
from embserve.convert.importer import import_checkpoint
from embserve.convert.spec.schema import read_spec
from embserve.convert.state_dict.draft_spec import SpecNeeded
from embserve.convert.state_dict.unused import check_unused
from embserve.convert.state_dict.weights import Weights
from tests.helpers.tools import FIXTURES

DLRM = torch.load(FIXTURES / "dlrm/state_dict.pt")
DLRM_SPEC = (FIXTURES / "dlrm/spec.toml").read_text()
MAP = torch.tensor([2, 0, 1, 5, 4, 3])
USER = "mc._embedding_module.embedding_bags.t_user.weight"
ZCH = "mc._managed_collision_collection._managed_collision_modules"


def table():
    return torch.randn(6, 4)


def spec_for(name):
    return f'architecture="tables"\n[[features]]\nname="clicks"\ntable="{name}"\npooling="sum"'


def run(folder, state, spec, save=torch.save):
    save(state, folder / "checkpoint")
    (folder / "spec.toml").write_text(spec)
    return import_checkpoint(folder / "checkpoint", folder / "m", folder / "spec.toml")


def assert_stops_until_ignored(folder, state, spec, message, save=torch.save):
    with pytest.raises(ModelError, match=message) as stopped:
        run(folder, state, spec, save)
    assert not (folder / "m").exists()
    run(folder, state, re.search(r"ignore = .*", str(stopped.value))[0] + "\n" + spec, save)


@pytest.mark.parametrize(
    ("key", "tensor", "kind"),
    [
        (f"{ZCH}.t_user._mch_sorted_raw_ids", MAP, "managed collision"),
        (f"{ZCH}.t_user._mch_remapped_ids_mapping", torch.arange(6), "managed collision"),
        (f"{ZCH}.t_user._hash_zch_identities", MAP[:, None], "ZCH"),
        ("mc._feature_processors.position_weights.seen", torch.ones(9), "position weights"),
        ("mc._feature_processors.item_seen.position_weight", torch.ones(9), "position weights"),
        ("mc._itep_module.t_user_itp_address_lookup", MAP, "ITEP"),
        ("mc._embedding_module.tbes.0.index_remappings_array", MAP.int(), "pruned"),
        ("remap", MAP, "map from ids"),
        ("mc.buckets", MAP.short(), ""),
        ("keep", MAP > 2, ""),
        ("row_factor", torch.rand(6), ""),
        ("user_scale", torch.rand(6, 1), ""),
        ("gates.clicks", torch.rand(4), ""),
        (USER.replace("weight", "adapter.weight"), table(), ""),
    ],
)
def test_what_stands_in_a_lookup_stops_bare_tables(tmp_path, key, tensor, kind):
    state = {USER: table(), USER.replace("user", "item"): table(), key: tensor}
    assert_stops_until_ignored(tmp_path, state, spec_for("t_user"), f"{key}.*{kind}")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.uint32, torch.float8_e4m3fn])
def test_safetensors_hide_no_dtype(tmp_path, dtype):
    state = {"t.weight": table(), "t.extra": MAP.to(dtype)}
    save = safetensors.torch.save_file
    assert_stops_until_ignored(tmp_path, state, spec_for("t"), r"t\.extra", save)


@pytest.mark.parametrize("key", ["acc.scale", "acc.steps"])
def test_a_name_that_only_resembles_training_state_hides_nothing(tmp_path, key):
    state = {"acc.weight": table(), key: torch.rand(6)}
    assert_stops_until_ignored(tmp_path, state, spec_for("acc"), key)


@pytest.mark.parametrize("ids", [MAP, MAP.numpy()])
def test_an_id_map_beside_the_state_dict_stops_it(tmp_path, ids):
    state = {"model": {"t.weight": table()}, "id_map": ids, "auc": np.float32(1)}
    assert_stops_until_ignored(tmp_path, state, spec_for("t"), "use id_map ")


def test_a_ranker_must_use_all_of_its_state_dict(tmp_path):
    extras = {f"calibration.{index}.{part}": MAP for index in range(5) for part in "ab"}
    state = DLRM | {"dense_scaler.mean": torch.ones(5)} | extras
    assert_stops_until_ignored(tmp_path, state, DLRM_SPEC, r'dense_scaler.mean.*"calibration.4.\*"')


def test_what_changes_no_answer_stops_no_ranker(tmp_path, caplog):
    user = next(key for key in DLRM if "t_user" in key)
    harmless = {
        "head.weight": DLRM[user],
        "copy.weight": DLRM[user].clone(),
        "norm.num_batches_tracked": torch.tensor(9),
        "global_step": torch.tensor(9),
        "loss_fn.pos_weight": torch.ones(1),
        "val_auroc.confmat": MAP,
        "rec_metrics.rec_metrics.0._metrics_computations.0.cross_entropy_sum": torch.ones(1),
        f"optimizer.state.{user}.sum": torch.ones(61, 8),
        "ebc.tbes.0.index_remappings_array": MAP[:0],
        "ebc.tbes.0.index_remappings_array_offsets": MAP * 0,
    }
    run(tmp_path, {"net": DLRM | harmless, "best": torch.tensor(0.8)}, DLRM_SPEC)
    assert "went unused" not in caplog.text


@pytest.mark.parametrize(
    ("name", "state"),
    [
        ("t_user", DLRM),
        ("emb_l.0", torch.load(FIXTURES / "fb_dlrm/state_dict.pt")),
        ("t_user", {USER: table(), USER.replace("user", "user_age"): table()}),
        ("t_a", {"ebc.embedding_bags.t_a.weight": table(), USER: table(), f"{ZCH}.x._mch_": MAP}),
        ("t_b", {USER.replace("user", "b"): table(), USER: table(), f"{ZCH}.t_user._mch_": MAP}),
        ("user.emb", {"user.emb.weight": table(), "item.emb.weight": table(), "item.remap": MAP}),
        ("user", {"user": table(), "item": table(), "item_remap": MAP, "user_factors": table()}),
        ("user", {f"user{part}.weight": table() for part in ("", "_bias", "_tower.0")}),
        (
            "word_embeddings",
            {
                "bert.embeddings.word_embeddings.weight": table(),
                "bert.embeddings.position_embeddings.weight": table(),
                "bert.embeddings.position_ids": torch.arange(6)[None],
                "bert.embeddings.LayerNorm.weight": torch.ones(4),
                "bert.encoder.layer.0.attention.query.weight": table(),
                "bert.encoder.layer.0.attention.mask": MAP > 2,
                "cls.predictions.bias": torch.ones(6),
            },
        ),
    ],
)
def test_tables_may_be_picked_out_of_a_larger_checkpoint(tmp_path, name, state):
    torch.save(state, tmp_path / "m.pt")
    (tmp_path / "spec.toml").write_text(spec_for(name))
    weights = Weights(read_state_dict(tmp_path / "m.pt"), {})
    weights.table(name)
    assert check_unused(weights, read_spec(tmp_path / "spec.toml"))


def test_a_pattern_must_match_a_tensor(tmp_path):
    state, spec = {"module.t.weight": table(), "module.remap": MAP}, spec_for("t")
    run(tmp_path, state, f'ignore = ["rem*"]\n{spec}')
    with pytest.raises(ModelError, match="'remop', which matches no tensor"):
        run(tmp_path, state, f'ignore = ["remap", "remop"]\n{spec}')
    (tmp_path / "spec.toml").write_text('ignore = ["spare"]')
    with pytest.raises(ModelError, match="matches no tensor"):
        embserve.save(nn.Embedding(6, 4), tmp_path / "live", MAP, spec=tmp_path / "spec.toml")


def test_the_draft_names_the_tensors(tmp_path):
    state = {USER: table(), f"{ZCH}.t_user._mch_sorted_raw_ids": MAP}
    torch.save(state, tmp_path / "m.pt")
    with pytest.raises(SpecNeeded) as needed:
        import_checkpoint(tmp_path / "m.pt", tmp_path / "m")
    draft = needed.value.draft
    assert "_mch_sorted_raw_ids (probably a managed collision" in draft
    with pytest.raises(ModelError, match="wouldn't use"):
        run(tmp_path, state, draft)
    run(tmp_path, state, draft.replace("# ignore =", "ignore ="))
