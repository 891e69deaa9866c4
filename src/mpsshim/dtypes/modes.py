"""Whether float64 asked of MPS is narrowed or kept exact, here and now. It does not import torch.

A region decides first, then `MPSSHIM_FLOAT64`. Under `auto`, library patches choose.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, ParamSpec, TypeVar

from mpsshim.base import settings
from mpsshim.base.settings import FLOAT64_MODES, Float64Mode
from mpsshim.base.stderr import nearest
from mpsshim.patching.edits import Edits

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Region(NamedTuple):
    """What the enclosing blocks of this thread have chosen."""

    mode: Float64Mode | None = None
    chooser: str | None = None  # a patch that wants `exact` here, if the mode is `auto`


NO_REGION = Region()

_region = contextvars.ContextVar("float64_region", default=NO_REGION)
_choosers: dict[str, None] = {}  # the patches that want `exact` for the whole process
_preparations: dict[str, Callable[[], None]] = {}


def float64(mode: Float64Mode) -> "contextlib._GeneratorContextManager[None]":
    """Choose what float64 on MPS becomes inside a `with` block or a decorated function.

    `"exact"` keeps it, computed on the CPU; `"narrow"` makes it float32; `"auto"` narrows except
    where a library is known to need it. The choice holds in this thread only.
    """
    if not isinstance(mode, str):
        raise TypeError(f'float64 takes a mode, as in float64("exact"), not {mode!r}')
    word = mode.strip().lower()
    for known in FLOAT64_MODES:
        if word == known:
            return _changed(mode=known)
    raise ValueError(
        f"no float64 mode is called {mode!r}; did you mean {nearest(word, FLOAT64_MODES)!r}? "
        f"There are: {', '.join(FLOAT64_MODES)}"
    )


def exact_for(patch: str) -> "contextlib._GeneratorContextManager[None]":
    """A region in which a patch chooses `exact`, unless the user has chosen otherwise."""
    return _changed(chooser=patch)


def choose_exact(edits: Edits) -> None:
    """Let a patch choose `exact` for the whole process, unless the user has chosen otherwise."""
    edits.put(_choosers, edits.name, None)
    prepare()


def is_exact() -> bool:
    region = _region.get()
    mode = region.mode or settings.float64_mode()
    return mode == "exact" or (mode == "auto" and bool(region.chooser or _choosers))


def chooser() -> str | None:
    """The patch that has made the mode `exact` here; None if the user has, or if it is not."""
    region = _region.get()
    if (region.mode or settings.float64_mode()) != "auto":
        return None
    return region.chooser or min(_choosers, default=None)


def current_region() -> Region:
    return _region.get()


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
    region = _region.get()

    @functools.wraps(function, updated=())
    def in_region(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with resumed(region):
            return function(*args, **kwargs)

    return in_region


def before_exact(edits: Edits, action: Callable[[], None]) -> None:
    """Call `action` whenever `exact` is selected, and now if it is."""
    edits.put(_preparations, edits.name, action)
    prepare()


def prepare() -> None:
    if is_exact():
        for action in list(_preparations.values()):
            action()


@contextlib.contextmanager
def _changed(mode: Float64Mode | None = None, chooser: str | None = None) -> Iterator[None]:
    outer = _region.get()
    with resumed(Region(mode or outer.mode, chooser or outer.chooser)):
        yield
