"""Refuse an LSTM with projections, as the fused kernel does that a macOS build branches into."""

from collections.abc import Callable
from typing import Any

import torch

from .faults import Fault

_library = torch.library.Library("aten", "IMPL")


def install(active_row: Callable[[str], Fault | None]) -> None:
    """Register the padded form. A packed sequence takes the generic cells on a Mac too."""

    def lstm(x: torch.Tensor, hidden: list[torch.Tensor], *rest: Any) -> Any:
        if hidden[0].size(-1) != hidden[-1].size(-1) and (row := active_row("lstm_projection")):
            raise RuntimeError(row.message)
        generic = torch._C.DispatchKey.CompositeImplicitAutograd
        return torch.ops.aten.lstm.input._op_dk(generic, x, hidden, *rest)

    for key in ("MPS", "AutogradMPS"):
        _library.impl("lstm.input", lstm, key)
