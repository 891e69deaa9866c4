"""Move a CPU run's results in their last bits, as a device that sums in another order would."""

import math
import random
from typing import Any

import torch
from torch import Tensor

from mpsshim.comparing.records import Noise
from mpsshim.patching.edits import Edits
from mpsshim.patching.proxies import Function
from mpsshim.pytorch import internals, kernels, operands
from mpsshim.pytorch.internals import OpOverload
from mpsshim.pytorch.operands import CPU

# Products, sums, factorisations and special functions. Devices agree on +, -, * and /.
ROUNDED = """
    mm addmm bmm baddbmm mv addmv dot convolution convolution_backward mkldnn_rnn_layer
    mkldnn_rnn_layer_backward _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_flash_attention_for_cpu_backward sum mean prod cumsum var std var_mean
    linalg_vector_norm logsumexp index_add scatter_add scatter_reduce embedding_dense_backward
    native_batch_norm native_batch_norm_backward native_layer_norm native_layer_norm_backward
    native_group_norm native_group_norm_backward _log_softmax _softmax_backward_data
    _log_softmax_backward_data avg_pool2d _adaptive_avg_pool2d upsample_bilinear2d grid_sampler_2d
    mse_loss nll_loss_forward binary_cross_entropy binary_cross_entropy_with_logits _cdist_forward
    linalg_cholesky_ex linalg_solve_triangular linalg_inv_ex _linalg_solve_ex cholesky_solve
    exp expm1 log log1p log2 log10 pow rsqrt lgamma digamma polygamma erfc erfinv tan atan2 sinh
    cosh asinh softplus softplus_backward gelu gelu_backward silu elu log_sigmoid_forward
    special_log_ndtr xlogy logaddexp _fft_r2c _fft_c2r _fft_c2c
""".split()  # noqa: SIM905
# Their results must stay between -1 and 1, so they move only towards zero.
BOUNDED = "sigmoid tanh sin cos erf _softmax".split()  # noqa: SIM905

_SINGLE = torch.finfo(torch.float32)
_DTYPES = (torch.float32, torch.complex64, torch.float16, torch.bfloat16)
_POOL = 2**16


class Rounding:
    def __init__(self, noise: Noise) -> None:
        generator = torch.Generator(CPU).manual_seed(noise.seed)
        units = torch.rand(2 * _POOL, generator=generator, dtype=torch.float32, device=CPU) * 2 - 1
        self._units, self._size = units, noise.size
        self._one = units.new_ones(())
        self._offsets = random.Random(noise.seed)

    def install(self, edits: Edits) -> None:
        for op in (*ROUNDED, *BOUNDED):
            for name in kernels.overloads(f"aten::{op}"):
                is_composite = kernels.has_kernel(name, internals.Key.CompositeImplicitAutograd)
                if not (is_composite or kernels.has_outputs(kernels.resolve(name))):
                    kernels.intercept_on_every_device(edits, name, self._round)

    def move_parameter(self, parameter: Tensor) -> None:
        """Stand for the optimizer's own rounding and, in float64, for being stored in float32."""
        with internals.without_torch_function():
            if operands.has_values(parameter) and parameter.is_floating_point():
                self._move(parameter.data, is_bounded=False)

    def _round(self, op: OpOverload, native: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = native(*args, **kwargs)
        with internals.without_torch_function():
            for t in operands.tensors(result):
                if t.dtype in _DTYPES and operands.has_values(t):
                    is_bounded = operands.name_of(op).removeprefix("aten::") in BOUNDED
                    self._move(torch.view_as_real(t.data) if t.is_complex() else t.data, is_bounded)
        return result

    def _move(self, t: Tensor, is_bounded: bool) -> None:
        count, start = t.numel(), self._offsets.randrange(_POOL)
        units = self._units[start : start + min(count, _POOL)]
        if count > _POOL:
            units = units.repeat(count // _POOL + 1)[:count]
        units = units.view(t.shape)
        if t.itemsize == 2:  # sums are taken in float32, so only the final rounding can differ
            size, moves = math.copysign(torch.finfo(t.dtype).eps, self._size), self._one
        else:  # whole numbers, such as counts, are exact on any device
            size, moves = _SINGLE.eps * self._size, t.frac().sign_()
        if is_bounded:
            units, moves = units.clamp(max=0) if size > 0 else units.clamp(min=0), moves.abs()
        t.mul_(self._one.addcmul(moves, units, value=size))
