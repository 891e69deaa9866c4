"""Derivatives that the MPS kernels of `linear` and `max_pool2d` lack, and their generic forms have.

Nothing is registered until a program asks for forward-mode or second derivatives.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ... import events
from ...edits import Edits
from . import kernels, operands

aten = torch.ops.aten


def install(edits: Edits) -> None:
    levels: list[Edits] = []

    def enter(enter_level: Any, /) -> Any:
        level = enter_level()
        levels.append(Edits(edits.name))
        for name in ("aten::linear", "aten::max_pool2d"):
            kernels.intercept(levels[-1], name, _generic, whole=True)
        return level

    def leave(exit_level: Any, /, *args: Any, **kwargs: Any) -> None:
        exit_level(*args, **kwargs)
        undo()

    def undo() -> None:
        while levels:
            levels.pop().undo()

    @functools.cache
    def allow_second_derivatives() -> None:
        library = torch.library.Library("aten", "IMPL")
        edits.on_undo(library._destroy)
        library.impl("max_pool2d_backward", _max_pool_backward, "AutogradMPS")

    def run_backward(run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args[3] if len(args) > 3 else kwargs.get("create_graph"):
            allow_second_derivatives()
        return run(*args, **kwargs)

    edits.on_undo(undo)
    edits.wrap(torch.autograd.forward_ad, "enter_dual_level", enter)
    edits.wrap(torch.autograd.forward_ad, "exit_dual_level", leave)
    edits.wrap(torch.autograd, "_engine_run_backward", run_backward)


def _generic(op: Any, generic: Any, /, *args: Any, **kwargs: Any) -> Any:
    _record(operands.name_of(op))
    return generic(*args, **kwargs)


def _max_pool_backward(grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    named = operands.bind(aten.max_pool2d.default, (x, *args), {})
    del named["self"]
    indices = aten.max_pool2d_with_indices(x.detach(), **named)[1]
    if torch.is_grad_enabled():
        _record("aten::max_pool2d_backward")
    return aten.max_pool2d_with_indices_backward(grad, x, indices=indices, **named)


def _record(name: str) -> None:
    events.record("kernel_limits", "workaround", f"{name} took its generic, differentiable form")
