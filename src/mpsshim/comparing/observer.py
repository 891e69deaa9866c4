"""Watch a program's modules, losses, optimizers and downloads, and cut what is seen into steps.

A step ends at the first forward or backward pass after an optimizer has stepped, or when a parameter
is stepped again. So the many optimizers with which Pyro takes one step count as one.
"""

import functools
import os
import re
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from mpsshim.comparing import names, values
from mpsshim.comparing.records import TURNS_KEPT, Kind, Observation, Step
from mpsshim.comparing.sketches import Sketch
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, operands
from mpsshim.recording import callsites

_DOWNLOADS = "item tolist numpy cpu __array__ __float__ __int__ __repr__ __format__ __reduce_ex__"
_STORAGE_ERROR = 2.0**-23
_TORCH = os.path.dirname(torch.__file__) + os.sep


class _Thread(threading.local):
    paths: dict[int, str] | None = None  # of the modules inside the one that is running


class Observer:
    """`on_step` gets each step as it ends. `on_update` gets each parameter that was stepped."""

    def __init__(
        self, on_step: Callable[[Step], None], on_update: Callable[[Tensor], None]
    ) -> None:
        self.step = Step(1)
        self.is_recording = True
        self._on_step, self._on_update = on_step, on_update
        self._process = os.getpid()
        self._numbers = WeakIdKeyDictionary()  # of the parameters, by their first step
        self._names: list[str] = []
        self._known_names: dict[int, str] | None = None
        self._stepped: set[int] = set()
        self._stepping: FrameType | None = None  # of the outermost `Optimizer.step`
        self._before: list[tuple[Tensor, Sketch | None]] = []
        self._thread = _Thread()
        self._loss_site = ""

    def install(self, edits: Edits) -> None:
        edits.wrap(nn.Module, "__call__", self._call_module)
        edits.wrap(*internals.BACKWARD_ENGINE, self._run_backward)
        edits.on_undo(register_optimizer_step_pre_hook(self._before_step).remove)
        edits.on_undo(register_optimizer_step_post_hook(self._after_step).remove)

    def watch_downloads(self, edits: Edits) -> None:
        for name in _DOWNLOADS.split():
            edits.wrap(Tensor, name, self._download)
        edits.wrap(Tensor, "to", self._move)
        edits.wrap(torch, "save", self._save)
        edits.when_imported("safetensors.torch", lambda m: edits.wrap(m, "save_file", self._save))

    def note_result(self, result: object) -> list[str]:
        """Returns the parts that cannot be compared."""
        left_out = []
        for path, leaf in values.leaves(result, "result"):
            if isinstance(leaf, str):
                text = re.sub(r"\bmps(:0)?\b", "cpu", leaf)  # a reference's device is the CPU
                self._note("result", path, path, list(text.encode(errors="replace")), site="")
            elif values.is_numeric(leaf) and values.sketch(leaf) is not None:
                self._note("result", path, path, leaf, site="")
            elif leaf is not None:
                left_out.append(f"{path} ({type(leaf).__name__})")
        return left_out

    def end_step(self) -> None:
        ended, self.step = self.step, Step(self.step.number + 1)
        self._stepped.clear()
        self._known_names = None
        self._on_step(ended)

    def _is_watching(self) -> bool:
        """A forked worker has these wrappers too, and checkpointing reruns modules in backward."""
        is_hidden = internals.is_in_backward() or internals.is_tracing()
        return os.getpid() == self._process and not is_hidden

    def _is_stepping(self) -> bool:
        """A step that raised calls no hook at its end, so its frame is looked for."""
        frames = (frame for frame, _ in traceback.walk_stack(None))
        return self._stepping is not None and self._stepping in frames

    def _end_step_if_taken(self) -> None:
        if self._stepped and not self._is_stepping():
            self.end_step()

    def _note(
        self,
        kind: Kind,
        subject: str,
        name: str,
        value: Any,
        site: str | None = None,
        is_users: bool = False,
    ) -> None:
        turn = self._take_turn(kind, subject)
        if not self.is_recording or (sketch := values.sketch(value)) is None:
            return
        key = (kind, subject, turn if turn < TURNS_KEPT else TURNS_KEPT + turn % TURNS_KEPT)
        on_gpu = values.is_on_gpu(value)
        if (earlier := self.step.seen.get(key)) is not None:
            joined = earlier.sketch.joined(sketch, turn)
            self.step.seen[key] = earlier._replace(sketch=joined, on_gpu=on_gpu or earlier.on_gpu)
        else:
            site = _line() if site is None else site
            self.step.seen[key] = Observation(sketch, name, site, on_gpu, is_users)

    def _take_turn(self, kind: Kind, subject: str) -> int:
        turn = self.step.turns.get((kind, subject), 0)
        self.step.turns[kind, subject] = turn + 1
        return turn

    def _call_module(self, call: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Note what the outermost module returns and, in the first step, those inside it."""
        if self._thread.paths is not None:
            result = call(module, *args, **kwargs)
            if (path := self._thread.paths.get(id(module))) and self._is_watching():
                self._note_output(path, result)
            return result
        if not self._is_watching():
            return call(module, *args, **kwargs)
        self._end_step_if_taken()
        name = type(module).__name__
        inside = nn.Module.named_modules(module, prefix=name) if self.step.number == 1 else ()
        self._thread.paths = {id(inner): path for path, inner in inside}
        try:
            result = call(module, *args, **kwargs)
        finally:
            self._thread.paths = None
        self._note_output(name, result, is_users=True)
        return result

    def _note_output(self, path: str, result: object, is_users: bool = False) -> None:
        for index, t in enumerate(operands.tensors(result)):
            self._note("output", f"{path} {index}", path, t, is_users=is_users)

    def _run_backward(
        self, run: Function, outputs: Sequence[Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_watching():
            self._end_step_if_taken()
            self._loss_site = _line()
            for t in operands.tensors(outputs):
                self._note("loss", "", "", t, self._loss_site, is_users=True)
        return run(outputs, *args, **kwargs)

    def _download(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A reference cannot tell what would be on the GPU, so every run notes every such call."""
        result = function(*args, **kwargs)
        if (line := _programs_own_line()) and self._is_watching():
            self._note("download", line, "", args[0], is_users=_is_users(line))
        return result

    def _save(self, save: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = save(*args, **kwargs)
        if (line := _programs_own_line()) and self._is_watching():
            saved = args[0] if args else kwargs.get("obj", kwargs.get("tensors"))
            for path, leaf in values.leaves(saved, line):
                if (
                    isinstance(leaf, Tensor) and leaf.dtype is not torch.uint8
                ):  # no generator's state
                    self._note("download", path, "", leaf, is_users=_is_users(line))
        return result

    def _move(self, to: Function, t: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        result = to(t, *args, **kwargs)
        if (line := _programs_own_line()) and self._is_watching():
            device = args[0] if args else kwargs.get("device")
            if isinstance(device, (str, torch.device)) and str(device).startswith("cpu"):
                self._note("download", line, "", t)
            else:  # `x.to(y.device)` names the CPU in a reference, and must keep the turns in step
                self._take_turn("download", line)
        return result

    def _before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._is_stepping() or not self._is_watching():  # one optimizer may wrap another
            return
        if _scalers_value(optimizer, "found_inf", 0.0):  # an unfused step would not be called
            return
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not self._stepped.isdisjoint(map(id, parameters)):
            self.end_step()
        self._stepping = sys._getframe(1)
        self._before = [(p, values.sketch(p) if self.is_recording else None) for p in parameters]
        if not any(map(callable, (*args[1:], *kwargs.values()))):  # a closure computes them later
            self._note_gradients(optimizer)

    def _after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if sys._getframe(1) is not self._stepping:
            return
        # LBFGS can converge within one step, and then leaves gradients that are mere rounding.
        if any(map(callable, (*args[1:], *kwargs.values()))) and not isinstance(optimizer, LBFGS):
            self._note_gradients(optimizer)
        site = _line()
        for parameter, before in self._before:
            self._stepped.add(id(parameter))
            if before is not None and (after := values.sketch(parameter)) is not None:
                slack = _STORAGE_ERROR * after.norm
                self._note_parameter("update", parameter, after.minus(before), site, slack)
                self._note_parameter("parameter", parameter, after, site)
                if after.norm != before.norm:
                    self._on_update(parameter)
        self.step.is_training = True
        self._stepping, self._before = None, []

    def _note_gradients(self, optimizer: Any) -> None:
        scale = _scalers_value(optimizer, "grad_scale", 1.0)
        for parameter, before in self._before:
            gradient = parameter.grad if before is not None else None
            if gradient is not None and (sketch := values.sketch(gradient)) is not None:
                sketch = sketch._replace(values=sketch.values / scale, norm=sketch.norm / scale)
                self._note_parameter("gradient", parameter, sketch, self._loss_site)

    def _note_parameter(
        self, kind: Kind, parameter: Tensor, sketch: Sketch, site: str, slack: float = 0.0
    ) -> None:
        if (number := self._numbers.get(parameter)) is None:
            number = self._numbers[parameter] = len(self._names)
            if self._known_names is None:
                self._known_names = names.of_parameters()
            unnamed = f"parameter {number + 1}, of shape {list(sketch.shape)}"
            self._names.append(self._known_names.get(id(parameter), unnamed))
        seen = Observation(
            sketch, self._names[number], site, values.is_on_gpu(parameter), slack=slack
        )
        self.step.seen[kind, number, 0] = seen


def _scalers_value(optimizer: Any, name: str, default: float) -> float:
    """What `GradScaler` has left to a fused optimizer, which one device may lack."""
    value = getattr(optimizer, name, None)
    return default if value is None else float(value)


def _line() -> str:
    file, line = callsites.locate()[1]
    return f"{file}:{line}"


def _is_users(line: str) -> bool:
    return callsites.is_users(line.rpartition(":")[0])


def _programs_own_line() -> str | None:
    """The line that called a wrapper, unless it is torch's or ours, which differ by device."""
    frame = sys._getframe(2)
    file = frame.f_code.co_filename
    return None if _is_plumbing(file) else f"{file}:{frame.f_lineno}"


@functools.cache
def _is_plumbing(file: str) -> bool:
    return file.startswith(_TORCH) or callsites.is_ours(file)
