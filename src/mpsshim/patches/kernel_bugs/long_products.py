"""Matrix products that add up 32,767 terms or more, into which M1 and M2 chips add stray memory.

A product of (rows, inner) by (inner, columns) sums over `inner`, and its two gradients over the other
sizes. So each long size is split before autograd sees it, and backward then needs no remedy.
"""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mpsshim.ops.workarounds import Call, Workaround, functions_named
from mpsshim.patches.kernel_bugs import inner_calls
from mpsshim.patches.kernel_bugs.remedies import GITHUB, needs_gradient
from mpsshim.pytorch import operands, quirks
from mpsshim.pytorch.private_calls import untraced

LONG = 32767
_TILED = 16  # a thinner product takes another kernel
_FEWEST_ELEMENTS = LONG * _TILED  # in one of the factors


def _is_long(size: int) -> bool:
    """The compiler's symbolic sizes are not."""
    return type(size) is int and size >= LONG


def _is_barely_long(size: int) -> bool:
    """From torch 2.14, a 2-D product takes a sound kernel, but only from a larger size on."""
    return type(size) is int and size == LONG


def meets_fault(
    a: Tensor, b: Tensor, sizes: tuple[int, int, int], is_faulty: Callable[[int], bool]
) -> bool:
    """Whether a product with these rows, inner size and columns has a sum of a faulty length."""
    rows, inner, columns = sizes
    sums = (inner, rows if needs_gradient(b) else 0, columns if needs_gradient(a) else 0)
    return (
        any(map(is_faulty, sums))
        and all(type(size) is not int or size >= _TILED for size in sizes)
        and a.is_floating_point()
        and (a.dtype is b.dtype or quirks.is_autocasting())  # or else torch says what is wrong
        and quirks.may_be_m1_or_m2()
    )


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, from products that have no long sum, in backward either."""
    (rows, inner), columns = untraced(lambda: (a.shape[-2:], b.size(-1)))
    if _is_long(inner):
        products = map(multiply, _parts(a, -1), _parts(b, -2))
        first = next(products)
        return sum(products, first.float()).to(first.dtype)
    if _is_long(rows) and needs_gradient(b):
        return torch.cat([multiply(part, b) for part in _parts(a, -2)], -2)
    if _is_long(columns) and needs_gradient(a):
        return torch.cat([multiply(a, part) for part in _parts(b, -1)], -1)
    return a.mm(b) if a.dim() == 2 else a.bmm(b)


def _parts(t: Tensor, dim: int) -> tuple[Tensor, ...]:
    return t.chunk(math.ceil(untraced(lambda: t.size(dim)) / (LONG - 1)), dim)


def _has_long_axis(*args: Any, **kwargs: Any) -> bool:
    for t in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(t, Tensor) and any(map(_is_long, t.shape)):
            return True
    return False


def _has_long_matrix(input: Tensor, other: Tensor, *, out: Any = None) -> bool:
    """Whether `matmul` may have a long size, once it has folded a batch into the rows."""
    m, n = input.numel(), other.numel()
    if not (type(m) is int and m >= _FEWEST_ELEMENTS) and not (
        type(n) is int and n >= _FEWEST_ELEMENTS
    ):
        return False
    inner = input.size(-1)
    return type(m + n) is not int or inner >= LONG or max(m, n) >= inner * LONG


def _has_large_operand(*args: Any, **kwargs: Any) -> bool:
    """Of more than two operands, small ones can make a large factor between them."""
    sizes = [t.numel() for t in operands.tensors((args, kwargs))]
    least = _FEWEST_ELEMENTS if len(sizes) <= 2 else LONG
    return any(type(size) is int and size >= least for size in sizes)


def _factors(call: Call) -> tuple[Any, Any]:
    named = {"self": call.named.get("input"), **call.named}
    first = named.get("batch1", named.get("mat1", named["self"]))
    return first, named.get("batch2", named.get("mat2"))


def _meets(rank: int, is_faulty: Callable[[int], bool], call: Call) -> bool:
    a, b = _factors(call)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.dim() == b.dim() == rank):
        return False  # a deprecated signature, or a mistake
    do_fit = (a.shape[:-2], a.size(-1)) == (b.shape[:-2], b.size(-2))
    sizes = (a.size(-2), a.size(-1), b.size(-1))
    if not (do_fit and meets_fault(a, b, sizes, is_faulty)) or call.named.get("alpha") == 0:
        return False
    shape = (*(() if call.name == "aten::addbmm" else a.shape[:-2]), sizes[0], sizes[2])
    return _is_allowed(call) and not (call.is_in_place and call.args[0].shape != shape)


def _writes(call: Call) -> bool:
    """Whether the result goes into a given tensor. Autocast leaves such a call alone."""
    return call.is_in_place or call.kwargs.get("out") is not None


def _is_allowed(call: Call) -> bool:
    """Whether torch takes these dtypes, and this `out`. If not, it says what is wrong."""
    given = list(operands.tensors((call.args, call.kwargs)))
    if call.kwargs.get("out") is not None and any(map(needs_gradient, given)):
        return False
    return len({t.dtype for t in given}) == 1 or (quirks.is_autocasting() and not _writes(call))


def _in_parts(call: Call) -> Any:
    (a, b), alpha = _factors(call), call.named.get("alpha", 1)
    is_cast = quirks.is_autocasting() and not _writes(call)
    dtype = torch.get_autocast_dtype("mps") if is_cast else a.dtype
    working = dtype if alpha == 1 else torch.float32  # a half might overflow before it is scaled
    with quirks.without_autocast():
        result = multiply(a.to(working), b.to(working))
    if call.name == "aten::addbmm":
        result = result.sum(0)
    if alpha != 1:
        result = result * alpha
    if (beta := call.named.get("beta")) is not None:
        addend = call.named["self" if "self" in call.named else "input"].to(working)
        if beta == 0:  # its NaNs are ignored, but it gets a gradient
            addend = addend.clone().zero_()
        result = result.add(addend.expand_as(result), alpha=beta)
    return call.deliver(result.to(dtype))


def _may_be_covered(call: Call) -> bool:
    return quirks.may_be_m1_or_m2() and (not _writes(call) or _is_allowed(call))


OF_BATCHES = Workaround(
    "long_batched_product",
    "on M1 and M2, a product of 32767 terms or more is wrong",
    f"{GITHUB}/issues/195163",
    functions=functions_named("bmm", "baddbmm", "addbmm"),
    precheck=_has_long_axis,
    when=partial(_meets, 3, _is_long),
    remedy=_in_parts,
    torch=">=2.7",
)
_of_matrices = partial(
    dataclasses.replace, OF_BATCHES, name="long_product", functions=functions_named("mm", "addmm")
)
_of_composite = partial(
    dataclasses.replace,
    OF_BATCHES,
    name="long_product long_batched_product",
    when=_may_be_covered,
    remedy=inner_calls.cover,
    records_itself=True,
)
# `linear` has the same two rows, so each comes with its test of a size.
OF_MATRICES = {
    _of_matrices(
        link=f"{GITHUB}/issues/193487", when=partial(_meets, 2, _is_long), torch=">=2.7,<2.14"
    ): _is_long,
    _of_matrices(
        fault="on M1 and M2, a product of exactly 32767 terms is wrong",
        when=partial(_meets, 2, _is_barely_long),
        torch=">=2.14",
    ): _is_barely_long,
}
ROWS = (
    *OF_MATRICES,
    OF_BATCHES,
    _of_composite(
        functions="matmul linalg.matmul Tensor.matmul Tensor.__matmul__", precheck=_has_long_matrix
    ),
    _of_composite(
        functions="einsum tensordot linalg.multi_dot chain_matmul "
        + "gru_cell lstm_cell rnn_relu_cell rnn_tanh_cell "
        + functions_named("inner", "cov", "corrcoef"),
        precheck=_has_large_operand,
    ),
)
