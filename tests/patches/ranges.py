"""Compare the releases in which the simulator has a fault with those in which a patch avoids it."""

import itertools

from mpsshim_simulator.faults import FAULTS

RELEASES = [(2, minor) for minor in range(4, 17)]
MACOS = [(13, 2), (13, 3), (14, 0), (14, 4), (15, 0), (15, 1), (26, 0), (27, 0)]


def disagreements(names, rows, start):
    """Where the simulator's faults with these names and the rows whose text starts so differ."""
    faults = [fault for fault in FAULTS if fault.name in names.split()]
    rows = [row for row in rows if row.fault.startswith(start)]
    assert rows and {fault.name for fault in faults} == set(names.split())
    return [
        machine
        for machine in itertools.product(RELEASES, MACOS)
        if any(fault.exists_in(*machine) for fault in faults)
        != any(row.is_needed_on(*machine) for row in rows)
    ]
