"""Let a library's patch choose exact float64 for the whole process."""

from mpsshim.dtypes import modes
from mpsshim.dtypes.entry.install import serve_exact
from mpsshim.patching.edits import Edits


def keep_float64(edits: Edits) -> None:
    """Make `auto` mean `exact` for the whole process, whichever other patches are on.

    It is for a library that takes its precision from the user's tensors. Those are made before any
    call into the library, so a region round its functions would come too late.
    """
    serve_exact(edits)
    modes.choose_exact(edits)
