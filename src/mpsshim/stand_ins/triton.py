"""As much of triton as it takes to define kernels, for programs that have a path without them."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from mpsshim.stand_ins import uses


class JITFunction:
    """A kernel, which cannot be launched."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn
        uses.record("triton.jit")

    def __getitem__(self, grid: object) -> Callable[..., NoReturn]:
        return self.run

    def run(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"the triton kernel {self.fn.__module__}.{self.fn.__name__} cannot run on a Mac, and "
            "mpsshim's stand-in only lets it be defined; look for an option of the program that "
            "does without it"
        )

    __call__ = warmup = run


def jit(fn: Callable[..., Any] | None = None, **how_to_compile: Any) -> Any:
    return JITFunction if fn is None else JITFunction(fn)


def _tuning(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
    """A decorator that says how to launch a kernel."""
    return lambda kernel: kernel


class Config:
    def __init__(
        self,
        kwargs: dict[str, Any],
        num_warps: int = 4,
        num_stages: int = 3,
        num_ctas: int = 1,
        **others: Any,
    ) -> None:
        self.kwargs, self.num_warps = kwargs, num_warps
        self.num_stages, self.num_ctas = num_stages, num_ctas
        vars(self).update(others)


class OutOfResources(Exception):
    """Programs catch it round a launch."""


class _Word:
    """A name of the kernels' language, which an annotation or a default value may mention."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "_Word":
        if name.startswith("_"):
            raise AttributeError(name)
        return _word(f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        uses.refuse("triton", f"a call of {self._name}")

    def __or__(self, other: object) -> "_Word":
        return self

    __ror__ = __or__

    def __repr__(self) -> str:
        return self._name


class constexpr:
    """As an annotation it is a type. Called, it gives the value itself."""

    def __new__(cls, value: Any) -> Any:
        return value


_word = functools.cache(_Word)


def cdiv(x: int, y: int) -> int:
    return (x + y - 1) // y


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length() if n else 0


_LANGUAGE = {"constexpr": constexpr, "__getattr__": _word("triton.language").__getattr__}
_KERNELS = {"JITFunction": JITFunction, "jit": jit}
_TUNING = {
    "autotune": _tuning,
    "heuristics": _tuning,
    "Config": Config,
    "OutOfResources": OutOfResources,
}
MODULES: dict[str, dict[str, Any]] = {
    "triton": {
        "__version__": "3.2.0",
        "cdiv": cdiv,
        "next_power_of_2": next_power_of_2,
        **_KERNELS,
        **_TUNING,
    },
    "triton.language": _LANGUAGE,
    "triton.language.*": _LANGUAGE,
    "triton.runtime": {"JITFunction": JITFunction, **_TUNING},
    "triton.runtime.jit": _KERNELS,
    "triton.runtime.autotuner": _TUNING,
    "triton.testing": {
        "perf_report": _tuning,
        "Benchmark": _tuning,
        "do_bench": _word("triton.testing.do_bench"),
    },
}
