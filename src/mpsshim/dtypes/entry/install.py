"""Put wrappers on every call by which a dtype can reach MPS.

`narrow_float64` and `kernel_limits` each claim their dtypes, and share one set of wrappers.
"""

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry import checkpoints, factories, methods
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import first_use, internals


@shared
def wrap_entry_points(edits: Edits) -> None:
    methods.install(edits)
    factories.install(first_use.deferred(edits))
    internals.optional(edits, "checkpoints", checkpoints.install)
    internals.optional(edits, "the precision check")
    internals.optional(edits, "containers")
    internals.optional(edits, "the identity of wrapped functions")


def serve_exact(edits: Edits) -> None:
    """Make `exact` work for a patch that relies on it, without turning narrowing on."""
    policy.claim(edits, DOUBLES, exact_only=True)
    wrap_entry_points(edits)
