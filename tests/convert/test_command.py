"""What `embserve import` tells its user: of rounding, of drafts, and of whatever stops it."""

import os
import re
import resource
import shutil
import signal

import pytest
import safetensors.torch
import torch
from numpy.linalg import norm
from typer.testing import CliRunner

import embserve
from embserve import ModelError
from embserve.cli.main import app
from embserve.convert import importer
from embserve.convert.importer import import_checkpoint
from tests.helpers.tools import FIXTURES

DLRM, EBC = FIXTURES / "dlrm", FIXTURES / "ebc"


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def run(source, *flags):
    return CliRunner().invoke(app, ["import", str(source), "--out", "models/m", *map(str, flags)])


def test_a_draft_is_written_and_serves_once_confirmed(tmp_path):
    assert "m.spec.toml, and pass it to --spec" in str(run(EBC / "state_dict.pt").exception)
    draft = tmp_path / "m.spec.toml"
    edited = draft.read_text().replace('"sum"', '"mean"')
    draft.write_text(edited)
    assert "m.spec.2.toml" in str(run(EBC / "state_dict.pt").exception)
    assert draft.read_text() == edited
    assert not (tmp_path / "models").exists()
    assert "Not checked" in run(EBC / "state_dict.pt", "--spec", draft).stdout


def test_rounding_is_reported_and_bounded_with_no_cases(tmp_path):
    flags = DLRM / "dcp_sharded", "--spec", DLRM / "spec.toml", "--dtype", "int2"
    report = run(*flags, "--max-drift", 1).stdout
    assert "3,360 bytes (from 6,720: 50%)" in report
    assert len(re.findall(r"Table t_\w+: fp32 .* to int2 .*; error at most", report)) == 4
    moved = re.search(r"probability: moved by at most (\S+), and (\S+) on average", report)
    assert 0 < float(moved[2]) < float(moved[1])
    assert "past the drift" in str(run(*flags, "--max-drift", float(moved[1]) / 2).exception)
    assert [path.name for path in (tmp_path / "models/m").iterdir()] == ["1"]


def test_the_reported_errors_are_the_true_ones(tmp_path):
    weight = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    safetensors.torch.save_file({"t": weight}, "t.safetensors")
    spec = tmp_path / "spec.toml"
    spec.write_text('architecture="tables"\n[[features]]\nname="f"\ntable="t"\npooling="none"')
    imported = import_checkpoint(tmp_path / "t.safetensors", tmp_path / "m", spec, "int4")
    error = embserve.load(tmp_path / "m").infer({"f": torch.arange(8)})["f"] - weight
    error, weight = error.numpy(), weight.numpy()
    assert imported.rounding["t"].largest == pytest.approx(abs(error).max(), rel=1e-4)
    assert imported.rounding["t"].relative == pytest.approx(norm(error) / norm(weight), rel=1e-4)
    assert imported.drift["f"].largest == pytest.approx(abs(error).max(), rel=1e-4)
    assert imported.drift["f"].mean == pytest.approx(abs(error).mean(), rel=0.1)


def test_rounding_does_not_hide_a_wrong_spec(tmp_path):
    spec = tmp_path / "spec.toml"
    spec.write_text((EBC / "spec.toml").read_text().replace('"mean"', '"sum"'))
    with pytest.raises(ModelError, match=r"is off by.*order and pooling"):
        import_checkpoint(EBC / "state_dict.pt", tmp_path / "m", spec, "int8", EBC / "cases.json")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_one_line_and_leaves_nothing(tmp_path, monkeypatch, stop):
    monkeypatch.setattr(importer, "verify", lambda *_: signal.raise_signal(stop))
    interrupt = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    result = run(EBC / "state_dict.pt", "--spec", EBC / "spec.toml")
    signal.signal(signal.SIGINT, interrupt)
    (line,) = result.output.splitlines()
    assert (result.exit_code, "interrupted" in line) == (130, True)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_is_full_or_fills_up_leaves_nothing(tmp_path, monkeypatch):
    arguments = EBC / "state_dict.pt", tmp_path / "models" / "m", EBC / "spec.toml"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(ModelError, match=r"no version can be written in .*: File too large"):
            import_checkpoint(*arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    full = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(ModelError, match="has 100 free"):
        import_checkpoint(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_killed_import_is_cleared_away_but_a_running_one_is_not(tmp_path):
    arguments = EBC / "state_dict.pt", tmp_path / "m", EBC / "spec.toml"

    def meanwhile(done, total):
        if done == total:
            (tmp_path / "m" / ".importing-killed").mkdir()
            for draft in (tmp_path / "m").iterdir():
                os.utime(draft, (0, 0))
            import_checkpoint(*arguments)

    import_checkpoint(*arguments, progress=meanwhile)
    assert sorted(path.name for path in (tmp_path / "m").iterdir()) == ["1", "2"]
