"""Decompositions of special functions and of linear algebra; `decompositions.py` has the rules."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_HIGHEST_DEGREE = 32  # each degree of a polynomial costs about eight launches
# Up to this 1-norm, the Taylor polynomial of degree 18 gives `exp` to float32's precision
# (Bader, Blanes and Casas, 2019). The CPU's kernel uses the same bound.
_TAYLOR_RADIUS = 3.01
_LARGEST_LOG = 87  # of a float32 whose reciprocal is a normal number too


def log_ndtr(x: Tensor) -> Tensor:
    """The log of the normal CDF, from `erfcx`: Metal's `erfc` is `1 - erf` and has no tail."""
    (x,) = _as_float32(x)
    t = x * math.sqrt(0.5)
    scaled_tail, square = torch.special.erfcx(t.abs()) / 2, t * t
    return torch.where(x < 0, scaled_tail.log() - square, (-scaled_tail * (-square).exp()).log1p())


def next_legendre(x: Tensor, k: int, before: Tensor, current: Tensor) -> Tensor:
    return ((2 * k + 1) * x * current - k * before) / (k + 1)


def next_laguerre(x: Tensor, k: int, before: Tensor, current: Tensor) -> Tensor:
    return ((2 * k + (-x + 1)) * current - k * before) / (k + 1)


def polynomial(
    following: Callable[[Tensor, int, Tensor, Tensor], Tensor], x: Tensor, n: Tensor
) -> Tensor:
    """Follow a three-term recurrence. It waits for the highest degree, unless that is a number."""
    x, n = _as_float32(x, n)
    highest = int(n.max())
    if highest > _HIGHEST_DEGREE:
        raise ValueError
    x, n = (
        t if t.is_mps else torch.full((), t.item(), dtype=t.dtype, device="mps") for t in (x, n)
    )
    x, degree = torch.broadcast_tensors(x, n.trunc())
    before, current = torch.zeros_like(x), torch.ones_like(x)
    result: Tensor = (degree == 0).to(x.dtype)  # a negative degree gives zero
    for k in range(highest):
        before, current = current, following(x, k, before, current)
        result = torch.where(degree == k + 1, current, result)
    return result


def _as_float32(*inputs: Tensor) -> list[Tensor]:
    """The operands of a special function, which takes integers, and no half precision."""
    dtype = torch.result_type(inputs[0], inputs[-1])
    if not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    if dtype is not torch.float32:
        raise TypeError
    return [t.to(dtype) for t in inputs]


def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Mantissa and exponent, from the bits: `log2` rounds, and Metal flushes subnormals to zero."""
    if not x.is_floating_point():
        raise TypeError
    bits = x.float().view(torch.int32)
    magnitude = bits & 0x7FFFFFFF
    is_subnormal = magnitude < 2**23  # it is then that integer times 2^-149
    normal = torch.where(is_subnormal, magnitude.float().view(torch.int32), magnitude)
    exponent = (normal >> 23) - 126 - is_subnormal.int() * 149
    mantissa = (bits - magnitude) | (126 << 23) | (normal & (2**23 - 1))
    is_special = (magnitude == 0) | (magnitude >= 0xFF << 23)
    mantissa = torch.where(is_special, bits, mantissa).view(torch.float32)
    return mantissa.to(x.dtype), exponent.masked_fill(is_special, 0)


def logspace(start: float, end: float, steps: int, base: float = 10.0) -> Tensor:
    """Powers of `base`, with each exponent counted from the nearer end, as on the CPU."""
    if steps < 0 or base <= 0 or not math.isfinite(start + end + base):
        raise ValueError
    if max(abs(start), abs(end)) * abs(math.log(base)) > _LARGEST_LOG:
        raise ValueError
    first, last = torch.tensor([start, end], dtype=torch.float32, device="cpu")
    step = float((last - first) / max(steps - 1, 1))
    i = torch.arange(steps, dtype=torch.float32, device="mps")
    exponents = torch.where(
        i < max(steps // 2, 1), i * step + float(first), float(last) - (steps - 1 - i) * step
    )
    rounded_base = torch.tensor(base, dtype=torch.float32, device="cpu").item()
    powers = torch.pow(rounded_base, exponents)
    if rounded_base != base:  # the CPU raises the base in double precision
        return powers * (exponents * math.log(base / rounded_base)).exp()
    if base % 1:
        return powers
    is_whole = (exponents >= 0) & (exponents == exponents.round())  # Metal's `pow` may miss 1000
    return torch.where(is_whole, powers.round(), powers)


def matrix_exp(a: Tensor) -> Tensor:
    """The exponential, by scaling and squaring. It waits once, for their number, as CUDA's does."""
    if a.dtype not in (torch.float32, torch.complex64) or a.dim() < 2 or a.size(-1) != a.size(-2):
        raise ValueError
    if a.size(-1) <= 1 or not a.numel():
        return a.exp()
    matrices = a.reshape(-1, *a.shape[-2:])
    norms = matrices.abs().sum(1, keepdim=True).amax(2, keepdim=True)
    squarings = (norms / _TAYLOR_RADIUS).log2().ceil().clamp(min=0)
    # `int` declines an infinity, and with it a NaN, which a reduction might skip.
    most = int(squarings.nan_to_num(math.inf, math.inf).max())
    powers_of_two = ((127 - squarings.int()) << 23).view(torch.float32)  # `exp2` may round
    result = _taylor_exp(matrices * powers_of_two)
    for done in range(most):
        result = torch.where(squarings > done, result @ result, result)
    return result.view(a.shape)


def _taylor_exp(a: Tensor) -> Tensor:
    """The polynomial of degree 19 in seven products, by Paterson and Stockmeyer's scheme."""
    square = a @ a
    powers = (torch.eye(a.size(-1), dtype=a.dtype, device=a.device), a, square, square @ a)
    fourth = square @ square

    def block(lowest: int, total: Tensor) -> Tensor:
        for k in reversed(range(4)):
            total = total.add(powers[k], alpha=1 / math.factorial(lowest + k))
        return total

    result = block(16, torch.zeros_like(a))
    for lowest in (12, 8, 4, 0):
        result = block(lowest, fourth @ result)
    return result


def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    half = torch.linalg.solve_triangular(lower, b, upper=False)
    solution: Tensor = torch.linalg.solve_triangular(lower.mH, half, upper=True)
    return solution


def ormqr(
    a: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """Multiply by Q, which is I - V T V^T, as in LAPACK's blocked form."""
    m, k = other.size(-2 if left else -1), tau.size(-1)
    is_batched_alike = a.shape[:-2] == tau.shape[:-1] == other.shape[:-2]
    if not is_batched_alike or a.size(-2) != m or k != min(a.shape[-2:]):
        raise ValueError
    if not a.dtype is tau.dtype is other.dtype is torch.float32:
        raise TypeError
    if not other.numel() or not k:
        return other.clone()
    v = a[..., :k].tril(-1) + torch.eye(m, k, dtype=a.dtype, device=a.device)
    overlaps = (tau.unsqueeze(-1) * (v.mT @ v)).triu(1)
    t: Tensor = torch.linalg.solve_triangular(
        overlaps, tau.diag_embed(), upper=True, unitriangular=True
    )
    t = t.mT if transpose else t
    return other - (v @ (t @ (v.mT @ other)) if left else other @ v @ t @ v.mT)
