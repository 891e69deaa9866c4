"""The private torch names that a tensor subclass needs, looked up as in `internals.py`."""

from typing import Any

from torch import Tensor

from mpsshim.pytorch.internals import NO_TORCH_FUNCTION, Part, TensorBase, find, has, place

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
DATA: Any = vars(TensorBase)["data"]
storage_of = TensorBase.untyped_storage  # below any wrapper
_is_excluded = find(_PART, ":_C._dispatch_tls_is_dispatch_key_excluded")
_key = find(_PART, ":_C._dispatch_key_parse", lambda name: None)("PythonTLSSnapshot")
_use_count = find("reusing downloads of leaves", ":_C._storage_Use_Count")
find("reusing downloads of leaves", ":UntypedStorage._cdata")

REBUILD_WITH_STATE = place("checkpoints", "_tensor:_rebuild_from_type_v2")
LOAD_ZIP_FORMAT = place("checkpoints", "serialization:_load")
restorer_for = find("checkpoints", "serialization:_get_restore_location")


def has_own_handler(kind: type[Tensor]) -> bool:
    """Whether a tensor class takes part in `__torch_function__`."""
    return kind is not Tensor and kind.__torch_function__ is not NO_TORCH_FUNCTION


def is_inside_dispatch_mode() -> bool:
    """Whether this call comes from a `__torch_dispatch__`, below autograd."""
    return bool(_is_excluded(_key))


def is_only_user_of_storage(t: Tensor) -> bool:
    """False where that cannot be known, as in torch 2.5."""
    if not has("reusing downloads of leaves"):
        return False
    storage = storage_of(t)
    return bool(_use_count(storage._cdata) <= 2)  # the tensor, and the Python storage object
