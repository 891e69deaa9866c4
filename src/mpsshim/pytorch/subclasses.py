"""The private torch names that a tensor subclass needs, looked up as in `internals.py`."""

import functools
import inspect
from typing import TYPE_CHECKING, Any

from torch import Tensor

from mpsshim.patching.proxies import Function
from mpsshim.pytorch.internals import NO_TORCH_FUNCTION, Part, TensorBase, find, place
from mpsshim.pytorch.operands import name_of

if TYPE_CHECKING:
    from torch._C import _TensorMeta

    TensorType = _TensorMeta
else:
    TensorType = type(Tensor)

_PART: Part = "exact float64"

without_subclasses = find(_PART, ":_C.DisableTorchFunctionSubclass")
with_subclasses = find(_PART, ":_C._EnableTorchFunction")
subclasses_are_on = find(_PART, ":_C._is_torch_function_enabled")
modes_are_on = find(_PART, ":_C._is_torch_function_mode_enabled")
# Called as (function, types, args, kwargs); quicker than a `with` block.
call_without_subclasses = find(_PART, ":_C._disabled_torch_function_impl")
tensor_as_text = find(_PART, "_tensor_str:_str")
make_subclass = find(_PART, ":Tensor._make_subclass")
MAKE_SUBCLASS = place(_PART, ":Tensor._make_subclass")
FUNCTION_BASE = find(_PART, "autograd.function:_SingleLevelFunction")
CHECKPOINT_FORWARD = "_checkpoint_without_reentrant_generator"  # in torch.utils.checkpoint
CHECKPOINT_PACKED = f"{CHECKPOINT_FORWARD}_impl"  # in newer releases; takes the inputs as a tuple
CHECKPOINT_CHECKS = "_allowed_determinism_checks_to_fns"  # there too
# C++ hands this every hook that is registered on a node of the graph.
REGISTER_NODE_HOOK = place(_PART, "autograd.function:_HookMixin._register_hook")
PUSH_SAVING_HOOKS = place(_PART, ":_C._autograd._push_saved_tensors_default_hooks")
current_node = find(_PART, ":_C._current_autograd_node")
DATA: Any = vars(TensorBase)["data"]
storage_of = TensorBase.untyped_storage  # below any wrapper
_is_excluded = find(_PART, ":_C._dispatch_tls_is_dispatch_key_excluded")
_key = find(_PART, ":_C._dispatch_key_parse", lambda name: None)("PythonTLSSnapshot")

REBUILD_WITH_STATE = place("checkpoints", "_tensor:_rebuild_from_type_v2")
LOAD_ZIP_FORMAT = place("checkpoints", "serialization:_load")
restorer_for = find("checkpoints", "serialization:_get_restore_location")


def has_own_handler(kind: type[Tensor]) -> bool:
    """Whether a tensor class takes part in `__torch_function__`."""
    return kind is not Tensor and kind.__torch_function__ is not NO_TORCH_FUNCTION


def is_inside_dispatch_mode() -> bool:
    """Whether this call comes from a `__torch_dispatch__`, below autograd."""
    return bool(_is_excluded(_key))


def innermost(function: Function) -> Function:
    """The function that a handler's argument stands for, below any wrapper.

    torch names a method by what `Tensor` holds now, which may be the program's own replacement.
    """
    name = name_of(function)
    if name in vars(TensorBase) and getattr(Tensor, name) is function:
        function = vars(TensorBase)[name]
    found: Function = inspect.unwrap(function)
    return found


@functools.lru_cache(maxsize=4096)
def torch_name(function: Function) -> str:
    """The name of one of torch's functions; empty for another, whose name says nothing."""
    module = getattr(innermost(function), "__module__", None) or "torch"  # a C++ method has none
    return name_of(function) if module.partition(".")[0] == "torch" else ""
