"""Imports a model from each form in which training jobs save one."""

import argparse
import json
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import embserve
from embserve import ModelError
from embserve.convert.checkpoints.matrices import Sharded
from embserve.convert.checkpoints.read import read_state_dict
from embserve.convert.importer import import_checkpoint
from embserve.convert.state_dict.draft_spec import SpecNeeded
from embserve.storage.table_file import read_tables
from embserve.storage.version_folder import read_manifest
from tests.helpers.reference import assert_close
from tests.helpers.server import Server, tensor
from tests.helpers.tools import FIXTURES

DLRM = FIXTURES / "dlrm"
STATE = torch.load(DLRM / "state_dict.pt")
FOLDERS = sorted(path.parent.name for path in FIXTURES.glob("*/cases.json"))


def import_tables(tmp_path, state, more="", table="t", **options):
    torch.save(state, tmp_path / "tables.pt")
    spec = f'architecture="tables"\n[[features]]\nname="f"\ntable="{table}"\npooling="sum"\n{more}'
    (tmp_path / "spec.toml").write_text(spec)
    return import_checkpoint(
        tmp_path / "tables.pt", tmp_path / "m", tmp_path / "spec.toml", **options
    )


def rows_of(version, count):
    return embserve.load(version).infer({"f": torch.arange(count)})["f"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("forms")
    for name in FOLDERS:
        folder = FIXTURES / name
        if name == "custom_pt2":
            source, spec = folder / "model.pt2", None
        else:
            source = folder / ("dcp_sharded" if name == "dlrm" else "state_dict.pt")
            spec = folder / "spec.toml"
        assert import_checkpoint(source, root / name, spec, check=folder / "cases.json").cases >= 8
    return root


def test_every_case_of_every_folder_matches_through_http(repository):
    assert len(FOLDERS) == 12
    with Server(repository, "--threads", 1) as server:
        for name in FOLDERS:
            for case in json.loads((FIXTURES / name / "cases.json").read_text())["cases"]:
                inputs = [tensor("dense", case["dense"])] if case["dense"] else []
                for feature, parts in case["sparse"].items():
                    for part, data in parts.items():
                        called = feature if part == "values" else f"{feature}.{part}"
                        inputs.append(
                            tensor(called, data, "FP32" if part == "weights" else "INT64")
                        )
                found = server.post(name, {"inputs": inputs}).outputs
                found["logits"] = found.get("logit", found.get("output_0"))
                found["probabilities"] = found.get("probability")
                for output, expected in case["outputs"].items():
                    error = np.abs(found[output].ravel() - np.ravel(expected)).max()
                    assert error < 2e-4, (name, case["name"], output)


def test_quantized_codes_are_kept_exactly(repository):
    version = repository / "quant_ebc_int4" / "1"
    stored = read_tables(version, read_manifest(version).tables, ())["t_geo"].data
    saved = read_state_dict(FIXTURES / "quant_ebc_int4/state_dict.pt")
    rows = saved["embedding_bags.t_geo.weight"].elem
    assert torch.equal(stored[:, :12], rows[:, 4:16])
    assert torch.equal(stored.view(torch.float32)[:, -2:], rows.view(torch.float16)[:, :2].float())


def assert_same_state(found, expected):
    assert len(found) == len(expected)
    for key, weight in expected.items():
        (own,) = [tensor for name, tensor in found.items() if name.endswith(key)]
        assert torch.equal(own[:], weight)


@pytest.mark.parametrize(
    "form",
    ["dlrm_train.pt", "dlrm_train_ddp.pt", "model.safetensors", "dcp", "dcp_sharded/.metadata"],
)
def test_every_form_holds_the_same_weights(form):
    assert_same_state(read_state_dict(DLRM / form), STATE)


def test_weights_are_found_beside_training_state(tmp_path):
    research = FIXTURES / "fb_dlrm"
    plain = torch.load(research / "state_dict.pt")
    assert_same_state(read_state_dict(research / "checkpoint.pt"), plain)
    moments = {"state": {0: {"exp_avg": torch.ones(2, 2)}}}
    extras = {"optimizer": moments, "args": argparse.Namespace(lr=1), "auc": np.float64(0.8)}
    torch.save(extras | {"net": STATE}, tmp_path / "job.pt")
    assert_same_state(read_state_dict(tmp_path / "job.pt"), STATE)


def test_safetensors_in_several_files(tmp_path):
    homes = {key: f"model-{index % 2}.safetensors" for index, key in enumerate(STATE)}
    for file in set(homes.values()):
        safetensors.torch.save_file(
            {k: STATE[k] for k in homes if homes[k] == file}, tmp_path / file
        )
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_same_state(read_state_dict(tmp_path), STATE)
    (tmp_path / "model-1.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ModelError, match=r"model-1.safetensors is a Git LFS pointer"):
        read_state_dict(tmp_path / "model.safetensors.index.json")


def test_any_rows_of_a_table_sharded_both_ways():
    whole = torch.randn(7, 6)
    blocks = [((i, j), whole[i : i + 4, j : j + 4]) for i in (4, 0) for j in (0, 4)]
    sharded = Sharded(whole.shape, whole.dtype, blocks)
    for rows in slice(None), slice(3, 5), slice(5, 99), slice(0):
        assert torch.equal(sharded[rows], whole[rows])


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("__1_0.distcp", lambda data: data[:5000], "__1_0.distcp is cut off"),
        (".metadata", lambda data: data[:500], "metadata is cut off"),
        (".metadata", lambda _: pickle.dumps(print), "builtins.print.*could run code"),
    ],
)
def test_a_bad_distributed_checkpoint_is_refused(tmp_path, file, change, message):
    path = shutil.copytree(DLRM / "dcp_sharded", tmp_path / "dcp") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        read_state_dict(path.parent)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "fp16"), (torch.bfloat16, "bf16")])
