"""Kernels that refuse some inputs or get them wrong, and the releases in which they do."""

from .aborts import ABORTS
from .bugs import WRONG_KERNELS
from .refusals import PROMOTIONS, REFUSALS
from .row import Effect, Fault

__all__ = ["BUGS", "FAULTS", "PROMOTIONS", "REFUSALS", "Effect", "Fault"]

BUGS = (*ABORTS, *WRONG_KERNELS)
FAULTS = (*REFUSALS, *PROMOTIONS, *BUGS)  # of the rows that match a call, the first applies
