"""The checks that `mpsshim doctor` runs in a child process, where a crash does no harm.

The command line names a function and its arguments; each value that it yields is printed as JSON.
"""

import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from mpsshim.base import versions
from mpsshim.cli.subprocesses import MARK
from mpsshim.runtime import discovery


def device() -> Iterator[dict[str, Any]]:
    """The versions of torch and macOS, and whether there is an `mps` device."""
    import torch

    yield {
        "torch": str(torch.__version__),
        "macos": versions.macos_version(),
        "mps": versions.mps_responds(),
        "simulated": versions.is_simulated(),
    }


def probe(name: str) -> Iterator[str | None]:
    """Run a patch's probe, if it has one, and yield its error or None."""
    patch = discovery.discover().patches[name]
    importlib.import_module("torch")
    importlib.import_module(patch.target)
    code = importlib.import_module(patch.code)
    if not hasattr(code, "probe"):
        return
    try:
        code.probe()
    except Exception as error:
        yield f"{type(error).__name__}: {(str(error).strip() or 'wrong values').splitlines()[0]}"
    else:
        yield None


def upgrades() -> Iterator[dict[str, list[str]]]:
    """The faults that each newer release would cure."""
    release, macos = _machine()

    from mpsshim.cli.upgrades import cures

    yield cures(release, macos)


def _machine() -> tuple[tuple[int, int], tuple[int, int]]:
    """The releases of torch and macOS."""
    import torch  # noqa: F401 - first, since the patches that it triggers import `internals` too

    from mpsshim_simulator.versions import parse_macos, torch_version

    if (macos := parse_macos(versions.macos_version() or "")) is None:
        raise RuntimeError("the version of macOS is not known")
    return torch_version(), macos


def assumptions(first: str) -> Iterator[dict[str, Any]]:
    """Run the simulator's cases on the live device, from the one at index `first`.

    Each case's name is yielded before it runs, so that the parent knows which one aborted.
    """
    release, macos = _machine()

    from mpsshim.pytorch import internals
    from mpsshim_simulator import cases, ops

    for name in list(cases.CASES)[int(first) :]:
        fails = cases.is_assumed_to_fail(name, release, macos)
        yield {"name": name, "assumed_to_fail": fails, "may_pass": cases.may_pass(name)}
        yield {"failure": cases.failure(name)}
    registered = internals.ops_with_kernel("MPS")
    assumed = (op for op, kind in ops.kernels(release).items() if kind == "compute")
    absent = sorted({f"aten::{op}" for op in assumed}.difference(registered))
    yield {"name": "listed_kernels_exist", "assumed_to_fail": False, "may_pass": False}
    yield {"failure": f"no kernel for {', '.join(absent)}" if absent else None}


if __name__ == "__main__":
    for answer in globals()[sys.argv[1]](*sys.argv[2:]):
        print(f"\n{MARK}{json.dumps(answer)}", flush=True)
