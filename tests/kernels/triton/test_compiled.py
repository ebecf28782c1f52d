"""What Triton's compiler makes of the kernels, for GPUs that need not be here. Each runs outside the interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[3]
OLDEST_TRITON = ROOT / ".venv/triton-3.6"
PATH = os.pathsep.join(map(str, [ROOT, ROOT / "tests"]))


def outside_the_interpreter(*arguments, script="compile_all.py", path=PATH):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "QGRAD_BACKEND")
    }
    command = [sys.executable, Path(__file__).with_name(script), *arguments]
    done = subprocess.run(command, env=environment | {"PYTHONPATH": path}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_kernel_compiles_exactly_without_spills_and_with_wide_loads(target):
    found = outside_the_interpreter("faults", target)
    source = "".join(path.read_text() for path in (ROOT / "qgrad/kernels/triton").rglob("*.py"))
    assert {each["kernel"] for each in found} == set(re.findall(r"def (\w+_kernel)\(\s*\w+: tl", source))
    assert [each for each in found if each["faults"]] == []


@pytest.mark.skipif(not OLDEST_TRITON.exists(), reason="make test-slow installs it")
def test_every_kernel_compiles_under_triton_3_6_too():
    path = os.pathsep.join([str(OLDEST_TRITON), PATH])
    assert outside_the_interpreter("version", path=path).startswith("3.6")
    assert [
        each for each in outside_the_interpreter("faults", "sm_90", "with one value", path=path) if each["faults"]
    ] == []
    assert outside_the_interpreter("miscompiled", path=path) == []


@pytest.mark.parametrize(("target", "expected"), [("sm_90", ["div.full", "fma"]), ("gfx942", ["fused"])])
def test_the_search_for_faults_finds_those_of_tritons_defaults(target, expected):
    found = " ".join(outside_the_interpreter("careless", target))
    assert all(fault in found for fault in expected), found


def test_the_compiler_reads_the_products_kernels_as_the_interpreter_does():
    assert outside_the_interpreter("miscompiled") == []


def test_a_sweep_over_widths_runs_one_kernel():
    assert set(outside_the_interpreter("sweeps").values()) == {1}


def test_the_probe_reaches_the_kernel_of_the_real_call():
    assert outside_the_interpreter("unprobed") == []


def test_a_repeated_coding_makes_at_most_25_python_calls():
    names = "q4.12", "q4.12:sr", "e4m3", "mxfp8", "int8", "nf4"
    found = outside_the_interpreter("calls", *names, script="without_a_driver.py")
    assert max(map(len, found.values())) <= 25 - 5  # Triton's real launcher makes up to five more


def test_a_kept_kernel_is_launched_as_triton_would_launch_it():
    compared, different = outside_the_interpreter("kept_launches", script="without_a_driver.py")
    assert compared > 30 and different == []
