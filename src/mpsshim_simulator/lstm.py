"""The faults of the fused LSTM kernel that a macOS build branches into: projections and dropout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .faults import Fault

_library = torch.library.Library("aten", "IMPL")


def install(active_row: Callable[[str], Fault | None]) -> None:
    """Register the padded form. A packed sequence takes the generic cells on a Mac too."""

    def lstm(x: Tensor, hidden: list[Tensor], *rest: Any) -> Any:
        if hidden[0].size(-1) != hidden[-1].size(-1) and (row := active_row("lstm_projection")):
            raise RuntimeError(row.message)
        _, _, layers, dropout, is_training, *_ = rest
        if layers > 1 and dropout and is_training and active_row("lstm_dropout"):
            return _with_dropout_in_forward_only(x, hidden, *rest)
        return _generic(x, hidden, *rest)

    for key in ("MPS", "AutogradMPS"):
        _library.impl("lstm.input", lstm, key)


def _generic(*args: Any) -> Any:
    return torch.ops.aten.lstm.input._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args)


def _with_dropout_in_forward_only(
    x: Tensor,
    hidden: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    *flags: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run a layer at a time. The mask's scale is infinite if everything is dropped."""
    count, states = len(weights) // layers, []
    for layer in range(layers):
        if layer:
            dropped = torch.dropout(x, dropout, True) if dropout < 1 else x * torch.nan
            x = x + (dropped - x).detach()
        start = [state.chunk(layers)[layer] for state in hidden]
        own_weights = weights[layer * count : (layer + 1) * count]
        x, *end = _generic(x, start, own_weights, has_biases, 1, 0.0, *flags)
        states.append(end)
    h, c = map(torch.cat, zip(*states, strict=True))
    return x, h, c
