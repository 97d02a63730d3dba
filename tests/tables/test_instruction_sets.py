"""The built extension on each instruction set, forced or emulated."""

import os
import platform
import subprocess
import sys

import pytest

from embserve import _native
from tests.helpers.tools import ROOT, tool

# Without torch or NumPy, which need more of a processor than the extension does.
POOL_TWO_ROWS = """
from array import array
from embserve import _native
rows, ids, offsets = array("f", range(48)), array("q", [0, 2]), array("q", [0, 2])
out = array("f", [0] * 16)
at = lambda values: values.buffer_info()[0]
plan = _native.LookupPlan()
plan.add(at(rows), 3, 16, "fp32", "mean")
plan.lookup(1, at(ids), True, 2, at(offsets), True, 0, at(out), 16, 1)
print(_native.isa(), out == rows[16:32])
"""


@pytest.mark.parametrize("isa", _native.supported_isas()[:-1])
@pytest.mark.slow
def test_the_slower_builds_pass_the_same_tests(isa):
    # The compiler's other tests are about the programs that it writes, which no build changes.
    dense = "a_random_graph or a_dlrm_computes or a_transpose or bf16_rounds"
    tests = ["tests/tables/test_lookup.py", "tests/compiler/dense", "-m", "not gpu"]
    tests += ["-k", f"(test_lookup and not wide_rows) or {dense}"]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"EMBSERVE_ISA": isa}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout


@pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from an x86-64 host")
@pytest.mark.parametrize(("cpu", "isa"), [("qemu64", "portable"), ("Haswell", "avx2")])
def test_the_extension_picks_what_the_processor_has(cpu, isa):
    command = [tool("qemu-x86_64"), "-cpu", cpu, sys.executable, "-c", POOL_TWO_ROWS]
    printed = subprocess.check_output(command, env=os.environ | {"EMBSERVE_ISA": ""}, text=True)
    assert printed.split() == [isa, "True"]
