"""Run one call on the CPU and bring its results back."""

import time
from typing import Any

import torch
from torch import Tensor

from mpsshim.base import settings
from mpsshim.base.exceptions import StrictError
from mpsshim.dtypes import policy
from mpsshim.dtypes.hosted import layouts
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import mapping, operands
from mpsshim.pytorch.operands import CPU, MPS, Args, Kwargs
from mpsshim.recording import callsites, events


def on_cpu(
    function: Function,
    args: Args,
    kwargs: Kwargs,
    patch: str,
    why: str,
    asked: bool = False,
    via: Function | None = None,
) -> Any:
    """Call an op or a Python function on CPU copies. Each tensor crosses once each way, at most."""
    name = operands.name_of(function)
    started = time.perf_counter()
    outputs = {id(t) for t in operands.outputs(function, args, kwargs)}
    outputs -= {id(t) for t in operands.tensors(args)}
    downloaded: list[Tensor] = []

    def download(t: Tensor) -> Tensor:
        if not t.is_mps:
            return t
        if id(t) in outputs and not t.is_sparse:
            return torch.empty_like(t, device=CPU)
        downloaded.append(t)
        return t.cpu()

    def run(*cpu_args: Any, **cpu_kwargs: Any) -> Any:
        # First, so that a wrong call gets torch's own error.
        result = (via or function)(*cpu_args, **cpu_kwargs)
        if not asked and settings.strict("cpu"):
            file, line = callsites.locate()[0]
            raise StrictError(f"MPSSHIM_STRICT=cpu: {name} at {file}:{line} needs the CPU ({why})")
        return result

    def upload(t: Tensor) -> Tensor:
        has_no_mps_form = t.is_quantized or not (layouts.mps_can_hold(t) or layouts.hosted_by)
        return t if has_no_mps_form else policy.move(t, MPS, patch)

    result = mapping.call_on_copies(
        function, args, kwargs, download, receive=upload, adapt=operands.for_cpu, via=run
    )
    size, seconds = operands.nbytes((downloaded, result)), time.perf_counter() - started
    events.record(patch, "cpu", f"{name} ran on the CPU ({why})", nbytes=size, seconds=seconds)
    return result
