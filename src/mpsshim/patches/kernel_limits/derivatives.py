"""Derivatives that the MPS kernels of `linear` and `max_pool2d` lack, and their generic forms have.

Nothing is registered until a program asks for forward-mode or second derivatives.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from mpsshim.patching import facts, pause
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import backward_engine, first_use, internals, kernels, operands
from mpsshim.recording import events

aten = torch.ops.aten


def install(edits: Edits) -> None:
    first_use.watch(edits)
    edits.when(facts.MPS_IS_USED, _allow_forward_mode)
    internals.optional(edits, "backward passes", _allow_second_derivatives)


def _allow_forward_mode(edits: Edits) -> None:
    """Use the generic forms while a forward-mode level is open, of which torch allows only one.

    The kernels go with the level: they stand above autograd, where they hide MPS's own from any call.
    """
    level = Edits(edits.name)

    def begin() -> None:
        nonlocal level
        level = Edits(edits.name, rank=edits.rank)
        for name in ("aten::linear", "aten::max_pool2d"):
            kernels.intercept(level, name, _generic, above_autograd=True)

    def enter(enter_level: Function, /) -> Any:
        number = enter_level()
        begin()
        return number

    def leave(exit_level: Function, /, *args: Any, **kwargs: Any) -> None:
        exit_level(*args, **kwargs)
        level.undo()

    watch = edits.nested("levels")
    watch.stays = True  # a level may begin or end in a pause
    watch.wrap(forward_ad, "enter_dual_level", enter)
    watch.wrap(forward_ad, "exit_dual_level", leave)
    watch.on_undo(lambda: level.undo())
    if internals.is_transforming() and _is_level_open():  # MPS was first used inside one
        begin()


def _is_level_open() -> bool:
    """Whether forward mode is on. Only then does `unpack_dual` give a view of its argument."""
    t = torch.empty(0, dtype=torch.float32, device="cpu")
    return forward_ad.unpack_dual(t).primal is not t


def _allow_second_derivatives(edits: Edits) -> None:
    """Make `max_pool2d_backward` differentiable, from the first pass with `create_graph` on."""

    def watch(edits: Edits) -> None:
        backward_engine.before_create_graph(edits, facts.GRADIENT_WAS_DIFFERENTIATED.establish)

    def register(edits: Edits) -> None:
        library = internals.new_library("IMPL", "aten", "")
        edits.on_undo(library.reset)
        library.impl("aten::max_pool2d_backward", internals.Key.AutogradMPS, _max_pool_backward)

    edits.when(facts.MPS_IS_USED, watch)
    edits.when(facts.GRADIENT_WAS_DIFFERENTIATED, register)


def _generic(op: internals.OpOverload, generic: Function, /, *args: Any, **kwargs: Any) -> Any:
    _record(operands.name_of(op))
    return generic(*args, **kwargs)


def _max_pool_backward(grad: Tensor, x: Tensor, *args: Any) -> Any:
    """Take the generic form in a pass with `create_graph`, and MPS's own kernel in any other."""
    if pause.is_on or not torch.is_grad_enabled():
        op = aten.max_pool2d_backward.default
        return internals.kernel_for(op, internals.Key.Autograd)(grad, x, *args)
    named = operands.bind(aten.max_pool2d.default, (x, *args), {})
    del named["self"]
    indices = aten.max_pool2d_with_indices(x.detach(), **named)[1]
    _record("aten::max_pool2d_backward")
    return aten.max_pool2d_with_indices_backward(grad, x, indices=indices, **named)


def _record(name: str) -> None:
    events.record("kernel_limits", "workaround", f"{name} took its generic, differentiable form")
