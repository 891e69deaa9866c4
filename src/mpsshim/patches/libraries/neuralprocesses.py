"""`loglik`, `elbo` and `predict` get the float64 that they ask for, or under `narrow` use float32.

Without it: they cast to float64 and fail (neuralprocesses 0.2). Reported in
https://github.com/wesselb/neuralprocesses/issues/28. Only the likelihood is float64; the network
stays on the GPU.

float32 is no substitute. A ConvGNP whose held-out log-likelihood is 1.74 to 2.15 on the CPU, over
five seeds, gives -1.86 to 3,917,959. lab's jitter of 1e-12 is none in float32, so a float32
Cholesky that fails is retried with more.
"""

import importlib
import sys
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import modes, policy
from mpsshim.dtypes.entry.install import serve_exact
from mpsshim.patching.edits import Edits
from mpsshim.pytorch import operands
from mpsshim.recording import events

_PATCH = "neuralprocesses"
_JITTERS = (1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2)  # relative to the diagonal


def apply(edits: Edits) -> None:
    serve_exact(edits)
    for name in ("loglik", "elbo", "predict"):
        # The package's attribute of the same name is the function, not this module.
        edits.wrap(sys.modules[f"neuralprocesses.model.{name}"], name, _objective)
    edits.wrap(sys.modules["lab.linear_algebra"], "_cholesky", _cholesky)


def probe() -> None:
    nps = importlib.import_module("neuralprocesses.torch")
    model = nps.construct_gnp(dim_x=1, dim_y=1, likelihood="het", width=8, dim_embedding=8)
    data = [torch.linspace(0, 1, 4).view(1, 1, 4)] * 4
    expected = nps.loglik(model, *data).float()
    with importlib.import_module("lab").on_device("mps"):
        actual = nps.loglik(model.to("mps"), *(t.to("mps") for t in data))
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=1e-3, atol=1e-3)


def _objective(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_on_mps(args):
        return function(*args, **kwargs)
    with modes.exact_for(_PATCH):
        available = policy.dtype_on_mps(torch.float64)
        if available is not torch.float64 and not kwargs.get("dtype_lik"):
            kwargs["dtype_lik"] = available
            what = f"{function.__name__} used float32 instead of float64"
            events.record(_PATCH, "narrowed", what, origin="requested")
        return function(*args, **kwargs)


def _is_on_mps(args: operands.Args) -> bool:
    """Whether the data is on MPS or, if it is in the library's own containers, the model."""
    data = list(operands.tensors(args))
    if not data:
        data = [p for arg in args if isinstance(arg, torch.nn.Module) for p in arg.parameters()]
    return any(t.is_mps for t in data)


def _cholesky(cholesky: Any, a: Any, /) -> Any:
    """Give each float32 matrix of a batch the least jitter that lets it factorise."""
    is_ours = modes.current_region().chooser == _PATCH and isinstance(a, Tensor) and a.is_mps
    if not is_ours or a.dtype is torch.float64:
        return cholesky(a)
    try:
        return cholesky(a)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        pass
    diagonal = torch.diag_embed(a.detach().diagonal(dim1=-2, dim2=-1).abs())
    jitter = a.new_zeros((*a.shape[:-2], 1, 1))
    for step in _JITTERS:
        failed = torch.linalg.cholesky_ex(a.detach() + jitter * diagonal).info != 0
        if not failed.any():
            break
        jitter = jitter.masked_fill(failed[..., None, None], step)
    what = f"Cholesky was retried with a relative jitter of {jitter.max().item():.0e}"
    advice = "the covariance is too ill-conditioned for float32, so the value may be far off"
    events.record(_PATCH, "workaround", what, advice=advice, message="jitter")
    return cholesky(a + jitter * diagonal)
