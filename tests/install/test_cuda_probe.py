"""The check of a GPU asks the GPU that was named. Stand-ins play a machine that has two."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

import embserve
from embserve.cli.info import info
from embserve.tables import cuda
from tests.helpers.tools import ROOT, tool

# As in the real runtime, each thread starts on device 0, and switching or using makes a context.
RUNTIME = """
#include <cstdio>
enum cudaError_t { cudaSuccess, cudaErrorNoKernelImageForDevice };
struct cudaFuncAttributes {};
inline thread_local int current = 0;
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "no kernel image"; }
inline cudaError_t cudaGetDevice(int* device) { *device = current; return cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) {
  printf("context on %d\\n", current = device);
  return cudaSuccess;
}
inline cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  printf("context on %d\\n", current);
  return current == 1 ? cudaSuccess : cudaErrorNoKernelImageForDevice;
}
"""
PROGRAM = """
#include "tables/cuda/device.h"
int main(int, char** words) {
  printf("%s", embserve::cuda::why_not_runnable(nullptr, std::stoi(words[1])).c_str());
}
"""


@pytest.mark.slow
def test_the_probe_makes_a_context_on_the_named_device_only(tmp_path):
    (tmp_path / "cuda_runtime_api.h").write_text(RUNTIME)
    (tmp_path / "probe.cpp").write_text(PROGRAM)
    flags = "-std=c++20", "-pthread", "-I.", f"-I{ROOT / 'csrc'}"
    subprocess.run([tool("c++"), *flags, "probe.cpp", "-o", "probe"], cwd=tmp_path, check=True)

    def probe(device):
        return set(subprocess.check_output([tmp_path / "probe", device], text=True).splitlines())

    assert probe("1") == {"context on 1"}
    assert probe("0") == {"context on 0", "CUDA: no kernel image"}


def test_a_gpu_is_usable_beside_one_that_is_not(monkeypatch, capsys):
    extension = SimpleNamespace(why_no_device=str, why_unusable=["too old", ""].__getitem__)
    monkeypatch.setattr(embserve, "_cuda", extension, raising=False)
    monkeypatch.setattr(cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    assert cuda.why_unusable(1) is cuda.why_unusable() is None
    assert cuda.why_unusable(0) == "cuda:0 can't run embserve's kernels: too old"
    assert cuda.why_unusable(2) == "there is no cuda:2, only 2 GPUs"
    info()
    assert "kernels: too old, Tesla T4" in capsys.readouterr().out
