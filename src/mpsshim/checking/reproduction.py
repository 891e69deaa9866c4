"""Write a script that shows a kernel's fault and needs only torch, for a report to PyTorch."""

import os
import string
from pathlib import Path
from typing import Any

import torch

from mpsshim.base import versions
from mpsshim.base.stderr import say
from mpsshim.checking import patterns, rerun
from mpsshim.checking.case import Case
from mpsshim.ops import cpu_forms
from mpsshim.recording.formatting import REPRODUCTION

_INLINE_ELEMENTS = 500  # larger inputs go in a file beside the script
_SCRIPT = string.Template('''\
$about
import os
from math import inf, nan

import torch

$load


def run(device):
    """Returns the op's results, and then the memory behind its operands."""
    memory = [
        $memories
    ]
    args = [$args]
    result = torch.ops.$op(*args, $kwargs)
    results = result if isinstance(result, (list, tuple)) else [result]
    return [torch.as_tensor(t).cpu() for t in (*results, *memory) if t is not None]


on_mps = run("mps")
on_cpu = $expected
print("mps:", on_mps, "cpu:", on_cpu, sep="\\n")
$check
''')
_SAME_VALUES = "torch.testing.assert_close(on_mps[: len(on_cpu)], on_cpu, equal_nan=True, {})"
_SAME_DISTRIBUTION = """\
mine, theirs = on_mps[0].double(), on_cpu[0].double()
points = theirs.flatten().sort().values[:: 1 + theirs.numel() // 100]
distance = max(abs((mine <= x).sum() - (theirs <= x).sum()) for x in points) / theirs.numel()
assert not mine.isnan().any(), "some values were not drawn"
assert distance <= max((20 / theirs.numel()) ** 0.5, 0.05), "the distributions differ\""""


def mention(case: Case, what: str, folder: Path, error: float = 0) -> str:
    """Write the script, and return the words that point to it. `error` is the fault's size."""
    try:
        return f"{REPRODUCTION}{_write(case, what, folder, error)})"
    except OSError as failure:
        say(f"mpsshim: warning: no reproduction can be written in {folder}: {failure.strerror}")
        return ""


def _write(case: Case, what: str, folder: Path, error: float) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"repro_{case.name.strip('_')}_{os.urandom(3).hex()}.py"
    stored = [operand.memory for operand in case.operands.values()]
    memories = [
        f"{_tensor(index, operand.memory)}.to({'device' if operand.is_mps else repr('cpu')}),"
        for index, operand in enumerate(case.operands.values())
    ]
    expected = 'run("cpu")'
    if cpu_forms.of(case.op) is not case.op:  # the CPU cannot make this very call
        answer = rerun.on_cpu(case)
        values = (_tensor(index, t) for index, t in enumerate(answer, len(stored)))
        expected, stored = f"[{', '.join(values)}]", stored + answer
    device = "a simulated MPS device" if versions.is_simulated() else "MPS"
    seen = f"Seen with torch {torch.__version__} on {device}, macOS {versions.macos_version()}."
    about = f"{what}\n\n{seen} This script needs only torch."
    tolerances = f"rtol=0, atol={error / 2:.3g}" if error else "rtol=1e-3, atol=1e-4"
    is_random = patterns.is_random(case.op, case.args, case.kwargs)
    script = _SCRIPT.substitute(
        about="\n".join(f"# {line}".rstrip() for line in about.splitlines()),
        load=_store(stored, path),
        memories="\n        ".join(memories),
        op=case.op,
        args=", ".join(_source(case, value) for value in case.args),
        kwargs=", ".join(f"{key}={_source(case, value)}" for key, value in case.kwargs.items()),
        expected=expected,
        check=_SAME_DISTRIBUTION if is_random else _SAME_VALUES.format(tolerances),
    )
    path.write_text(script, encoding="utf-8")
    return path


def _store(tensors: list[torch.Tensor], script: Path) -> str:
    """The line that gives the script these tensors' values."""
    is_small = sum(t.numel() for t in tensors) <= _INLINE_ELEMENTS
    if is_small and not any(t.is_complex() for t in tensors):
        return f"VALUES = {[t.tolist() for t in tensors]}"
    torch.save(tensors, script.with_suffix(".pt"))
    return 'VALUES = torch.load(os.path.splitext(__file__)[0] + ".pt", weights_only=True)'


def _tensor(index: int, like: torch.Tensor) -> str:
    return f"torch.asarray(VALUES[{index}], dtype={like.dtype}, copy=True)"


def _source(case: Case, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        index, operand = list(case.operands).index(id(value)), case.operands[id(value)]
        return f"memory[{index}].as_strided({operand.size}, {operand.stride}, {operand.offset})"
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(_source(case, item) for item in value)}]"
    if isinstance(value, torch.device):
        return repr("cpu") if value.type == "cpu" else "device"
    return repr(None if isinstance(value, torch.Generator) else value)
