"""What `mpsshim doctor` asks of a child process. Each question yields its answers."""

import importlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from mpsshim.base import versions
from mpsshim.cli.subprocesses import MARK
from mpsshim.runtime import discovery


def device() -> Iterator[dict[str, Any]]:
    import torch

    yield {
        "torch": str(torch.__version__),
        "macos": versions.macos_version(),
        "mps": versions.mps_available(),
        "simulated": versions.is_simulated(),
    }


def probe(name: str) -> Iterator[str | None]:
    """The probe's error, or None."""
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


def assumptions(first: str) -> Iterator[dict[str, Any]]:
    """Each case is announced before it runs, so that an abort can be laid at its door."""
    import torch

    from mpsshim.pytorch import internals
    from mpsshim_simulator import cases, ops

    minor = int(torch.__version__.split(".")[1])
    major, _, rest = (versions.macos_version() or "").partition(".")
    macos = (int(major), int(rest.partition(".")[0] or 0))
    for name in list(cases.CASES)[int(first) :]:
        yield {"name": name, "assumed_to_fail": cases.is_assumed_to_fail(name, minor, macos)}
        yield {"failure": cases.failure(name)}
    registered = internals.ops_with_kernel("MPS")
    assumed = (op for op, kind in ops.kernels(minor).items() if kind == "compute")
    absent = sorted({f"aten::{op}" for op in assumed}.difference(registered))
    yield {"name": "listed_kernels_exist", "assumed_to_fail": False}
    yield {"failure": f"no kernel for {', '.join(absent)}" if absent else None}


if __name__ == "__main__":
    for answer in globals()[sys.argv[1]](*sys.argv[2:]):
        print(f"\n{MARK}{json.dumps(answer)}", flush=True)
