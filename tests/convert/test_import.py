import random
import shutil

import pytest
import safetensors.torch
import torch

import embserve
from embserve import ModelError
from embserve.convert.importer import import_checkpoint
from tests.helpers.operating import as_format_1
from tests.helpers.reference import assert_close, random_bags, reference_lookup
from tests.helpers.tools import FIXTURES

DLRM = FIXTURES / "dlrm"
SPEC = (DLRM / "spec.toml").read_text()


def import_dlrm(tmp_path, spec=SPEC, checkpoint=DLRM / "state_dict.pt", **options):
    (tmp_path / "spec.toml").write_text(spec, newline="")
    options = {"check": DLRM / "cases.json"} | options
    return import_checkpoint(
        checkpoint, tmp_path / "models" / "m", tmp_path / "spec.toml", **options
    )


def test_versions_rise_and_the_highest_or_the_pinned_is_loaded(tmp_path):
    assert [import_dlrm(tmp_path).version.name for _ in range(2)] == ["1", "2"]
    model = tmp_path / "models" / "m"
    (model / "2").rename(model / "10")
    shutil.copytree(model / "1", model / "9")
    assert import_dlrm(tmp_path).version.name == "11"
    assert (embserve.load(model).version, embserve.load(model / "9").version) == (11, 9)
    (model / "pinned").write_text("10\r\n")
    assert embserve.load(model).version == 10


def test_ordinary_variations_are_read_alike(tmp_path):
    state = {f"_orig_mod.{key}": value for key, value in torch.load(DLRM / "state_dict.pt").items()}
    torch.save({"epoch": 3, "optimizer": {"lr": 0.1}, "model": state}, tmp_path / "nested.ckpt")
    spec = "\ufeff" + SPEC.replace('"sum"', '"SUM"').replace("\n", "\r\n")
    assert import_dlrm(tmp_path, spec, tmp_path / "nested.ckpt").largest_error < 1e-5


def test_mixed_row_types_keep_their_outputs_apart(tmp_path):
    layout = {"a": ("int8", "sum", 8), "b": ("fp32", "mean", 4), "c": ("int8", "sum", 16)}
    weights = {name: torch.randn(20, dim) for name, (_, _, dim) in layout.items()}
    safetensors.torch.save_file(
        {f"{name}.weight": w for name, w in weights.items()}, tmp_path / "t.safetensors"
    )
    features = "".join(
        f'[[features]]\nname="{n}"\ntable="{n}"\npooling="{p}"\n' for n, (_, p, _) in layout.items()
    )
    spec = f'architecture="tables"\n{features}[tables.b]\ndtype="fp32"'
    model = embserve.load(
        import_dlrm(tmp_path, spec, tmp_path / "t.safetensors", dtype="int8", check=None).version
    )

    bags = {name: random_bags(random.Random(name), [20], batch=5, longest=4) for name in "cab"}
    outputs = model.infer(
        {
            n + part: t
            for n, own in bags.items()
            for part, t in zip(["", ".offsets"], own, strict=True)
        }
    )
    for name, (dtype, pooling, _) in layout.items():
        rounded = embserve.EmbeddingTables.from_tensors([weights[name]], dtype).dequantize(0)
        assert_close(outputs[name], reference_lookup([rounded], [pooling], *bags[name]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('pooling = "sum"', 'pooling = "mean"', "is off by"),
        ("t_user", "t_usr", "did you mean 't_user'"),
        ("pooling", "poolling", "did you mean 'pooling'"),
        ('"sum"', '"max"', "features.0.pooling"),
        ('pooling = "sum"', "", "needs a `table` and a `pooling`"),
        ('"dlrm"', '"dcn"', "the choices are: deepfm, dlrm"),
        ('"dlrm"', '"deepfm"', "the keys are 'dlrm'"),
        ('"item"', '"user"', "distinct"),
        ('"user"', '"dense"', "distinct"),
        ("[[features]]", "[[features", "not a TOML file"),
        (SPEC[SPEC.rindex("[[features]]") :], "", "list every feature"),
        ("[[features]]", "[tables.t_user]\ndim = 9\n[[features]]", "the spec says 9"),
        ("[[features]]", 'score = "logits"\n[[features]]', "did you mean 'logit'"),
    ],
)
def test_a_wrong_spec_writes_nothing(tmp_path, old, new, message):
    with pytest.raises(ModelError, match=message):
        import_dlrm(tmp_path, SPEC.replace(old, new, 1))
    assert not (tmp_path / "models").exists()


