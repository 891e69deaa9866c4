"""Kernels that refuse some inputs or get them wrong, and the releases in which they do."""

from .bugs import BUGS
from .refusals import REFUSALS
from .row import Effect, Fault

__all__ = ["BUGS", "FAULTS", "REFUSALS", "Effect", "Fault"]

FAULTS = (*REFUSALS, *BUGS)  # of the rows that match a call, the first applies
