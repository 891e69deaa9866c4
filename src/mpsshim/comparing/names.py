"""Name a parameter as its program does."""

import sys

from torch import nn

from mpsshim.pytorch import first_use


def of_parameters() -> dict[int, str]:
    """By id. The longest path is the one from the outermost module."""
    names: dict[int, str] = {}
    for module in filter(vars, first_use.instances_of(nn.Module)):  # an empty one is being built
        for path, parameter in nn.Module.named_parameters(module):
            name = f"{type(module).__name__}.{path}"
            if name.count(".") > names.get(id(parameter), "").count("."):
                names[id(parameter)] = name
    if pyro := sys.modules.get("pyro"):
        for name, parameter in pyro.get_param_store().named_parameters():
            names.setdefault(id(parameter), name)
    return names
