"""Supply a stand-in when Python has looked everywhere else for its package.

Each package has a module of its name in `stand_ins`, whose `MODULES` gives the members of each submodule.
A key that ends in `.*` stands for all the modules below it.
"""

import importlib
import re
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mpsshim.base import settings, versions
from mpsshim.runtime import hidden_triton

_ABSENT = re.compile(r"No module named '(\w+)'|not found in your environment: (\w+)")


def install() -> None:
    sys.meta_path.append(_finder)


def advice_after(error: str) -> str | None:
    """What to do about an error whose text says that a package for CUDA is absent."""
    package = (match := _ABSENT.search(error)) and (match[1] or match[2])
    is_a_mac = sys.platform == "darwin" or settings.switch("MPSSHIM_SIMULATE")
    if package not in settings.CUDA_ONLY or not (is_a_mac or versions.mps_available()):
        return None
    if package not in settings.STAND_INS:
        return (
            f"{package} is made for NVIDIA's GPUs, and has no stand-in; look for an option of the "
            "program that does without it"
        )
    if package in (chosen := settings.stand_ins()):
        return None
    wanted = ",".join([*chosen, package])
    return f"{package} needs CUDA; set MPSSHIM_STAND_INS={wanted} to have a stand-in supplied"


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, is_submodule, _ = name.partition(".")
        if is_submodule:
            if getattr(sys.modules.get(package), "__loader__", None) is not self:
                return None
            if _members(name) is None:
                # Named after the package, or `from a import b` would replace it with its own error.
                raise ModuleNotFoundError(_lacks(name), name=package)
        elif name not in settings.STAND_INS or name not in settings.stand_ins():
            return None
        if package == "triton" and hidden_triton.is_torch_asking():
            return None
        return ModuleSpec(name, self, origin="mpsshim's stand-in", is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__

        def submodule(attribute: str) -> ModuleType:
            if _members(f"{name}.{attribute}") is None:
                raise AttributeError(_lacks(f"{name}.{attribute}"))
            return importlib.import_module(f"{name}.{attribute}")

        if name == "triton":
            hidden_triton.hide()
        vars(module).update({"__getattr__": submodule, **(_members(name) or {})})


_finder = _Finder()


def _members(name: str) -> dict[str, Any] | None:
    importlib.import_module("torch")  # first: its patches import modules that a stand-in imports
    stand_in = importlib.import_module(f"mpsshim.stand_ins.{name.partition('.')[0]}")
    modules: dict[str, dict[str, Any]] = stand_in.MODULES
    keys = (key for key in modules if key.endswith("*") and name.startswith(key[:-1]))
    return modules.get(name, modules.get(next(keys, "")))


def _lacks(name: str) -> str:
    return f"mpsshim's stand-in for {name.partition('.')[0]} has no {name}"
