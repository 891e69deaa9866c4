"""The simulator and the shim against PyTorch's own record of what fails on its Macs."""

import json

import pytest
from helpers import ROOT, TORCH, command

pytestmark = [
    pytest.mark.simulator,
    pytest.mark.skipif(TORCH != 13, reason="the causes in the record were read for torch 2.13"),
]

_NO_CAUSE = "listed with no cause, although nanmedian, which it calls, passes"
PASS_ON_THE_SIMULATOR = {
    "arange uint8": "the sample starts below zero, and that conversion to uint8 is undefined",
    "linalg.householder_product float32": "its gradient test is listed with no cause",
    "linalg.pinv.singular complex64": "a Mac fails in the QR that makes the sample; here the CPU makes it",
    "masked.median bfloat16": _NO_CAUSE,
    "masked.median float16": _NO_CAUSE,
    "masked.median float32": _NO_CAUSE,
    "nn.functional.conv_transpose2d bfloat16": "no cause is given; float16 passes, so likely rounding",
}


@pytest.mark.slow
def test_the_simulator_fails_where_a_mac_does_and_the_shim_repairs_it(request):
    options = ["--exhaustive"] * request.config.getoption("--exhaustive")
    outcomes = json.loads(command(ROOT / "tests/end_to_end/sweeps/mac_record.py", *options).stdout)
    assert len(outcomes) == 308 and len(PASS_ON_THE_SIMULATOR) <= 10
    assert {name for name, how in outcomes.items() if not how["bare"]} == set(PASS_ON_THE_SIMULATOR)
    assert not {name: how["patched"] for name, how in outcomes.items() if how["patched"]}
