"""Narrow inside TorchScript, whose interpreter calls ops without passing through Python.

A scripted function runs under a dispatch mode if its graph can ask for a dtype and the call
involves MPS. Others pay one look-up.
"""

import re
import weakref
from typing import Any

import torch
from torch import Tensor

from mpsshim.dtypes import policy
from mpsshim.dtypes.entry import operators
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.internals import OpOverload

aten = torch.ops.aten
_PATCH = "narrow_float64"
# 7 and 10 are the numbers of float64 and complex128; the ops take a dtype from another tensor.
_MAY_WIDEN = (
    r"int = prim::Constant\[value=(7|10)\]|\b(Complex)?Double\(|prim::(dtype|GetAttr\[name=.\w*dtype)"
    r"|aten::(to|type_as|copy_|as_tensor|promote_types|\w+_like)\("
)
_graphs: "weakref.WeakKeyDictionary[Any, tuple[bool, bool]]" = weakref.WeakKeyDictionary()


def install(edits: Edits) -> None:
    internals.require("dispatch modes")
    for kind in internals.SCRIPT_CLASSES:
        edits.wrap(kind, "__call__", _call)


def _call(call: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    if script not in _graphs:
        text = str(script.inlined_graph)
        takes_dtype = any(str(a.type) in ("int", "Optional[int]") for a in script.schema.arguments)
        _graphs[script] = (takes_dtype or bool(re.search(_MAY_WIDEN, text)), "mps" in text)
    may_widen, names_mps = _graphs[script]
    if (may_widen or torch.get_default_dtype() is torch.float64) and (
        names_mps or _involves_mps(script, args, kwargs)
    ):
        with _Narrowing():
            return call(script, *args, **kwargs)
    return call(script, *args, **kwargs)


def _involves_mps(script: Any, args: operands.Args, kwargs: operands.Kwargs) -> bool:
    values = (*args, *kwargs.values())
    if any(isinstance(v, (str, torch.device)) and str(v).startswith("mps") for v in values):
        return True
    if any(t.is_mps for t in operands.tensors(values)):
        return True
    return any(t.is_mps for t in internals.state_of_script(script))


class _Narrowing(internals.LightDispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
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


def _makes_integers(op: OpOverload, args: operands.Args) -> bool:
    """Whether a factory without a dtype leaves the default dtype aside, as `arange(3)` does."""
    return not op(*args, device=torch.device("meta")).is_floating_point()
