"""Builds and runs the C++ tests: under each sanitizer, and on emulated processors."""

import os
import platform
import shutil
import subprocess

import pytest

from embserve.machine import usable_cpus
from tests.helpers.tools import PATH, ROOT, missing, tool

pytestmark = pytest.mark.native
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from an x86-64 host")
AS_ONE_FILE = "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0"


def build(name, *options):
    folder, env = ROOT / "build" / f"native-{name}", os.environ | {"PATH": PATH}
    for command in (
        ["-S", ROOT, "-B", folder, "-G", "Ninja", *options],
        ["--build", folder, "--parallel", str(usable_cpus())],
    ):
        result = subprocess.run([tool("cmake"), *command], env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder / "tests" / "native" / "native_tests"


def run(*command):
    """Returns the instruction sets that the tests ran on."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "passed " in result.stdout
    return [line.split()[1] for line in result.stdout.splitlines() if line.startswith("isa ")]


def sanitized(sanitizer, tmp_path):
    # Sanitizers fail at start where the kernel randomizes addresses more than they allow for.
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    if not shutil.which("setarch") or subprocess.run([*fixed_addresses, "true"]).returncode:
        fixed_addresses = []
    probe = [
        os.environ.get("CXX", "c++"),
        "-xc++",
        f"-fsanitize={sanitizer}",
        "-o",
        tmp_path / "a",
        "-",
    ]
    if (
        subprocess.run(probe, input=b"int main() {}").returncode
        or subprocess.run([*fixed_addresses, tmp_path / "a"]).returncode
    ):
        missing(f"needs a compiler and a kernel that can run -fsanitize={sanitizer}")
    tests = build(sanitizer.split(",")[0], f"-DEMBSERVE_SANITIZE={sanitizer}", AS_ONE_FILE)
    return [*fixed_addresses, tests]


@pytest.fixture(scope="module")
def optimized():
    return build("release")


def test_as_shipped(optimized):
    run(optimized)


def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    run(*sanitized("address,undefined", tmp_path))


def test_under_thread_sanitizer(tmp_path):
    run(*sanitized("thread", tmp_path), "threads_")


@on_x86
@pytest.mark.parametrize(
    ("cpu", "isas"), [("qemu64", ["portable"]), ("Haswell", ["portable", "avx2"])]
)
def test_on_an_older_x86(optimized, cpu, isas):
    assert run(tool("qemu-x86_64"), "-cpu", cpu, optimized, "kernel_", "fuzzed_") == isas


@on_x86
def test_on_arm():
    emulator = tool("qemu-aarch64")
    tests = build(
        "arm",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={tool('aarch64-linux-gnu-g++')}",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O0",
        "-DCMAKE_EXE_LINKER_FLAGS=-static",
        AS_ONE_FILE,
    )
    assert run(emulator, tests, "kernel_", "fuzzed_", "log_") == ["portable", "neon"]
