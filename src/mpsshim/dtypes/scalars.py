"""Notice a float64 CPU scalar that needs a gradient, whose backward through MPS takes a kernel.

The wrappers on arithmetic see one as it is used. Ops without a wrapper, such as `mul_`, do not, so
it is also looked for where it comes to need a gradient. A longer tensor counts too, since its
elements are such scalars.
"""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from mpsshim.dtypes.hosted.tensor import Hosted
from mpsshim.dtypes.request import DOUBLES
from mpsshim.patching.edits import Edits
from mpsshim.patching.facts import MPS_IS_USED, SCALAR_NEEDS_GRADIENT
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, first_use, internals

# Most parameters are on their way to the GPU, so they are judged when the next pass starts.
_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def watch(edits: Edits) -> None:
    later = first_use.deferred(edits)
    later.wrap(Tensor, "requires_grad_", _note_result)
    later.wrap(nn.Parameter, "__new__", _note_result)
    later.wrap(nn.Module, internals.CONVERT_STATE, _note_converted)
    backward_engine.install(edits)
    edits.when(MPS_IS_USED, lambda edits: note(first_use.live_tensors()))


def note(values: Iterable[object]) -> None:
    if SCALAR_NEEDS_GRADIENT.holds:
        return
    for t in _needing_gradient(values):
        if isinstance(t, nn.Parameter):
            _parameters[id(t)] = t
            backward_engine.before_next_pass[_judge_parameters] = None
        else:
            SCALAR_NEEDS_GRADIENT.establish()


def noted(result: Any) -> Any:
    note([result])
    return result


def _judge_parameters() -> None:
    if _needing_gradient(list(_parameters.values())):
        SCALAR_NEEDS_GRADIENT.establish()
    _parameters.clear()


def _needing_gradient(values: Iterable[object]) -> list[Tensor]:
    with internals.without_torch_function():
        return [
            t
            for t in values
            if isinstance(t, Tensor) and t.dtype in DOUBLES and t.requires_grad and t.is_cpu
            if not isinstance(t, Hosted)
        ]


def _note_result(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    return noted(function(*args, **kwargs))


def _note_converted(convert: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = convert(module, *args, **kwargs)
    note(nn.Module.parameters(module, recurse=False))
    return result