def test_a_bad_checkpoint_writes_nothing(tmp_path):
    state = torch.load(DLRM / "state_dict.pt")
    next(iter(state.values()))[7, 1] = torch.nan
    torch.save(state, tmp_path / "nan.pt")
    torch.save(torch.nn.Linear(1, 1), tmp_path / "module.pt")
    contents = {
        "table 't_user': row 7 holds a NaN": (tmp_path / "nan.pt").read_bytes(),
        "could run code": (tmp_path / "module.pt").read_bytes(),
        "cut off or damaged": (DLRM / "state_dict.pt").read_bytes()[:9000],
        "is cut off": (DLRM / "model.safetensors").read_bytes()[:9000],
        "git lfs pull": b"version https://git-lfs.github.com/spec/v1\n",
        "neither": b"",
    }
    for message, content in contents.items():
        (tmp_path / "checkpoint").write_bytes(content)
        with pytest.raises(ModelError, match=message):
            import_dlrm(tmp_path, checkpoint=tmp_path / "checkpoint")
        assert not (tmp_path / "models").exists()


def test_an_interrupted_import_leaves_the_repository_as_it_was(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    first = import_dlrm(tmp_path).version
    with pytest.raises(KeyboardInterrupt):
        import_dlrm(tmp_path, progress=interrupt)
    assert list(first.parent.iterdir()) == [first]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """In format 1, which has no checksum of the graph to refuse a change before it is read."""
    return as_format_1(import_dlrm(tmp_path_factory.mktemp("stored")).version).parent


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "manifest.json",
            '"format_version": 1',
            '"format_version": 4',
            "format_version 4.*upgrade",
        ),
        ("manifest.json", '"rows": 61', '"rows": 62', "not as the manifest says"),
        ("manifest.json", '"tables.safetensors"', '"../x.safetensors"', "file of this folder"),
        ("manifest.json", '"ids": "user"', '"ids": "other"', "reads 'other'"),
        ("manifest.json", '"bag": "user"', '"bag": "dense"', "doesn't fit"),
        ("manifest.json", '"shape": [5]', '"shape": [6]', "can't be loaded"),
        ("manifest.json", '"pooling"', '"poling"', "features.0.pooling"),
        ("manifest.json", "{", "", "not valid JSON"),
        (
            "graph.json",
            "aten.relu.default",
            "aten.from_file.default",
            "aten.from_file.default is not one",
        ),
        ("graph.json", "aten.relu.default", "os.system", "os.system is not one"),
        ("graph.json", "aten.relu.default", "aten.relu.out", "aten.relu.out is not one"),
        ("graph.json", '{"node": "linear"}', '{"node": "later"}', "reads the node 'later'"),
        ("graph.json", '{"node": "linear"}', '{"torch": "load"}', "malformed"),
        ("dense.safetensors", None, None, "dense.safetensors can't be read"),
        ("graph.json", None, None, "graph.json can't be read"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(stored, tmp_path, file, old, new, message):
    path = shutil.copytree(stored, tmp_path / "damaged") / "1" / file
    path.write_text(path.read_text().replace(old, new, 1)) if old else path.unlink()
    with pytest.raises(ModelError, match=f"model 'damaged'.*{message}"):
        embserve.load(tmp_path / "damaged")


def test_raw_values_and_updates_of_format_1_still_open():
    fox = "The quick brown fox jumps over the lazy dog"
    raw = {"user": ["Zoë"], "item": [-5], "query": [fox], "device": [9], "age": [20.0]}
    found = embserve.load(FIXTURES / "format_1_raw").infer(raw | {"path": [7]})
    assert [found[name].item() for name in raw] == [200, 5, 0x2E4FF723 % 100, 12, 200]
    assert found["path"].flatten().tolist() == [0, 0, 7]
