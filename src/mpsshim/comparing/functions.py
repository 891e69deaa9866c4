"""`mpsshim.compare`: compare a function, in this process."""

import contextlib
import inspect
import itertools
import logging
import os
import random
import sys
import tempfile
import types
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TextIO

import numpy as np
import torch
import wrapt

from mpsshim.base import settings, versions
from mpsshim.base.locks import new_lock
from mpsshim.base.stderr import say
from mpsshim.comparing import closures, folders, inquiry, roles
from mpsshim.comparing.comparison import Comparison
from mpsshim.comparing.records import Request, Run
from mpsshim.pytorch import compiler
from mpsshim.runtime import notebook

_lock = new_lock()  # the roles change the whole process


def compare(
    function: Callable[[], object], *, steps: int | Literal["all"] = "all", in_place: bool = False
) -> Comparison:
    """Call a function that asks for `mps` on the GPU and on the CPU, and say whether they agree.

    Its training is compared step by step, and then what it returns. With a number for `steps` it is
    stopped after that many optimizer steps. It is called three times or more, each time in a copy
    of the working folder unless `in_place` is true.
    """
    _check_arguments(function, steps)
    if not versions.mps_available():
        return Comparison("unknown", "There is no MPS device here.")
    with _lock, tempfile.TemporaryDirectory(prefix="mpsshim-compare-") as name:
        scratch, numbers = Path(name).resolve(), itertools.count()
        try:
            folder = None if in_place else folders.Copy(Path.cwd(), scratch)
        except folders.TooLarge as error:
            advice = "work in a smaller one or, if the function writes no file, pass in_place=True"
            raise folders.TooLarge(f"{error}; {advice}") from None
        if folder and settings.log_level() != "quiet":
            say(f"mpsshim compare: {folder.notice()}")

        def runner(request: Request) -> Run:
            run = Run(scratch / f"steps-{next(numbers)}")
            with _apart(function, request, folder):
                roles.play(function, request, run)
            if request.is_timed and not (run.was_stopped or run.error):
                with _apart(function, request, folder):
                    run.seconds = roles.time_whole(function, request)
            return run

        return inquiry.inquire(runner, None if steps == "all" else steps)


def _check_arguments(function: Callable[[], object], steps: object) -> None:
    if not callable(function):
        raise TypeError(
            "compare takes a function, as in compare(analysis), and not its result: "
            f"this is a {type(function).__name__}"
        )
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError("compare takes a plain function, not a generator or a coroutine")
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        advice = "wrap it, as in compare(lambda: analysis('mps'))"
        raise TypeError(
            f"compare calls the function with no arguments ({error}); {advice}"
        ) from None
    except ValueError:
        pass  # a built-in function may have no signature
    if steps != "all" and (type(steps) is not int or steps < 1):
        raise ValueError(f'steps must be a whole number above 0, or "all", not {steps!r}')


@contextlib.contextmanager
def _apart(function: object, request: Request, folder: folders.Copy | None) -> Iterator[None]:
    """Let one call leave nothing behind: no output, file, setting or change of random state."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(notebook.memory_kept())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(random.setstate, random.getstate())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        strictness = torch.get_deterministic_debug_mode()
        stack.callback(torch.set_deterministic_debug_mode, strictness)
        stack.callback(_restore_default_device, torch.empty(0).device)
        stack.callback(setattr, logging.root, "handlers", list(logging.root.handlers))
        if pyro := sys.modules.get("pyro"):  # a function may clear its store, and fill it again
            store = pyro.get_param_store()
            stack.enter_context(store.scope(store.get_state()))
        if compiler.MODULE in sys.modules and hasattr(torch.compiler, "set_stance"):
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if folder:
            folder.refresh()
            stack.callback(os.chdir, folder.original)
            stack.callback(_forget_modules_in, folder.path)
            os.chdir(folder.path)
        stored = list(pyro.get_param_store().named_parameters()) if pyro else []
        stack.enter_context(closures.lent([function, stored], request.on_gpu))
        stack.enter_context(contextlib.redirect_stdout(_Muted(sys.stdout, stack)))
        stack.enter_context(contextlib.redirect_stderr(_Muted(sys.stderr, stack)))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _restore_default_device(device: torch.device) -> None:
    if torch.empty(0).device != device:
        torch.set_default_device(None if device.type == "cpu" else device)


def _forget_modules_in(folder: Path) -> None:
    """What was imported from the copy must be imported again, from the user's own files."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        if isinstance(file, str) and file.startswith(f"{folder}{os.sep}"):
            del sys.modules[name]


class _Muted(wrapt.ObjectProxy):  # type: ignore[type-arg]
    """A stream that is silent until a block ends. A logger that keeps it is heard again then."""

    def __init__(self, stream: TextIO, block: contextlib.ExitStack) -> None:
        super().__init__(stream)
        self._self_is_muted = True
        block.callback(setattr, self, "_self_is_muted", False)

    def write(self, text: str) -> int:
        return len(text) if self._self_is_muted else int(self.__wrapped__.write(text))
