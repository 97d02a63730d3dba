"""Checkpoints from other library versions and writers are read, or refused with the true cause."""

import datetime
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch._export.serde.schema import SCHEMA_VERSION
from torch._export.serde.serialize import serialize
from torch.distributed.checkpoint.filesystem import SerializationFormat

import embserve
from embserve import ModelError
from embserve.convert.checkpoints.read import read_state_dict
from embserve.convert.export.lowering import export
from embserve.convert.importer import import_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STATE = {"t.weight": torch.arange(24.0).view(6, 4), "top.bias": torch.tensor([1.0, 2.0])}


def assert_read(path, prefix=""):
    found = read_state_dict(path)
    assert found.keys() == {prefix + key for key in STATE}
    assert all(torch.equal(found[prefix + key][:], tensor) for key, tensor in STATE.items())


def job():
    types = ["?", "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "U3", "S3", "M8[s]"]
    arrays = [np.ones((2, 3), name) for name in types]
    extras = {"tags": {"a"}, "kept": frozenset("b"), "bytes": [b"", b"x"], "out": Path("runs")}
    extras |= {"day": datetime.datetime(2020, 1, 2), "empty": np.ones(0), "seed": 2**70}
    extras |= {"torch": torch.__version__, "epochs": range(3)}
    return {"arrays": arrays, "scalars": [a[0, 0] for a in arrays], "model": STATE} | extras


@pytest.mark.parametrize("module", [b"numpy.core.", b"numpy._core."])
def test_values_of_numpy_1_and_2(tmp_path, module):
    torch.save(job(), tmp_path / "own.pt")
    with zipfile.ZipFile(tmp_path / "own.pt") as own, zipfile.ZipFile(tmp_path / "m", "w") as other:
        for name in own.namelist():
            data = own.read(name).replace(b"numpy._core.", b"numpy.core.")
            other.writestr(name, data.replace(b"numpy.core.", module))
    assert_read(tmp_path / "m")


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_each_pickle_protocol_is_read_and_runs_no_code(tmp_path, protocol, zipped):
    options = {"pickle_protocol": protocol, "_use_new_zipfile_serialization": zipped}
    notes = [f"note {index}" for index in range(9000)]  # They fill more than one frame.
    torch.save({"notes": notes} | job(), tmp_path / "m.pt", **options)
    assert_read(tmp_path / "m.pt")

    class MakesFolder:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "ran"),)

    torch.save(job() | {"hook": MakesFolder()}, tmp_path / "m.pt", **options)
    with pytest.raises(ModelError, match=r"os.makedirs, and reading that could run code"):
        read_state_dict(tmp_path / "m.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_other_files_are_refused_with_their_cause(tmp_path):
    writers = {
        "plain pickle": lambda file: pickle.dump(STATE, file),
        "not one that `torch.save` wrote": lambda file: np.savez(file, np.ones(2)),
        "TorchScript": lambda file: torch.jit.save(torch.jit.script(nn.Linear(1, 1)), file),
        "default options": lambda file: torch.save(STATE | {"a": 1}, file, pickle_protocol=1),
    }
    for message, write in writers.items():
        with (tmp_path / "m").open("wb") as file:
            write(file)
        with pytest.raises(ModelError, match=message):
            read_state_dict(tmp_path / "m")


def test_the_archive_layout_of_torch_2_7(tmp_path):
    """The test builds its file, from this torch's records in the archive layout of torch 2.7."""
    module, ids = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1)), torch.tensor([1, 2, 3])
    artifact = serialize(export(module, (ids,)))

    def write(version):
        with zipfile.ZipFile(tmp_path / "m.pt2", "w") as archive:
            archive.writestr("serialized_exported_program.json", artifact.exported_program)
            for part in "state_dict", "constants", "example_inputs":
                archive.writestr(f"serialized_{part}.pt", getattr(artifact, part))
            archive.writestr("version", version)
        return tmp_path / "m.pt2"

    version = import_checkpoint(write(f"{SCHEMA_VERSION[0]}.7"), tmp_path / "m").version
    assert torch.allclose(embserve.load(version).infer({"input": ids})["output_0"], module(ids))
    with pytest.raises(ModelError, match=r"torch 2.7 or earlier.*version.*export the model again"):
        import_checkpoint(write("5.1"), tmp_path / "m")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fqn_to_index_mapping": {"t.weight": 1, "top.bias": 2}},
        {"save_distributed": True},
        {"save_distributed": True, "fqn_to_index_mapping": {"t.weight": 1, "top.bias": 2}},
        {"save_distributed": True, "enable_consolidation": True},
    ],
)
def test_the_hugging_face_writer(tmp_path, options):
    dcp.save(STATE, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path), **options))
    assert_read(tmp_path)


def test_the_hugging_face_writer_given_more_than_tensors(tmp_path):
    dcp.save(STATE | {"epoch": 3}, storage_writer=dcp.HuggingFaceStorageWriter(str(tmp_path)))
    with pytest.raises(ModelError, match="only tensors"):
        read_state_dict(tmp_path)


@pytest.mark.parametrize("axis", [0, 1])
def test_the_ranks_safetensors_files_are_joined(tmp_path, axis):
    files = [tmp_path / f"shard-0000{rank}-model-00001-of-00001.safetensors" for rank in (1, 2)]
    for rank, block in enumerate(STATE["t.weight"].chunk(2, axis)):
        corner = [rank * size * (own == axis) for own, size in enumerate(block.shape)]
        info = {"t.weight": {"saved_offsets": corner}, "top.bias": {"saved_offsets": [0]}}
        notes = {"DCP_SHARDING_INFO": json.dumps(info)}
        safetensors.torch.save_file(STATE | {"t.weight": block.contiguous()}, files[rank], notes)
    for path in tmp_path, *files:
        assert_read(path)
    files[0].unlink()
    with pytest.raises(ModelError, match=r"lacks some shards of 't.weight'"):
        read_state_dict(tmp_path)


def test_a_distributed_checkpoint_in_the_safetensors_format(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"model": STATE, "epoch": 3}, storage_writer=writer)
    assert_read(tmp_path)
    (file,) = tmp_path.glob("*.distcp")
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(ModelError, match="cut off"):
        read_state_dict(tmp_path)


@pytest.mark.parametrize("table", ["head", "item"])
def test_a_tied_table_is_found_under_either_name(tmp_path, table):
    module = nn.ModuleDict({"head": nn.Linear(4, 6, bias=False), "item": nn.Embedding(6, 4)})
    module.head.weight = module.item.weight
    safetensors.torch.save_model(module, tmp_path / "m.safetensors")
    spec = tmp_path / "spec.toml"
    spec.write_text(
        f'architecture="tables"\n[[features]]\nname="f"\ntable="{table}"\npooling="sum"'
    )
    version = import_checkpoint(tmp_path / "m.safetensors", tmp_path / "m", spec).version
    assert torch.equal(
        embserve.load(version).infer({"f": torch.arange(6)})["f"], module.item.weight
    )
