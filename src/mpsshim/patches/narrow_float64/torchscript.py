"""Handle float64 inside TorchScript, whose interpreter calls ops without passing through Python.

A call that can put float64 on MPS is narrowed by a dispatch mode or, if it is to be exact, runs on
the CPU. Any other call is made as it is.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import modes, policy
from mpsshim.dtypes.entry import operators
from mpsshim.dtypes.hosted import scripts as exact_scripts
from mpsshim.dtypes.hosted import support
from mpsshim.dtypes.hosted.tensor import is_hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import MPS_IS_USED, SCALAR_NEEDS_GRADIENT
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands, scripts
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import Args, Kwargs

aten = torch.ops.aten
_PATCH = "narrow_float64"


def install(edits: Edits) -> None:
    internals.require("dispatch modes")
    for kind in scripts.CLASSES:
        edits.wrap(kind, "__call__", _call)


def _call(call: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    facts = scripts.facts_of(script)
    if facts is None:
        return call(script, *args, **kwargs)
    owner = scripts.owner_of(script) if facts.attributes else None
    given = [*args, *kwargs.values()]
    if facts.attributes and MPS_IS_USED.holds:
        with exact_scripts.state_lock:
            given += (scripts.read(owner, path) for path in facts.attributes)
    found = [*operands.tensors(given), *facts.constants]
    if not (facts.names_mps or any(t.is_mps for t in found) or any(map(operands.names_mps, given))):
        return call(script, *args, **kwargs)
    MPS_IS_USED.establish()
    is_exact = modes.is_exact() and policy.can_host()
    if (widens := _may_widen(facts, given)) or facts.works_on_cpu:  # its scalars are unseen
        SCALAR_NEEDS_GRADIENT.establish()
    if any(map(is_hosted, found)) or (is_exact and widens):
        support.ensure()
        return exact_scripts.run(functools.partial(call, script), owner, facts, args, kwargs)
    if widens or any(t.dtype in DOUBLES for t in facts.constants):
        with modes.float64("narrow"), _Narrowing():
            return call(script, *args, **kwargs)
    return call(script, *args, **kwargs)


def _may_widen(facts: scripts.Facts, given: list[Any]) -> bool:
    """A trace's 0-dim float64 constants do not count: they stand for Python numbers."""
    data = (*operands.tensors(given), *(t for t in facts.constants if t.dim()))
    return (
        facts.names_double
        or torch.get_default_dtype() is torch.float64
        or any(t.dtype in DOUBLES for t in data)
        or (facts.takes_dtype and _names_double(given))
    )


def _names_double(value: Any) -> bool:
    """Whether a value is, or holds, float64 or complex128: as a dtype, or as TorchScript's number."""
    if isinstance(value, (tuple, list, dict)):
        return any(map(_names_double, value.values() if isinstance(value, dict) else value))
    return isinstance(value, (torch.dtype, int)) and value in (*DOUBLES, *scripts.DOUBLE_CODES)


class _Narrowing(scripts.ScriptMode):
    def run(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op is kernels.resolve("aten::_to_copy") and isinstance(args[0], Tensor):
            result = policy.convert(args[0], kwargs.get("device"), kwargs.get("dtype"))
            return op(*args, **kwargs) if result is None else result
        if op is aten.copy_.default and isinstance(args[1], Tensor):
            return args[0].copy_(args[1])  # the Python method has a wrapper
        first = next(operands.tensors(args), None)
        device = kwargs.get("device") or (None if first is None else first.device)
        if device is None or device.type != "mps" or op.is_view:
            return op(*args, **kwargs)
        asked = kwargs.get("dtype") or next((a for a in args if isinstance(a, torch.dtype)), None)
        if asked is None and "device" in kwargs:
            asked = torch.get_default_dtype() if first is None else first.dtype
            if first is None and _makes_integers(op, args):
                asked = None
        request = None if asked is None else policy.request(asked, named=True)
        if request is None:
            return operators.call_with_promotion_retry(_PATCH, op, *args, **kwargs)
        return policy.call(op, args, kwargs, request)


def _makes_integers(op: OpOverload, args: Args) -> bool:
    """Whether a factory without a dtype leaves the default dtype aside, as `arange(3)` does."""
    return not op(*args, device=torch.device("meta")).is_floating_point()
