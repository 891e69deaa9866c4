"""The `processes` patch."""

from mpsshim.patching.edits import Edits


def apply(edits: Edits) -> None:
    pass
