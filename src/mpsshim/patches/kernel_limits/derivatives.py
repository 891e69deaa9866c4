"""Derivatives that the MPS kernels of `linear` and `max_pool2d` lack, and their generic forms have.

Nothing is registered until a program asks for forward-mode or second derivatives.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, internals, kernels, operands
from mpsshim.recording import events

aten = torch.ops.aten


def install(edits: Edits) -> None:
    _allow_forward_mode(edits)
    internals.optional(edits, "backward passes", _allow_second_derivatives)


def _allow_forward_mode(edits: Edits) -> None:
    """Use the generic forms while a forward-mode level is open."""
    levels: list[Edits] = []

    def enter(enter_level: Callable[[], int], /) -> int:
        level = enter_level()
        levels.append(Edits(edits.name, rank=edits.rank))
        for name in ("aten::linear", "aten::max_pool2d"):
            kernels.intercept(levels[-1], name, _generic, above_autograd=True)
        return level

    def leave(exit_level: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        exit_level(*args, **kwargs)
        undo()

    def undo() -> None:
        while levels:
            levels.pop().undo()

    edits.on_undo(undo)
    edits.wrap(torch.autograd.forward_ad, "enter_dual_level", enter)
    edits.wrap(torch.autograd.forward_ad, "exit_dual_level", leave)


def _allow_second_derivatives(edits: Edits) -> None:
    """Make `max_pool2d_backward` differentiable, from the first pass with `create_graph` on."""

    @functools.cache
    def register() -> None:
        library = torch.library.Library("aten", "IMPL")
        edits.on_undo(functools.partial(internals.unregister, library))
        library.impl("max_pool2d_backward", _max_pool_backward, "AutogradMPS")

    backward_engine.before_create_graph(edits, register)


def _generic(op: internals.OpOverload, generic: Function, /, *args: Any, **kwargs: Any) -> Any:
    _record(operands.name_of(op))
    return generic(*args, **kwargs)


def _max_pool_backward(grad: Tensor, x: Tensor, *args: Any) -> Any:
    named = operands.bind(aten.max_pool2d.default, (x, *args), {})
    del named["self"]
    indices = aten.max_pool2d_with_indices(x.detach(), **named)[1]
    if torch.is_grad_enabled():
        _record("aten::max_pool2d_backward")
    return aten.max_pool2d_with_indices_backward(grad, x, indices=indices, **named)


def _record(name: str) -> None:
    events.record("kernel_limits", "workaround", f"{name} took its generic, differentiable form")