def test_half_tables_stay_as_they_are_under_any_key(tmp_path, dtype, name):
    weight = torch.randn(9, 5).to(dtype)
    imported = import_tables(tmp_path, {"encoder.words": weight}, table="encoder.words")
    assert (imported.manifest.tables[0].dtype, imported.drift) == (name, {})
    assert torch.equal(rows_of(imported.version, 9), weight.float())


@pytest.mark.parametrize(("kind", "dtype"), [("byte", "int8"), ("4bit", "int4"), ("2bit", "int2")])
def test_prepacked_rows_need_their_width_and_layout(tmp_path, kind, dtype):
    packed = getattr(torch.ops.quantized, f"embedding_bag_{kind}_prepack")(torch.randn(9, 8))
    spec = f'[tables.t]\ndim=8\ndtype="{dtype}"\n'
    mistakes = {
        "": "its true `dim`",
        spec: "either layout",
        spec.replace("=8", "=80"): "don't give",
    }
    for more, message in mistakes.items():
        with pytest.raises(ModelError, match=message):
            import_tables(tmp_path, {"t": packed}, more)
    version = import_tables(tmp_path, {"t": packed}, spec + 'layout="prepack"').version
    assert_close(
        rows_of(version, 9), getattr(torch.ops.quantized, f"embedding_bag_{kind}_unpack")(packed)
    )


def test_a_weight_that_no_lookup_needs_is_only_reported(tmp_path, caplog):
    state = {"t": torch.ones(2, 2), "forgotten.bias": torch.ones(2), "steps": torch.tensor(7)}
    import_tables(tmp_path, state)
    assert caplog.messages == ["1 of the weights went unused: forgotten.bias"]


def test_the_research_layout_with_its_diagonal(tmp_path):
    folder = FIXTURES / "fb_dlrm"
    state = torch.load(folder / "state_dict.pt")
    # A top layer that ignores the diagonal gives the answers of the model without one.
    first, second = torch.tril_indices(4, 4)
    wider = torch.zeros(16, 8 + 10)
    wider[:, torch.cat([torch.ones(8, dtype=torch.bool), first != second])] = state[
        "top_l.0.weight"
    ]
    torch.save(state | {"top_l.0.weight": wider}, tmp_path / "itself.pt")
    arguments = tmp_path / "itself.pt", tmp_path / "m"
    assert (
        import_checkpoint(*arguments, folder / "spec.toml", check=folder / "cases.json").cases == 8
    )

    swapped = (folder / "spec.toml").read_text().replace("emb_l.0", "emb_l.2")
    (tmp_path / "spec.toml").write_text(swapped)
    with pytest.raises(ModelError, match=r"in the place of emb_l.0"):
        import_checkpoint(*arguments, tmp_path / "spec.toml")


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("dlrm_dcn", ['architecture = "dlrm_dcn"', "take 4 features, and there are 3 tables"]),
        ("deepfm", ['architecture = "deepfm"', 'pooling = "sum"  # CONFIRM']),
        ("fb_dlrm", ['architecture = "dlrm_research"', 'table = "emb_l.2"']),
        ("quant_ebc_int2", ['[tables."t_geo"]\ndim = 24  # CONFIRM', 'dtype = "int2"']),
    ],
)
def test_without_a_spec_there_is_only_a_draft(tmp_path, name, lines):
    with pytest.raises(SpecNeeded, match="order and pooling") as needed:
        import_checkpoint(FIXTURES / name / "state_dict.pt", tmp_path / "m")
    assert [line for line in lines if line not in needed.value.draft] == []
    assert not list(tmp_path.iterdir())


def test_a_model_stored_in_format_1_still_gives_its_answers():
    """The folder must never be written again: it stands for the models that users have stored."""
    model = embserve.load(FIXTURES / "format_1")
    expected = json.loads((FIXTURES / "format_1" / "expected.json").read_text())
    found = model.infer(expected["inputs"])
    assert list(found) == list(expected["outputs"])
    for name, values in expected["outputs"].items():
        assert_close(found[name], torch.tensor(values))
