"""Judge the simulator and the shim by PyTorch's own `test_mps.py`, which real Macs pass.

`nox -s pytorch_tests` runs this in an environment with conda-forge's torch, whose package carries the
file. pytest loads this module as a plugin too.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from xml.etree import ElementTree

import pytest

# The first three go through the OpInfo database, as our own sweeps do.
LEFT_OUT = ("TestConsistency", "TestErrorInputs", "TestCommon", "large")
EXPLAINED = {
    "*.test_index_put_deterministic": "it expects racing writes, and the CPU writes in order",
    "TestLogical.test_min_max*": "it draws booleans up to 100, which only the CPU refuses",
    "*.test_sdpa_mask_fp16_L6_S17_*": "it indexes out of bounds, which only the CPU notices",
    "*.test__int4_mm_*": "the simulator has no kernels for packed 4-bit weights",
    "TestMetalLibrary.*": "the simulator has no Metal shaders",
    "TestMPS.test_mps_allocator_module": "it needs the earlier tests to have left no tensor",
    "TestMPS.test_normal": "the CPU has no kernel for integers",
    "TestMPS.test_sqrt": "the CPU has no kernel for complex32",
    "*.test_nll_loss_backward": "the CPU refuses a total weight of another dtype",
}
EXPECT_A_REFUSAL = dict.fromkeys(
    (
        "TestFallbackWarning.*",
        "*.test_isin_asserts",
        "*.test_conv_raises_error",
        "*.test_double_error",
    ),
    "it expects a refusal",
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """An abort fails its own test, and not the run."""
    import mpsshim_simulator

    with mpsshim_simulator.surviving_aborts():
        return (yield)


def outcomes(folder, **variables):
    """The number of tests that ran, and the names of those that failed."""
    paths = {"PATH": folder, "PYTHONPATH": Path(__file__).parent}
    variables |= {
        name: f"{path}{os.pathsep}{os.environ.get(name, '')}" for name, path in paths.items()
    }
    selection = " and ".join(f"not {word}" for word in LEFT_OUT)
    options = ("-p", Path(__file__).stem, "-q", "--tb=line", "--junitxml=results.xml")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", selection, "test_mps.py"],
        cwd=folder,
        env=os.environ | {"MPSSHIM_SIMULATE": "1", "OMP_NUM_THREADS": "1"} | variables,
    )
    if done.returncode not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit("pytest could not run test_mps.py")
    tests = ElementTree.parse(folder / "results.xml").findall(".//testcase")
    ran = [test for test in tests if test.find("skipped") is None]
    failed = (
        test for test in ran if test.find("failure") is not None or test.find("error") is not None
    )
    return len(ran), {f"{t.get('classname').rpartition('.')[2]}.{t.get('name')}" for t in failed}


def explain(tests, reasons):
    """Print why each fails, and return those for which there is no reason."""
    unexplained = []
    for test in sorted(tests):
        reason = next((why for pattern, why in reasons.items() if fnmatch(test, pattern)), None)
        print(f"  {test}: {reason or 'NOT EXPLAINED'}")
        unexplained += [] if reason else [test]
    return unexplained


def main():
    (record,) = Path(sys.prefix, "conda-meta").glob("pytorch-[0-9]*.json")
    package = Path(json.loads(record.read_text("utf-8"))["extracted_package_dir"])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copy(package / "info/test/test/test_mps.py", folder)
        sysctl = folder / "sysctl"  # the file asks it for the Mac's memory, to skip tests by
        sysctl.write_text(f"#!/bin/sh\necho {8 * 2**30}\n", "utf-8")
        sysctl.chmod(0o755)
        count, bare = outcomes(folder, MPSSHIM="0")
        _, shimmed = outcomes(folder, MPSSHIM="1", MPSSHIM_LOG="quiet")
    print(f"\nOf {count} tests, the simulator fails {len(bare)}:")
    unexplained = explain(bare, EXPLAINED)
    print(f"With the shim, {len(shimmed - bare)} more fail:")
    return int(bool(unexplained + explain(shimmed - bare, EXPECT_A_REFUSAL)))


if __name__ == "__main__":
    sys.exit(main())
