"""Kernels that refuse some inputs or get them wrong, and the releases in which they do."""

from .aborts import ABORTS
from .bugs import WRONG_KERNELS
from .refusals import REFUSALS
from .row import Effect, Fault

__all__ = ["BUGS", "FAULTS", "REFUSALS", "Effect", "Fault"]

BUGS = (*ABORTS, *WRONG_KERNELS)
FAULTS = (*REFUSALS, *BUGS)  # of the rows that match a call, the first applies
