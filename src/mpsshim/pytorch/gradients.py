"""Get a backward kernel from a differentiable forward one."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mpsshim.pytorch.internals import Key, exclude_key


def gradients(
    forward: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor
) -> list[Tensor]:
    """The gradients of `forward(*inputs)`. It works inside a kernel, where autograd is shut out."""
    autograd, views = Key.AutogradFunctionality, Key.ADInplaceOrView
    with exclude_key(autograd, False), exclude_key(views, False), torch.enable_grad():
        leaves = [t.detach().requires_grad_() for t in inputs]
        return list(torch.autograd.grad(forward(*leaves), leaves, grad.detach()))
