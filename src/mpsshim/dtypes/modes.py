"""Whether float64 asked of MPS is narrowed or kept exact, here and now. It does not import torch.

A region decides first, then `MPSSHIM_FLOAT64`. Under `auto`, library patches and torch's default
dtype choose.
"""

import contextlib
import contextvars
import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple, ParamSpec, TypeVar

from mpsshim.base import settings
from mpsshim.base.settings import FLOAT64_MODES, Float64Mode
from mpsshim.base.stderr import nearest
from mpsshim.patching import facts
from mpsshim.patching.edits import Edits

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Region(NamedTuple):
    """What the enclosing blocks of this thread have chosen."""

    mode: Float64Mode | None = None
    chooser: str | None = None  # a patch that wants `exact` here, if the mode is `auto`
    outer: "Region | None" = None  # what holds again after a `with` block


NO_REGION = Region()
DEFAULT_DTYPE = "default_dtype"  # as a chooser
_INHERITED = "MPSSHIM_EXACT_FOR"

_region = contextvars.ContextVar("float64_region", default=NO_REGION)
_choosers: dict[str, None] = {}  # the patches that want `exact` for the whole process
# Those of the parent, since a worker is to compute as its parent would, whatever it has imported.
_inherited = settings.words(_INHERITED)


def float64(mode: Float64Mode) -> "Choice":
    """Choose what float64 on MPS becomes inside a `with` block or a decorated function.

    `"exact"` keeps it, computed on the CPU; `"narrow"` makes it float32; `"auto"` narrows except
    where float64 is the default dtype, or a library is known to need it. The choice holds in this
    thread only.
    """
    if not isinstance(mode, str):
        raise TypeError(f'float64 takes a mode, as in float64("exact"), not {mode!r}')
    word = mode.strip().lower()
    for known in FLOAT64_MODES:
        if word == known:
            return Choice(mode=known)
    raise ValueError(
        f"no float64 mode is called {mode!r}; did you mean {nearest(word, FLOAT64_MODES)!r}? "
        f"There are: {', '.join(FLOAT64_MODES)}"
    )


def exact_for(patch: str) -> "Choice":
    """A region in which a patch chooses `exact`, unless the user has chosen otherwise."""
    return Choice(chooser=patch)


def choose_exact(edits: Edits) -> None:
    """Let a patch choose `exact` for the whole process, unless the user has chosen otherwise."""
    edits.on_undo(tell_children)
    edits.put(_choosers, edits.name, None)
    tell_children()
    prepare()


def tell_children() -> None:
    """Have the processes that start from now on choose `exact` if this whole one does."""
    torch = sys.modules["torch"]
    by_dtype = [DEFAULT_DTYPE] if torch.get_default_dtype() is torch.float64 else []
    if names := ",".join(sorted({*_choosers, *_inherited, *by_dtype})):
        os.environ[_INHERITED] = names
    else:
        os.environ.pop(_INHERITED, None)


def is_exact() -> bool:
    region = _region.get()
    mode = region.mode or settings.float64_mode()
    if mode != "auto" or region.chooser or _choosers or _inherited:
        return mode != "narrow"
    torch = sys.modules["torch"]
    return torch.get_default_dtype() is torch.float64


def chooser() -> str | None:
    """What has made the mode `exact` here; None if the user has, or if it is not."""
    region = _region.get()
    if (region.mode or settings.float64_mode()) != "auto" or not is_exact():
        return None
    return region.chooser or min((*_choosers, *_inherited), default=DEFAULT_DTYPE)


def current_region() -> Region:
    """The region, for a call that is made later, when the default dtype may be another."""
    region = _region.get()
    if facts.FLOAT64_WAS_DEFAULT.holds and chooser() == DEFAULT_DTYPE:
        return region._replace(chooser=DEFAULT_DTYPE)
    return region


@contextlib.contextmanager
def resumed(region: Region) -> Iterator[None]:
    """Enter a region again, as a backward pass must, later and in another thread."""
    token = _region.set(region)
    try:
        prepare()
        yield
    finally:
        _region.reset(token)


def bound(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """The function, made to run in the present region whenever it is called."""
    region = current_region()

    @functools.wraps(function, updated=())
    def in_region(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with resumed(region):
            return function(*args, **kwargs)

    return in_region


def prepare() -> None:
    """Have the support for hosted tensors installed if `exact` has been asked for.

    A float64 default dtype asks for it only once MPS is used, since many CPU programs set one.
    """
    if facts.EXACT_WAS_SELECTED.holds:
        return
    region = _region.get()
    mode = region.mode or settings.float64_mode()
    choosers = {region.chooser, *_choosers, *_inherited} - {None, DEFAULT_DTYPE}
    if mode == "exact" or (mode == "auto" and choosers):
        facts.EXACT_WAS_SELECTED.establish()


class Choice:
    """A region, as a context manager and as a decorator. One can be used any number of times."""

    def __init__(self, mode: Float64Mode | None = None, chooser: str | None = None) -> None:
        self._mode, self._chooser = mode, chooser

    def __enter__(self) -> None:
        _region.set(self._region_here()._replace(outer=_region.get()))
        prepare()

    def __exit__(self, *error: object) -> None:
        if outer := _region.get().outer:  # a generator may be closed in another thread
            _region.set(outer)

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Run a function in the region. A generator or coroutine is in it only while it runs."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with resumed(self._region_here()):
                return function(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            return (yield from _Paused(self._region_here()).run(call(*args, **kwargs)))

        async def wait(*args: Any, **kwargs: Any) -> Any:
            return await _Paused(self._region_here()).run(call(*args, **kwargs))

        async def generate_and_wait(*args: Any, **kwargs: Any) -> Any:
            paused, generator = _Paused(self._region_here()), call(*args, **kwargs)
            step = generator.asend(None)
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    item = await paused.run(step)
                    try:
                        step = generator.asend((yield item))
                    except BaseException as error:
                        step = generator.athrow(error)

        wrapper: Callable[..., Any] = call
        if inspect.isgeneratorfunction(function):
            wrapper = generate
        elif inspect.iscoroutinefunction(function):
            wrapper = wait
        elif inspect.isasyncgenfunction(function):
            wrapper = generate_and_wait
        return functools.wraps(function)(wrapper)

    def _region_here(self) -> Region:
        outer = _region.get()
        return Region(self._mode or outer.mode, self._chooser or outer.chooser)


class _Paused:
    """Keeps a generator's or a coroutine's region, and its open blocks, while it is suspended."""

    def __init__(self, region: Region) -> None:
        self._region = region

    @types.coroutine
    def run(self, steps: Any) -> Generator[Any, Any, Any]:
        advance, value = steps.send, None
        while True:
            with resumed(self._region):
                try:
                    item = advance(value)
                except StopIteration as stop:
                    return stop.value
                finally:
                    self._region = _region.get()
            try:
                advance, value = steps.send, (yield item)
            except BaseException as error:
                advance, value = steps.throw, error
