"""What the tests share."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
_MAJOR, _MINOR = map(int, torch.__version__.split(".")[:2])
TORCH = 100 * (_MAJOR - 2) + _MINOR  # 2.13 is 13, and 3.0 is 100
SIMULATED = sys.platform != "darwin"
REFUSED = (TypeError, RuntimeError)

has_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch has none")
fuses_optimizers = pytest.mark.skipif(TORCH < 5, reason="torch 2.4 refuses fused=True on MPS")
keeps_strides = pytest.mark.skipif(TORCH < 5, reason="torch 2.4 has stride faults on every macOS")
builds_log_ndtr = pytest.mark.skipif(TORCH < 12, reason="without erfcx, log_ndtr needs the CPU")


def needs(*packages):
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(absent), reason=f"{absent} not installed")


def skip_unless_exhaustive(request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("it is long; pass --exhaustive")


def clean_environment(**variables):
    """With an mps device and no other setting of the shim's. None removes a variable."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MPSSHIM")}
    environment |= {"MPSSHIM_SIMULATE": "1"} if SIMULATED else {}
    return {k: str(v) for k, v in (environment | variables).items() if v is not None}


def command(*words, python=sys.executable, status=0, cwd=None, **variables):
    done = subprocess.run(
        [python, *map(str, words)],
        env=clean_environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert status is None or done.returncode == status, done.stdout + done.stderr
    return done


def run(code, *options, **settings):
    return command(*options, "-c", textwrap.dedent(code), **settings)


def script(path, code):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(code).lstrip("\n"))
    return path


def only(*names):
    """The variables that turn on these patches and no others."""
    from mpsshim.patches import BUILT_IN

    modes = {p.name: "on" if p.default == "off" else "auto" for p in BUILT_IN if p.name in names}
    return {"MPSSHIM": 1} | {
        f"MPSSHIM_{p.name.upper()}": modes.get(p.name, "off") for p in BUILT_IN
    }


def enable_alone(name):
    """Turn on one patch as it is by default, with only the remedies that this release needs."""
    import mpsshim

    with pytest.MonkeyPatch.context() as patched:
        for variable, value in only(name).items():
            patched.setenv(variable, str(value))
        mpsshim.enable()


def same(actual, expected, **tolerances):
    """Equal within float32's precision, whatever the device and dtype."""
    tolerances = {"rtol": 1e-4, "atol": 1e-5} | tolerances
    actual = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.detach().cpu(), actual)
    torch.testing.assert_close(
        actual, expected, check_dtype=False, check_device=False, **tolerances
    )


class SeenOnThisMac(UserWarning):
    """What a real Mac did where the simulator fails. pytest lists these after the run."""


@contextlib.contextmanager
def fails_without_patch(error=REFUSED, match=None):
    """On the simulator the block must raise. A Mac may lack an inferred fault, so there it is noted."""
    if SIMULATED:
        with pytest.raises(error, match=match):
            yield
        return
    try:
        yield
    except Exception as seen:
        outcome = f"fails with {type(seen).__name__}: {str(seen).strip().partition(chr(10))[0]}"
    else:
        outcome = "works"
    warnings.warn(f"without the patch, this {outcome}", SeenOnThisMac, stacklevel=3)


def recorded():
    import mpsshim

    return mpsshim.report().events


@contextlib.contextmanager
def counting():
    """Yields a dict that, after the block, has the simulator's counts for it."""
    from mpsshim import simulator

    before, used = simulator.counts(), {}
    yield used
    used.update({name: count - before[name] for name, count in simulator.counts().items()})


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def mps(*values):
    return torch.tensor(values, device="mps")


def assert_as_on_cpu(program):
    """`program(device)` gives on mps the CPU's dtypes and, in float64, its values to 1e-12."""
    torch.manual_seed(0)
    expected = torch.utils._pytree.tree_leaves(program("cpu"))
    torch.manual_seed(0)
    actual = torch.utils._pytree.tree_leaves(program("mps"))
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted, f"result {index}"
            continue
        assert (got.device.type, got.dtype) == ("mps", wanted.dtype), f"result {index}"
        is_double = wanted.dtype in (torch.float64, torch.complex128)
        tolerances = {"rtol": 1e-12, "atol": 1e-12} if is_double else {}
        torch.testing.assert_close(got.detach().cpu(), wanted.detach(), **tolerances)
