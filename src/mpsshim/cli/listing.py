"""`mpsshim list`: every patch and variable, with its value and whether it is needed here."""

import argparse
import contextlib
import importlib.util

from mpsshim.base import settings, tables
from mpsshim.cli.output import print_heading, print_wrapped
from mpsshim.patching.patch import Patch
from mpsshim.runtime import discovery, need

_INDENT = 4


def main(options: argparse.Namespace) -> int:
    with contextlib.suppress(ImportError):
        importlib.import_module("torch")
    print_wrapped("Settings.")
    print()
    for variable in settings.VARIABLES:
        if variable.is_for_users:
            print_wrapped(f"{variable.name}  {settings.read(variable.name) or '(unset)'}")
            print_wrapped(f"{variable.meaning} It takes {variable.values}.", indent=_INDENT)
    print_heading("Patches. Set a patch's variable to auto, on or off.")
    print()
    _print_patches()
    return 0


def is_installed(patch: Patch) -> bool:
    return importlib.util.find_spec(patch.package) is not None


def _print_patches() -> None:
    """Print a row for each patch, and below the row what it does."""
    patches, broken = discovery.discover()
    rows, texts = [], []
    for name, patch in patches.items():
        reason = _why_not_needed(patch)
        needed = "no" if reason else "opt-in" if patch.default == "off" else "yes"
        value = settings.mode(name) or f"{patch.default} (default)"
        rows.append((name, settings.variable_of(name), value, needed))
        texts.append(f"{patch.summary} (not needed: {reason})" if reason else patch.summary)
    rows += [(name, "", "", "failed") for name in broken]
    texts += broken.values()
    header, *lines = tables.as_text(("PATCH", "VARIABLE", "VALUE", "NEEDED HERE"), rows).split("\n")
    print(header)
    for line, text in zip(lines, texts, strict=True):
        print(line)
        print_wrapped(text, indent=_INDENT)


def _why_not_needed(patch: Patch) -> str | None:
    if not is_installed(patch):
        return f"{patch.package} is not installed"
    return need.why_not_needed(patch)
