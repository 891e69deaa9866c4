"""Which of this machine's faults a newer torch or macOS would cure, by the patches' own rows."""

from mpsshim.ops.workarounds import Version
from mpsshim.patches import kernel_bugs
from mpsshim.patches.kernel_limits import rows as limits
from mpsshim.pytorch import quirks

NEWEST_TORCH: Version = (2, 16)  # that the rows were read for
_ROWS = (*kernel_bugs.ROWS, *limits.ROWS)
_OF_THE_BACKEND = ("two threads at once can crash", "a GPU that runs out of memory gives zeros")


def cures(torch: Version, macos: Version) -> dict[str, list[str]]:
    """Each fault under the first release of torch that is free of it, or else the first macOS."""
    releases = [(2, minor) for minor in range(4, NEWEST_TORCH[1] + 1) if (2, minor) > torch]
    systems = sorted(
        {row.macos_below for row in _ROWS if row.macos_below and row.macos_below > macos}
    )
    upgrades = {f"torch {new[0]}.{new[1]}": (new, macos) for new in releases}
    upgrades |= {f"macOS {new[0]}.{new[1]}": (torch, new) for new in systems}
    found, left = {}, _faults((torch, macos))
    for name, machine in upgrades.items():
        staying = _faults(machine)
        found[name] = [fault for fault in left if fault not in staying]
        left = [fault for fault in left if fault in staying]
    if (fixed := f"torch {quirks.THREADS_AND_MEMORY_FIXED_IN}") in found:
        found[fixed] += _OF_THE_BACKEND
    return {name: faults for name, faults in found.items() if faults}


def _faults(machine: tuple[Version, Version]) -> list[str]:
    return list(dict.fromkeys(row.fault for row in _ROWS if row.is_needed(machine)))
