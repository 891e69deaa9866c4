"""Narrow inside TorchScript, whose interpreter calls ops without passing through Python.

A scripted function runs under a dispatch mode if its graph can ask for a dtype and the call
involves MPS. Others pay one look-up.
"""

import re
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...edits import Edits
from ..shared import conversion, operands, promotion
from ..shared.conversion import NARROW
from ..shared.substitutes import convert

aten = torch.ops.aten
_PATCH = "narrow_float64"
# 7 and 10 are the numbers of float64 and complex128; the ops take a dtype from another tensor.
_MAY_WIDEN = (
    r"int = prim::Constant\[value=(7|10)\]|\b(Complex)?Double\(|prim::(dtype|GetAttr\[name=.\w*dtype)"
    r"|aten::(to|type_as|copy_|as_tensor|promote_types|\w+_like)\("
)
_graphs: "weakref.WeakKeyDictionary[Any, tuple[bool, bool]]" = weakref.WeakKeyDictionary()


def install(edits: Edits) -> None:
    for name in ("ScriptFunction", "ScriptMethod"):
        if hasattr(torch._C, name):
            edits.wrap(getattr(torch._C, name), "__call__", _call)


def _call(call: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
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
    if not isinstance(script, torch._C.ScriptMethod):
        return False
    state = torch._C._jit_debug_module_iterators(script.owner)  # type: ignore[attr-defined]
    return any(t.is_mps for t in operands.tensors((state["parameters_r"], state["buffers_r"])))


class _Narrowing(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would import the compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._to_copy.default and isinstance(args[0], Tensor):
            result = convert(args[0], kwargs.get("device"), kwargs.get("dtype"))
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
        if asked not in NARROW:
            return promotion.calling(_PATCH, op, *args, **kwargs)
        if any(arg is asked for arg in args):
            result = op(*(NARROW[asked] if arg is asked else arg for arg in args), **kwargs)
        else:
            result = op(*args, **{**kwargs, "dtype": NARROW[asked]})
        for t in operands.tensors(result):
            conversion.record(_PATCH, asked, t, "requested")
        return result


def _makes_integers(op: Any, args: operands.Args) -> bool:
    """Whether a factory without a dtype leaves the default dtype aside, as `arange(3)` does."""
    return not op(*args, device=torch.device("meta")).is_floating_point()
