"""Tell the user what `verify` found, and write a reproduction for an upstream report."""

import functools
import os
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mpsshim.base import settings, versions
from mpsshim.base.stderr import say
from mpsshim.pytorch import operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.recording import callsites, events
from mpsshim.recording.callsites import Sites
from mpsshim.recording.formatting import place

_INLINE_ELEMENTS = 20_000  # larger inputs go in a file beside the script
_KEEP_FLOAT64 = (
    "keep float64 with MPSSHIM_FLOAT64=exact, or compute this part under @mpsshim.float64_on_cpu"
)
_SCRIPT = string.Template('''\
"""$what

Seen with torch $torch on $device. This script needs only torch.
"""
import functools
import os
from math import inf, nan

import torch

$load


def make(index, dtype, size, stride, device):
    """The input, with the strides that it had."""
    reach = 1 + sum((n - 1) * step for n, step in zip(size, stride)) if all(size) else 0
    places = torch.arange(reach).as_strided(size, stride).reshape(-1)
    storage = torch.zeros(reach, dtype=dtype)
    storage[places] = torch.as_tensor(VALUES[index], dtype=dtype).reshape(-1)
    return storage.to(device).as_strided(size, stride)


def run(device):
    args = [$args]
    result = torch.ops.$op(*args, $kwargs)
    result = args[0] if result is None else result
    results = result if isinstance(result, (list, tuple)) else [result]
    return [t.cpu() for t in results if isinstance(t, torch.Tensor)]


on_mps, on_cpu = run("mps"), run("cpu")
print("mps:", on_mps, "cpu:", on_cpu, sep="\\n")
torch.testing.assert_close(on_mps, on_cpu, rtol=1e-3, atol=1e-4)
''')


class Case(NamedTuple):
    """One call: its inputs, copied to the CPU, and the strides that they had on the device."""

    op: OpOverload
    args: operands.Args
    kwargs: operands.Kwargs
    strides: list[tuple[int, ...]]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(operands.tensors((self.args, self.kwargs)))


def report_disagreement(case: Case, how: str) -> None:
    _report(case, f"disagrees with the CPU, so this is a kernel bug ({how})", _avoidance(case))


def nan_report(
    case: Case, is_finite: bool, on_cpu: bool | None, in_float64: bool | None
) -> Callable[[], None]:
    """What reports a NaN at the present line, whenever it is called.

    `on_cpu` and `in_float64` say whether a rerun gave a NaN; None if there was no rerun.
    """
    made = f"turned {'finite' if is_finite else 'infinite'} inputs into NaN"
    if on_cpu is False:
        verdict, advice = f"{made}; the CPU does not, so this is a kernel bug", _avoidance(case)
    elif not is_finite:
        advice = "look for an earlier overflow, division by zero or mask of infinities"
        verdict, advice = (
            made,
            f"{advice}; if a float64 value overflowed as float32, {_KEEP_FLOAT64}",
        )
    elif on_cpu is None:
        verdict, advice = f"{made}; it cannot be run again on the CPU", "check the op's inputs"
    elif in_float64 is False:
        verdict = f"{made}; the CPU does too but float64 would not: lost precision"
        advice = _KEEP_FLOAT64
    else:
        too = ", in float64 too" if in_float64 else ""
        verdict = f"{made}; so does the CPU{too}: the program's own maths"
        advice = "check that the inputs are in the op's domain"
    return functools.partial(_report, case, verdict, advice, callsites.locate())


def report_poisoned_parameter(suspect: str | None) -> None:
    source = suspect or "no op that was watched made it"
    _tell(f"a parameter holds NaN; {source}", "check the data, the checkpoint and the loss for NaN")


def _avoidance(case: Case) -> str:
    name = operands.name_of(case.op).removeprefix("aten::")
    if name in ("linear_backward", "max_pool2d_backward"):  # the CPU has no such ops
        name = name.removesuffix("_backward")
    names = dict.fromkeys([*settings.words("MPSSHIM_CPU_OPS"), name])
    return f"set MPSSHIM_CPU_OPS={','.join(names)} to avoid this kernel"


def _report(case: Case, verdict: str, advice: str, sites: Sites | None = None) -> None:
    inputs = [
        f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)} with strides {stride}"
        for t, stride in zip(case.tensors[:4], case.strides, strict=False)
    ]
    what = f"{operands.name_of(case.op)} {verdict}; inputs: {', '.join(inputs)}"
    if folder := settings.path("MPSSHIM_VERIFY_DIR"):
        try:
            advice += f" (reproduction: {_write_script(case, what, Path(folder))})"
        except OSError as error:
            say(
                f"mpsshim: warning: MPSSHIM_VERIFY_DIR={folder} cannot be written: {error.strerror}"
            )
    _tell(what, advice, sites)


def _tell(what: str, advice: str, sites: Sites | None = None) -> None:
    event = events.record("verify", "finding", what, advice=advice, sites=sites)
    if settings.log_level() == "summary":  # `verbose` has printed it
        say(f"mpsshim verify: {place(event.site, event.user_site)}: {what}; {advice}")


def _write_script(case: Case, what: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{operands.name_of(case.op).partition('::')[2].strip('_')}_{os.urandom(3).hex()}"
    path, tensors = folder / f"repro_{stem}.py", case.tensors
    if sum(t.numel() for t in tensors) <= _INLINE_ELEMENTS and not any(
        t.is_complex() for t in tensors
    ):
        load = f"VALUES = {[t.tolist() for t in tensors]}"
    else:
        torch.save(tensors, path.with_suffix(".pt"))
        load = 'VALUES = torch.load(os.path.splitext(__file__)[0] + ".pt", weights_only=True)'
    indices = iter(range(len(tensors)))

    def source(value: Any) -> str:
        if isinstance(value, torch.Tensor):
            index = next(indices)
            return (
                f"make({index}, {value.dtype}, {tuple(value.shape)}, {case.strides[index]}, device)"
            )
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(source, value))}]"
        return "device" if isinstance(value, torch.device) else repr(value)

    simulated = "a simulated MPS device" if versions.is_simulated() else "MPS"
    script = _SCRIPT.substitute(
        what=what,
        torch=torch.__version__,
        device=f"{simulated}, macOS {versions.macos_version()}",
        load=load,
        op=case.op,
        args=", ".join(map(source, case.args)),
        kwargs=", ".join(f"{key}={source(value)}" for key, value in case.kwargs.items()),
    )
    path.write_text(script, encoding="utf-8")
    return path
