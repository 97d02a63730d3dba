"""`embserve serve --device`."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import count

import numpy as np
import pytest
import torch

import embserve
from embserve.model.sample_requests import raw_examples
from embserve.runtime.memory import release_memory
from embserve.storage.version_folder import read_manifest
from tests.helpers.grpc_clients import GrpcClient, infer_request
from tests.helpers.models import Attender, Ranker, T, bare_tables, converted, store
from tests.helpers.reference import assert_close
from tests.helpers.server import ADMIN_TOKEN, Server, body, wait_until
from tests.helpers.tools import ROOT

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


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_table_bytes", ["1MiB", "10KiB"])
def test_raw_values_give_the_cpus_answers(gpu_table_bytes):
    inputs = {spec.name: spec for spec in read_manifest(ROOT / "models" / "demo" / "1").inputs}
    users, items = raw_examples(inputs["user"]), raw_examples(inputs["item"])
    requests = [
        {
            "context": {
                "user": user,
                "history": items[:length],
                "dense": [1.0] * inputs["dense"].shape[0],
            },
            "instances": [
                {"item": item, "genres": raw_examples(inputs["genres"])[:2]}
                for item in [*items, "new"]
            ],
            "top_k": 3,
        }
        for user in users
        for length in range(3)
    ]
    on_gpu = "--device", "cuda", "--gpu-table-bytes", gpu_table_bytes
    with Server("--demo") as cpu, Server("--demo", *on_gpu) as gpu:
        for request in requests:
            expected, found = (server.predict("demo", request).json() for server in (cpu, gpu))
            torch.testing.assert_close(
                found["predictions"], expected["predictions"], rtol=0, atol=1e-5
            )
        assert gpu.metric("embserve_kernel_calls_total", op="cuda_graph") > 0


@pytest.mark.gpu
def test_swaps_and_row_updates_beside_requests_that_capture_graphs(tmp_path):
    module, model = converted(Attender)
    folder = store(model, tmp_path / "m")
    shutil.copytree(folder / "1", folder / "2")
    updated = deepcopy(module)
    updated.item.weight.neg_()
    stop = threading.Event()

    def ask(server, seed):
        """Returns which weights the replies had. Each must have one table's rows throughout."""
        seen, connection = set(), server.connect()
        for turn in count(seed):
            inputs = Attender.inputs(2 + turn % 11, 1 + turn % 23)
            reply = server.post("m", body(inputs), over=connection)
            found = torch.tensor(reply.outputs["output_0"]).float()
            matches = [torch.allclose(found, m(**inputs), atol=1e-5) for m in (module, updated)]
            seen.add(matches.index(True))
            if stop.is_set():
                break
        return seen

    with (
        Server(tmp_path, "--device", "cuda", "--admin-token", ADMIN_TOKEN) as server,
        ThreadPoolExecutor(6) as threads,
    ):
        callers = [threads.submit(ask, server, seed) for seed in range(6)]
        try:
            for turn in range(12):
                (folder / "pinned").write_text(str(1 + turn % 2))
                assert server.control("m", "load").json()["version"] == str(1 + turn % 2)
                for source in updated, module, updated:
                    rows = source.item.weight.tolist()
                    assert server.put_rows("m", list(range(70)), rows, "item").status == 200
                    inputs = Attender.inputs(3, 5)
                    assert_close(server.infer("m", inputs).outputs["output_0"], source(**inputs))
        finally:
            stop.set()
        assert set().union(*(caller.result() for caller in callers)) == {0, 1}
        assert [record for record in server.log() if record["level"] != "info"] == []
        assert server.stop() == 0


@pytest.mark.gpu
def test_a_trainer_on_the_gpu_pushes_to_http_workers_and_grpc_on_the_gpu(tmp_path):
    def drawn(rows):
        return {name: tensor.cuda() for name, tensor in Ranker.inputs(rows).items()}

    module = Ranker().cuda()
    embserve.save(module, tmp_path / "m", tuple(drawn(5).values()))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    publisher = embserve.Publisher(module, tmp_path / "m")
    with (
        Server(tmp_path, "--device", "cuda", "--http-workers", 2, "--grpc-port", 0) as server,
        GrpcClient(server.grpc_address) as client,
    ):
        for rows in 3, 40, 700:
            optimizer.zero_grad()
            module(**drawn(64))["logit"].square().mean().backward()
            optimizer.step()
            server.await_update(publisher.push())
            inputs = drawn(rows)
            expected = module(**inputs)["logit"].detach().cpu()
            arrays = {name: tensor.cpu().numpy() for name, tensor in inputs.items()}
            assert_close(server.infer("m", arrays).outputs["logit"], expected)
            raw = client.call("ModelInfer", infer_request("m", arrays)).raw_output_contents[1]
            assert_close(np.frombuffer(raw, np.float32).reshape(rows, 1).copy(), expected)


@pytest.mark.gpu
def test_reloads_give_the_gpus_memory_back(tmp_path):
    _, model = converted(Ranker, dim=4096, hidden=512)
    folder, reserved = store(model, tmp_path / "m"), []
    for _ in range(8):
        embserve.load(folder, device="cuda").infer(Ranker.inputs(40))
        release_memory()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]
