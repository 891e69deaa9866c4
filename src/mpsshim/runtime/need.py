"""Whether this machine needs a patch. The manager, the hints and `mpsshim list` all ask here."""

from mpsshim.base import versions
from mpsshim.patching.patch import Patch


def why_not_needed(patch: Patch) -> str | None:
    """The reason that the patch would change nothing here; None if it is needed."""
    if not (versions.mps_available() or (patch.serves_cuda and versions.is_cuda_build())):
        return "no MPS device"
    if patch.versions and not versions.matches(version := version_of(patch), patch.versions):
        return f"only {patch.package}{patch.versions} needs it, and this is {version}"
    return None


def untested(patch: Patch) -> str | None:
    """A note if the installed library is not a release that the patch is tested on."""
    if patch.tested and not versions.matches(version := version_of(patch), patch.tested):
        return f"tested on {patch.package}{patch.tested}, and this is {version}"
    return None


def version_of(patch: Patch) -> str | None:
    """The installed version of the library that the patch changes."""
    return versions.version_of(patch.distribution or patch.package)
