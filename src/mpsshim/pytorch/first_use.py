"""Notice the first tensor that a program puts on the GPU.

torch cannot be asked without creating the Metal device. So wrappers watch every function that takes
a device, and then come off. `Module.to` and `torch.load` call these functions too.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.patching.shared_edits import shared
from mpsshim.pytorch import internals, schemas

_OUTERMOST = 1_000_000  # a patch may make the tensor without calling the function that it wraps

_actions: dict[str, Callable[[], None]] = {}
_has_happened = False


def watch(edits: Edits, action: Callable[[], None] = lambda: None) -> None:
    """Keep `has_happened` current, and call `action` when it is true."""
    if _has_happened:
        action()
    else:
        edits.put(_actions, edits.name, action)
        _install(edits)


def has_happened() -> bool:
    return _has_happened


@shared
def _install(edits: Edits) -> None:
    edits.rank = _OUTERMOST
    make = functools.partial(_make, edits)
    for owner, name in schemas.taking("device"):
        edits.wrap(owner, name, make)


def _make(edits: Edits, make: Function, /, *args: Any, **kwargs: Any) -> Any:
    global _has_happened
    result = make(*args, **kwargs)
    if type(result) is Tensor and not _has_happened:
        with internals.without_torch_function():
            is_on_device = result.is_mps
        if is_on_device:
            _has_happened = True
            edits.undo()
            for action in list(_actions.values()):
                action()
    return result
