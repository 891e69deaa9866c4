"""One row of the tables of faults."""

from typing import Literal, NamedTuple

from ..versions import EARLIEST, LATEST, Version

Effect = Literal[
    "RuntimeError",  # raise this, with the row's message
    "NotImplementedError",
    "zeros",  # return zeros
    "ignore_strides",  # read the input in storage order
    "no_write",  # leave the in-place target as it was
    "late_read",  # read a non-blocking copy's source after it may have been freed
]


class Fault(NamedTuple):
    """One way in which some ops fail. Rows that share a name are switched together."""

    name: str
    ops: str  # names without overloads, separated by spaces
    condition: str  # names in `csrc/*_conditions.h`, separated by spaces; all must hold
    effect: Effect
    message: str = ""
    first: Version = EARLIEST  # the first and last releases of torch that have the fault
    last: Version = LATEST
    macos_from: Version = EARLIEST
    macos_below: Version = LATEST

    def exists_in(self, torch_version: Version, macos: Version) -> bool:
        """Whether a Mac with these versions has the fault."""
        in_torch = self.first <= torch_version <= self.last
        return in_torch and self.macos_from <= macos < self.macos_below
