"""What a server makes of the folders that it is given."""

import json
import shutil
import struct
from pathlib import Path

import pytest
import torch

import embserve
from embserve.convert.importer import import_checkpoint
from tests.helpers.models import T, bare_tables, store
from tests.helpers.reference import assert_close
from tests.helpers.server import Server


def test_a_corrupt_model_fails_readiness_while_the_others_answer(repository, tmp_path):
    for name in "sum", "dlrm":
        shutil.copytree(repository / name, tmp_path / name)
    (tmp_path / "notes").mkdir()
    tables = tmp_path / "dlrm" / "1" / "tables.safetensors"
    tables.write_bytes(tables.read_bytes()[:-1])
    with Server(tmp_path) as server:
        assert server.get("/v2/health/live").status == 200
        ready = server.get("/v2/health/ready")
        assert (ready.status, ready.json()["ready"]) == (503, False)
        assert "model 'dlrm'" in ready.json()["error"]
        server.get("/v2/models/dlrm/ready").assert_refused(503, "cut off")
        server.infer("dlrm", {}).assert_refused(503, "model 'dlrm'")
        index = server.request("POST", "/v2/repository/index").json()
        assert [(entry["name"], entry["state"]) for entry in index] == [
            ("dlrm", "UNAVAILABLE"),
            ("sum", "READY"),
        ]
        assert server.infer("sum", {"f": [1]}).status == 200
        assert server.metric("embserve_model_load_failures_total", model="dlrm") == 1


@pytest.mark.parametrize("memory", ["copy", "mmap"])
def test_a_loaded_model_outlives_its_files(tmp_path, memory):
    with Server(
        store(bare_tables({"t": T}, {"f": ("t", "sum")}), tmp_path / 'é "x'),
        "--table-memory",
        memory,
    ) as server:
        shutil.rmtree(tmp_path / 'é "x')
        assert server.infer("%C3%A9%20%22x", {"f": [1]}).json()["model_name"] == 'é "x'
        assert server.metric("embserve_requests_total", model='é \\"x') == 1


@pytest.mark.slow
def test_a_table_past_four_gibibytes(tmp_path):
    """Also past 2^32 elements. The checkpoint is a sparse file, of zeros but for its last row."""
    rows, dim = 2**22 + 1, 1024
    meminfo = Path("/proc/meminfo").read_text()
    available = int(meminfo.partition("MemAvailable:")[2].split()[0]) << 10
    if min(shutil.disk_usage(tmp_path).free, available) < 6 << 30:
        pytest.skip("needs 6 GiB of free memory, and as much of disk")
    marked = torch.arange(dim, dtype=torch.float16) % 256
    header = json.dumps(
        {"t": {"dtype": "F16", "shape": [rows, dim], "data_offsets": [0, rows * dim * 2]}}
    )
    with (tmp_path / "large.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", 120) + header.encode().ljust(120))
        file.seek((rows - 1) * dim * 2, 1)
        file.write(marked.numpy().tobytes())
    (tmp_path / "spec.toml").write_text(
        'architecture="tables"\n[[features]]\nname="f"\ntable="t"\npooling="sum"'
    )
    try:
        imported = import_checkpoint(
            tmp_path / "large.safetensors", tmp_path / "large", tmp_path / "spec.toml", "int8"
        )
        assert imported.manifest.tables[0].bytes > 2**32
        expected = torch.stack([marked, marked * 0])
        mapped = embserve.load(tmp_path / "large", table_memory="mmap")
        assert_close(
            mapped.infer({"f": torch.tensor([rows - 1, 0], dtype=torch.int32)})["f"], expected
        )
        with Server(tmp_path / "large") as server:
            assert_close(server.infer("large", {"f": [rows - 1, 0]}).outputs["f"], expected)
            if not torch.backends.cuda.is_built():  # A CUDA build of torch is larger by itself.
                assert server.memory("VmHWM") < imported.manifest.tables[0].bytes + (400 << 20)
    finally:
        shutil.rmtree(tmp_path)
