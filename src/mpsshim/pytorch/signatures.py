"""What kind of function a name stands for, judged by its op's schema and tags."""

import functools

import torch

from mpsshim.pytorch import kernels, schemas


@functools.cache
def plain_name(name: str) -> str:
    """`add` for `add_`, `__iadd__`, `__radd__` and `aten::add_`."""
    name = name.removeprefix("aten::")
    if not (name.startswith("__") and name.endswith("__")):
        return name.removesuffix("_")
    word = name.strip("_")
    is_variant = word.startswith(("i", "r")) and f"__{word[1:]}__" in schemas.OPERATORS
    return word[1:] if is_variant else word


def is_factory(name: str) -> bool:
    """Whether it makes a tensor on a `device` that it is given."""
    return name in schemas.op_names(r" device[=,)]")


def is_like_its_operand(name: str) -> bool:
    return name.endswith("_like") or name.startswith("new_")


@functools.cache
def ignores_operands_device(name: str) -> bool:
    """Whether a tensor argument is only a size or a value, as in `zeros(n)`."""
    follows_operands = name.lstrip("_").startswith(("sparse", "nested", "to", "pin", "is_pinned"))
    follows_operands = follows_operands or name == "normal"  # its mean and deviation can be tensors
    return is_factory(name) and not (is_like_its_operand(name) or follows_operands)


@functools.cache
def is_pointwise(name: str) -> bool:
    if listed := schemas.pointwise_names():  # loading every op would take a tenth of a second
        return name in listed
    overloads = kernels.overloads(f"aten::{name}")
    return any(torch.Tag.pointwise in kernels.resolve(overload).tags for overload in overloads)
