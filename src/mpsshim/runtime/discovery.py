"""Find the patches: the built-in ones, and those that other packages offer by entry point."""

import contextlib
import functools
import os
import re
import sys
from typing import Any, NamedTuple

from mpsshim.base import settings
from mpsshim.base.stderr import warn
from mpsshim.patches import BUILT_IN
from mpsshim.patching.patch import Patch

ENTRY_POINT_GROUP = "mpsshim.patches"


class Found(NamedTuple):
    patches: dict[str, Patch]
    broken: dict[str, str]  # why each entry point that gave no usable patch did not


@functools.cache
def discover() -> Found:
    """Every patch by name, in the order in which their wrappers nest."""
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
    return Found(patches, broken)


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
    """Whether a package here names our group. Parsing all entry points adds 1.5% to start-up."""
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
