"""The patches' rows and the simulator's, joined by name, agree on the releases that have a fault."""

import itertools

import pytest

from mpsshim.patches import kernel_bugs, kernel_limits
from mpsshim_simulator.faults import BUGS, FAULTS, REFUSALS

RELEASES = [(2, minor) for minor in range(4, 17)]
MACOS = [(13, 2), (13, 3), (14, 0), (14, 4), (15, 0), (15, 1), (26, 0), (27, 0)]
MACHINES = list(itertools.product(RELEASES, MACOS))
# The simulator has these in its device check and its convolution kernel, not in a table.
IN_NO_TABLE = {"mixed_devices", "huge_convolution"}
EACH_FAULT = [
    pytest.param(fault, rows, id=fault.name)
    for faults, rows in ((BUGS, kernel_bugs.ROWS), (REFUSALS, kernel_limits.ROWS))
    for fault in faults
]


@pytest.mark.parametrize(("fault", "rows"), EACH_FAULT)
def test_a_row_acts_wherever_the_simulator_has_the_fault(fault, rows):
    rows = [row for row in rows if fault.name in row.name.split()]
    if not fault.effect.endswith("Error"):  # only what raises can be retried
        rows = [row for row in rows if not row.retried]
    for machine in MACHINES:
        if fault.exists_in(*machine):
            assert any(row.is_needed(machine) for row in rows), machine


@pytest.mark.parametrize("row", [*kernel_bugs.ROWS, *kernel_limits.ROWS], ids=lambda row: row.name)
def test_a_row_acts_nowhere_else_and_links_its_evidence(row):
    assert row.link.startswith("https://github.com/pytorch/pytorch/")
    names = set(row.name.split())
    faults = [fault for fault in FAULTS if fault.name in names]
    assert names and names - IN_NO_TABLE == {fault.name for fault in faults}
    acts_on = [machine for machine in MACHINES if row.is_needed(machine)]
    assert acts_on
    # A retry does nothing to a call that works, so it may hold for every release.
    if faults and not (row.retried and acts_on == MACHINES):
        assert not [m for m in acts_on if not any(fault.exists_in(*m) for fault in faults)]


@pytest.mark.parametrize("fault", [f for f in REFUSALS if f.ops], ids=lambda fault: fault.name)
def test_each_release_has_a_row_for_the_ops_that_refuse(fault):
    for machine in MACHINES:
        rows = [row for row in kernel_limits.ROWS if row.is_needed(machine)]
        paths = " ".join(f"{row.ops} {row.functions}" for row in rows).split()
        covered = {part for path in paths for part in path.split(".")}
        covered |= {"_convolution"} if "convolution" in covered else set()  # which calls it
        assert covered & set(fault.ops.split()) or not fault.exists_in(*machine), machine


def test_torch_2_4_has_the_stride_bugs_of_macos_14_everywhere():
    (fills,) = (row for row in kernel_bugs.ROWS if row.name == "random_fill_strides")
    assert fills.is_needed(((2, 4), (26, 0))) and not fills.is_needed(((2, 5), (26, 0)))
