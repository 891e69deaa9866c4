"""`mpsshim list`: every patch and variable, with its value and whether it is needed here."""

import argparse
import contextlib
import importlib.util

from mpsshim.base import settings
from mpsshim.cli.output import print_table
from mpsshim.patching.patch import Patch
from mpsshim.runtime import discovery, need


def main(options: argparse.Namespace) -> int:
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
    patches, broken = discovery.discover()
    rows = [
        (name, settings.variable_of(name), _value(patch), _need(patch), patch.summary)
        for name, patch in patches.items()
    ]
    rows += [(name, "", "", "failed", why) for name, why in broken.items()]
    print_table("Patches", ("patch", "variable", "value", "needed here", "job"), rows)
    print_table(
        "Variables",
        ("variable", "value", "takes", "meaning"),
        [
            (v.name, settings.read(v.name) or "(unset)", v.values, v.meaning)
            for v in settings.VARIABLES
            if v.is_for_users
        ],
    )
    return 0


def is_installed(patch: Patch) -> bool:
    return importlib.util.find_spec(patch.package) is not None


def _value(patch: Patch) -> str:
    return settings.mode(patch.name) or f"{patch.default} (default)"


def _need(patch: Patch) -> str:
    if not is_installed(patch):
        return f"no: {patch.package} is not installed"
    if reason := need.why_not_needed(patch):
        return f"no: {reason}"
    return "opt-in" if patch.default == "off" else "yes"
