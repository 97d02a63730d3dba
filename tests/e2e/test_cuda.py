"""`embserve serve --device`."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import embserve
from tests.helpers.models import Ranker, T, bare_tables, converted, store
from tests.helpers.reference import assert_close
from tests.helpers.server import Server, wait_until

for needed in "fastapi", "pydantic_settings", "safetensors", "typer", "uvicorn":
    pytest.importorskip(needed)

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_cuda_without_a_gpu_exits_with_the_reason():
    command = [
        sys.executable,
        "-m",
        "embserve",
        "serve",
        "--demo",
        "--port",
        "0",
        "--device",
        "cuda",
    ]
    result = subprocess.run(
        command, env=os.environ | NO_GPU, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: no GPU can be used: ")
    assert "Traceback" not in result.stderr


def test_auto_without_a_gpu_falls_back_and_logs_why():
    with Server("--demo", "--device", "auto", env=NO_GPU) as server:
        (record,) = wait_until(lambda: [r for r in server.log() if "using the CPU" in r["message"]])
        assert record["reason"]
        assert server.metric("embserve_table_bytes", device="cpu") > 0


@pytest.mark.gpu
def test_serves_concurrent_requests_with_a_table_left_on_the_host(tmp_path):
    module, model = converted(Ranker)
    store(model, tmp_path / "ranker")
    store(bare_tables({"t": T}, {"f": ("t", "sum")}), tmp_path / "t")
    requests = [Ranker.inputs(1 + index % 70, tags=1 + index % 3) for index in range(400)]
    with Server(tmp_path, "--device", "auto", "--gpu-table-bytes", 80 * 32) as server:
        with ThreadPoolExecutor(16) as threads:
            replies = list(threads.map(lambda inputs: server.infer("ranker", inputs), requests))
        for inputs, reply in zip(requests, replies, strict=True):
            assert_close(reply.outputs["logit"], module(**inputs)["logit"])
        server.infer("t", {"f": [4]}).assert_refused(400, "'f'")
        assert server.infer("t", {"f": [1]}).outputs["f"].tolist() == [[20, 20]]
        assert server.metric("embserve_table_bytes", model="ranker", device="cpu") == 70 * 32
        assert server.metric("embserve_kernel_calls_total", op="cuda_graph") > 0
        assert server.stop() == 0


@pytest.mark.gpu
def test_running_out_of_memory_fails_only_that_load(tmp_path):
    large = store(
        bare_tables({"t": torch.ones(2**20, 128)}, {"f": ("t", "sum")}), tmp_path / "large"
    )
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (128 << 20)
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(embserve.ModelError, match="doesn't fit in the GPU's memory"):
            embserve.load(large, device="cuda")
        on_host = embserve.load(large, device="cuda", gpu_table_bytes=0)
        assert on_host.infer({"f": [[5, 6]]})["f"].sum() == 256
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
