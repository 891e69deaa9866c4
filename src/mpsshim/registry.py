"""The Patch record, its states, and the discovery of other packages' patches."""

import contextlib
import dataclasses
import enum
import functools
import os
import re
import sys
from typing import Any, NamedTuple

from _mpsshim_boot import warn

from . import settings

ENTRY_POINT_GROUP = "mpsshim.patches"


class State(str, enum.Enum):
    PENDING = "pending"
    APPLIED = "applied"
    NOT_NEEDED = "not_needed"
    DISABLED = "disabled"
    FAILED = "failed"

    def __str__(self) -> str:
        return self.value


@dataclasses.dataclass(frozen=True)
class Patch:
    """What mpsshim knows of a patch before it loads the patch's code. Provisional.

    The module named by `code` defines `apply(edits)`. It may define `unneeded()`, which returns a
    reason not to apply it even when it is `on`, and `probe()`, which `mpsshim doctor` calls: it
    must raise without the patch and return with it.
    """

    name: str
    summary: str
    code: str
    target: str = "torch"  # the module whose import the patch waits for
    versions: str = ""  # the releases of the target's package that need it, as in "<2.8"
    default: str = "auto"
    errors: str = ""  # a regular expression for the error messages that it cures

    @property
    def package(self) -> str:
        return self.target.partition(".")[0]


class Status(NamedTuple):
    name: str
    state: State
    reason: str


@functools.cache
def discover() -> tuple[dict[str, Patch], dict[str, str]]:
    """Every patch by name, and why each entry point that gave no usable patch did not."""
    from .patches import BUILT_IN

    patches, broken = {patch.name: patch for patch in BUILT_IN}, {}
    for entry_point in _entry_points():
        try:
            patch = entry_point.load()
            _validate(patch, patches)
        except Exception as error:
            name = entry_point.value if entry_point.name in patches else entry_point.name
            broken[name] = f"entry point {entry_point.value}: {type(error).__name__}: {error}"
        else:
            patches[patch.name] = patch
    return patches, broken


def _entry_points() -> list[Any]:
    if not any(map(_may_offer_patches, sys.path)):
        return []
    import importlib_metadata

    try:
        return list(importlib_metadata.entry_points(group=ENTRY_POINT_GROUP))
    except Exception as error:  # some package's metadata is damaged
        warn(f"other packages' patches cannot be listed: {error!r}")
        return []


def _may_offer_patches(folder: str) -> bool:
    """A text search: parsing every package's entry points would add 3% to `import torch`."""
    try:
        names = os.listdir(folder or ".")
    except (OSError, TypeError):
        return os.path.isfile(str(folder))  # an archive
    for name in names:
        if name.endswith((".dist-info", ".egg-info")):
            path = os.path.join(folder, name, "entry_points.txt")
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if ENTRY_POINT_GROUP.encode() in file.read():
                    return True
    return False


def _validate(patch: object, others: dict[str, Patch]) -> None:
    if not isinstance(patch, Patch):
        raise TypeError(f"it is a {type(patch).__name__}, not an mpsshim.Patch")
    if not re.fullmatch(r"[a-z][a-z0-9_]*", patch.name):
        raise ValueError(f"the name {patch.name!r} must be lower-case letters, digits and _")
    variables = {variable.name for variable in settings.VARIABLES}
    if patch.name in others or settings.variable_of(patch.name) in variables:
        raise ValueError(f"the name {patch.name!r} is taken by another patch or by a setting")
    if patch.default not in ("auto", "on", "off"):
        raise ValueError(f"the default {patch.default!r} must be auto, on or off")
    re.compile(patch.errors)
