"""Find what the program calls an off-device tensor."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType

from torch import Tensor, nn

from mpsshim.pytorch import internals
from mpsshim.recording import callsites

_FRAMES = 4
_OUR_REFERENCES = 3  # to a snapshot: the frame, our variable, and `getrefcount`'s argument


def name_of(t: Tensor) -> tuple[str, str] | None:
    """The tensor's name, and that of what must be moved: its module, or itself."""
    t = internals.base_of(t)
    variables = list(_variables())
    for name, value in variables:
        if value is t:
            return name, name
    # The module that was left behind is the largest whose state is all on this device.
    found: list[tuple[int, str, str]] = []
    for name, value in variables:
        if issubclass(type(value), nn.Module):
            found += _in_module(t, name, value)  # type: ignore[arg-type]
        elif name == "self":
            attributes = getattr(value, "__dict__", {})
            found += [(0, f"self.{k}", f"self.{k}") for k, v in attributes.items() if v is t]
    return max(found, key=lambda candidate: candidate[0])[1:] if found else None


def _in_module(t: Tensor, root_name: str, root: nn.Module) -> Iterator[tuple[int, str, str]]:
    for path, module in root.named_modules(prefix=root_name):
        state = dict((*module.named_parameters(), *module.named_buffers()))
        for key, value in (*state.items(), *vars(module).items()):
            if value is t:
                whole = key in state and all(s.device == t.device for s in state.values())
                name = f"{path}.{key}"
                yield (len(state), name, path) if whole else (0, name, name)


def _variables() -> Iterator[tuple[str, object]]:
    frame = callsites.frames()[0]
    for _ in range(_FRAMES):
        if frame is None:
            return
        yield from _locals(frame)
        yield from list(frame.f_globals.items())
        frame = frame.f_back
        while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
            frame = frame.f_back


def _locals(frame: FrameType) -> list[tuple[str, object]]:
    """A frame's variables, read without keeping them alive.

    Before Python 3.13, reading them leaves a snapshot in the frame, which would hold every tensor
    of a training function on the GPU until it returns. The snapshot is emptied unless the program
    has kept it, as the result of `locals()`.
    """
    names = frame.f_locals
    items = list(names.items())
    is_snapshot = type(names) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_snapshot and sys.getrefcount(names) <= _OUR_REFERENCES:
        names.clear()
    return items
