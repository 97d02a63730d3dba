"""What the build does about each kind of nvcc. These tests configure, and compile no C++."""

import os
import re
import shutil
import subprocess
import sys

import nanobind
import pytest

from embserve import ModelError, _native
from embserve.cli.info import info
from embserve.runtime.runners.placement import choose_device
from embserve.tables import cuda
from tests.helpers.tools import ROOT, tool

pytestmark = pytest.mark.slow

# The system's CMake comes first, since pip uses it too, and it may be old.
CMAKE = shutil.which("cmake", path=os.defpath) or "cmake"
RELEASE = 'case $1 in --version) echo "Cuda compilation tools, release {}, V0"; exit;; esac\n'


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """One folder serves all tests, as it does for a user who mends nvcc and tries again."""
    return tmp_path_factory.mktemp("build")


def configure(build, mode, nvcc, *flags):
    """`nvcc` is the text of a shell script."""
    script = build / "nvcc"
    script.write_text(f"#!/bin/sh\n{nvcc}\n")
    script.chmod(0o755)
    (build / "why_no_cuda.txt").unlink(missing_ok=True)
    command = [
        *(tool(CMAKE), "-S", ROOT, "-B", build, "-DSKBUILD=ON", f"-DEMBSERVE_CUDA={mode}"),
        *(f"-DPython_EXECUTABLE={sys.executable}", f"-Dnanobind_DIR={nanobind.cmake_dir()}"),
        *("-DCMAKE_CUDA_ARCHITECTURES=", *flags),
    ]
    env = os.environ | {"CUDACXX": str(script)}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def assert_installs_for_the_cpu(build, result, words):
    assert result.returncode == 0, result.stderr
    reason = (build / "why_no_cuda.txt").read_text()
    assert words in reason and "\n" not in reason
    assert f"Building for the CPU only, because {reason}" in result.stderr
    installed = (build / "cmake_install.cmake").read_text()
    assert "why_no_cuda.txt" in installed and "/_cuda." not in installed


@pytest.mark.parametrize(
    ("nvcc", "words"),
    [
        (RELEASE.format("11.8"), "is release 11.8, which is older than 12"),
        ("echo 'nvcc: libfoo.so: cannot open' >&2; exit 127", "libfoo.so: cannot open"),
        (RELEASE.format("12.0") + "exit 1", "could not compile the kernels: CMake Error"),
    ],
    ids=["old", "broken", "silent"],
)
def test_a_bad_nvcc_gives_a_cpu_build_unless_cuda_is_required(build, nvcc, words):
    assert_installs_for_the_cpu(build, configure(build, "AUTO", nvcc), words)
    required = configure(build, "ON", nvcc)
    assert required.returncode != 0
    assert re.search(f"EMBSERVE_CUDA is ON, but .*{words}", " ".join(required.stderr.split()))


def test_an_unsupported_host_compiler_gives_a_cpu_build(build):
    result = configure(build, "AUTO", f'exec {tool("nvcc")} -Xcompiler=-D__GNUC__=99 "$@"')
    assert_installs_for_the_cpu(build, result, "unsupported GNU version")


def test_an_unknown_architecture_gives_a_cpu_build(build):
    nvcc = f'exec {tool("nvcc")} "$@"'
    result = configure(build, "AUTO", nvcc, "-DCMAKE_CUDA_ARCHITECTURES=80;11")
    assert_installs_for_the_cpu(build, result, "Unsupported gpu architecture 'compute_11'")


def test_an_nvcc_that_fails_only_on_our_kernels_gives_a_cpu_build(build):
    refuse = 'case "$*" in *lookup.cu*) echo "tile.h(7): error: no; not [that"; exit 1;; esac\n'
    result = configure(build, "AUTO", f'{refuse}exec {tool("nvcc")} "$@"')
    assert_installs_for_the_cpu(build, result, "kernels: tile.h(7): error: no; not [that")


def test_the_kernels_compile_for_the_t4_with_no_warning(build):
    nvcc = f'exec {tool("nvcc")} "$@"'
    result = configure(build, "AUTO", nvcc, "-DCMAKE_CUDA_ARCHITECTURES=75-real")
    assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    assert "/_cuda." in (build / "cmake_install.cmake").read_text()


def test_off_runs_no_nvcc(build):
    assert_installs_for_the_cpu(build, configure(build, "OFF", "exit 1"), "EMBSERVE_CUDA was OFF")


def test_info_and_the_refusal_of_a_gpu_give_the_recorded_reason(tmp_path, monkeypatch, capsys):
    (tmp_path / "why_no_cuda.txt").write_text("nvcc is release 11.8")
    monkeypatch.setattr(cuda, "is_built", lambda: False)
    monkeypatch.setattr(_native, "__file__", str(tmp_path / "_native.so"))
    expected = "built without CUDA, because nvcc is release 11"
    info()
    assert expected in capsys.readouterr().out
    with pytest.raises(ModelError, match=expected):
        choose_device("cuda")


def test_pip_and_the_image_build_for_the_t4_and_keep_ptx_for_newer_cards():
    project = (ROOT / "csrc/tables/cuda/CMakeLists.txt").read_text()
    default = re.search(r"set\(CMAKE_CUDA_ARCHITECTURES (.*)\)", project)[1].split()
    assert {"75-real", "80-virtual"} <= set(default)
    assert f'CUDAARCHS="{";".join(default)}"' in (ROOT / "Dockerfile").read_text()


def test_the_cuda_image_finds_the_driver_where_gke_mounts_it():
    stage = (ROOT / "Dockerfile").read_text().split(" AS cuda\n")[1].split("\nFROM ")[0]
    exports = re.findall(r"^ENV (.*)", stage.replace("\\\n", ""), re.M)
    script = f"export {' '.join(exports)}; echo $LD_LIBRARY_PATH $PATH"
    found = subprocess.check_output(["/bin/sh", "-c", script], env={"PATH": "/bin"}, text=True)
    assert found.split() == ["/usr/local/nvidia/lib64", "/bin:/usr/local/nvidia/bin"]
