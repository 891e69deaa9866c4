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
    "first_batch_only",  # leave zeros in the first result, after its first batch
    "multiplies_by_mask",  # give NaN in place of an infinity or NaN that should become zero
    "overwrites_source",  # of a copy
    "too_large",  # by a quarter, which stands for the stray memory in a sum
    "reads_ignored_input",  # and so passes on its NaNs
    "drops_bias",
    "loses_small_variance",
    "draws_zero",
    "draws_upper_bound",
    "no_dropout",
    "wrong_mask",
    "nan",
    "abort",  # print the row's message and end the process
    "segfault",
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
    about_strides: bool = False  # torch 2.4 then acts as on macOS 14: it has no strided path
    sometimes: bool = False  # on a Mac it depends on the chip or on luck, so its case may pass

    def exists_in(self, torch_version: Version, macos: Version) -> bool:
        """Whether a Mac with these versions has the fault."""
        if self.about_strides and torch_version < (2, 5):
            macos = min(macos, (14, 0))
        in_torch = self.first <= torch_version <= self.last
        return in_torch and self.macos_from <= macos < self.macos_below
