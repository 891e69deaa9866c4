"""Put an op's results in a form that every right kernel agrees on.

Ties, the signs of eigenvectors and what a forward kernel saves for backward are a backend's choice.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpsshim.checking import patterns, transfers
from mpsshim.checking.case import Case
from mpsshim.pytorch import operands
from mpsshim.pytorch.operands import Args, Kwargs

Form = Callable[..., list[Tensor]]  # called as form(named_arguments, *results), all on the CPU

_NO_SINGLE_ANSWER = {
    *("linalg_eig", "linalg_eigvals", "_linalg_eigvals", "geqrf", "linalg_ldl_factor_ex"),
    *("linalg_ldl_factor",),
}
_GIVE_A_NUMBER = {"_local_scalar_dense", "item", "is_nonzero", "equal"}


def has_one(case: Case) -> bool:
    """Whether the call's results can be compared with another backend's."""
    is_random = patterns.is_random(case.op, case.args, case.kwargs)
    return not is_random and case.name not in _NO_SINGLE_ANSWER


def of(case: Case, args: Args, kwargs: Kwargs, result: Any) -> list[Tensor]:
    """What a call with these arguments returned, and then what else it wrote, on the CPU."""
    if case.name in _GIVE_A_NUMBER:
        return [torch.as_tensor(result, device=operands.CPU)]
    wanted = case.named.get("output_mask", case.named.get("grad_input_mask"))
    if isinstance(result, tuple) and wanted is not None and len(wanted) == len(result):
        result = [t for t, is_wanted in zip(result, wanted, strict=True) if is_wanted]
    returned = list(operands.tensors(result))
    others = [t for t in written(case, args, kwargs) if not any(t is r for r in returned)]
    returned, others = (list(map(transfers.download, part)) for part in (returned, others))
    if form := _FORMS.get(case.name.removesuffix("_")):
        with contextlib.suppress(RuntimeError, IndexError):  # results that make no sense stay
            returned = form(case.named, *returned)
    return returned + others


def written(case: Case, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The operands that the call writes: its targets, and running statistics."""
    found = operands.targets(case.op, args, kwargs) + operands.side_outputs(case.op, args, kwargs)
    return list({id(t): t for t in found}.values())


def _without_what_is_saved(named: Kwargs, result: Tensor, *saved: Tensor) -> list[Tensor]:
    return [result]


def _without_factors(named: Kwargs, sign: Tensor, size: Tensor, *saved: Tensor) -> list[Tensor]:
    return [sign, size]


def _with_weight_if_used(named: Kwargs, loss: Tensor, total_weight: Tensor) -> list[Tensor]:
    is_mean = named["reduction"] == 1
    return [loss, total_weight] if is_mean else [loss]


def _where_it_succeeded(named: Kwargs, result: Tensor, info: Tensor) -> list[Tensor]:
    failed = info != 0
    return [result.masked_fill(failed[..., None, None], 0), failed]


def _with_picked_values(named: Kwargs, values: Tensor, *indices: Tensor) -> list[Tensor]:
    """Replace indices by the values that they pick, since among ties any index will do, once."""
    if not indices or named.get("stable") or not named["self"].dim():
        return [values, *indices]
    source, dim, index = named["self"], named["dim"], indices[0]
    index = index if index.dim() == source.dim() else index.unsqueeze(dim)
    picked = source.gather(dim, index)
    if named.get("sorted") is False:
        values, picked = values.sort(dim).values, picked.sort(dim).values
    if "largest" not in named and "descending" not in named:
        return [values, picked]
    return [values, picked, index.sort(dim).values.diff(dim=dim) == 0]


def _with_pooled_values(dims: int, named: Kwargs, values: Tensor, indices: Tensor) -> list[Tensor]:
    return [values, named["self"].flatten(-dims).gather(-1, indices.flatten(-dims))]


def _svd(named: Kwargs, u: Tensor, s: Tensor, vh: Tensor) -> list[Tensor]:
    rank = s.size(-1)
    return [s, (u[..., :rank] * s[..., None, :]) @ vh[..., :rank, :]] if u.numel() else [s]


def _eigh(named: Kwargs, values: Tensor, vectors: Tensor) -> list[Tensor]:
    if not vectors.numel():
        return [values]
    return [values, (vectors * values[..., None, :]) @ vectors.mT.conj_physical()]


def _qr(named: Kwargs, q: Tensor, r: Tensor) -> list[Tensor]:
    return [q @ r if q.numel() else r.mT.conj_physical() @ r, r.tril(-1)]


def _lu(named: Kwargs, p: Tensor, lower: Tensor, upper: Tensor) -> list[Tensor]:
    return [p @ lower @ upper if p.numel() else lower @ upper]


def _lu_factor(named: Kwargs, factors: Tensor, pivots: Tensor, *info: Tensor) -> list[Tensor]:
    return _lu(named, *torch.lu_unpack(factors, pivots))


def _where_written_once(named: Kwargs, result: Tensor) -> list[Tensor]:
    """Keep only the elements that are written once: of several values, any may be the last."""
    if named.get("accumulate") or "reduce" in named or "value" in named:
        return [result]
    writes = torch.zeros_like(result, dtype=torch.int64)
    if "indices" in named:
        torch.ops.aten.index_put_(writes, named["indices"], writes.new_ones(()), True)
    elif "dim" not in named:
        writes.put_(named["index"], writes.new_ones(named["index"].shape), accumulate=True)
    elif "src" in named:
        writes.scatter_add_(named["dim"], named["index"], writes.new_ones(named["index"].shape))
    else:
        writes.index_add_(named["dim"], named["index"], writes.new_ones(named["source"].shape))
    return [result.masked_fill(writes > 1, 0)]


_FORMS_OF: dict[str, Form] = {
    """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training
    _native_batch_norm_legit_functional _batch_norm_with_update _batch_norm_no_update
    _batch_norm_impl_index log_sigmoid_forward multilabel_margin_loss_forward _ctc_loss
    _embedding_bag _embedding_bag_forward_only embedding_bag _linalg_det _linalg_solve_ex
    linalg_lstsq _scaled_dot_product_attention_math_for_mps
    _scaled_dot_product_efficient_attention""": _without_what_is_saved,
    "_linalg_slogdet": _without_factors,
    "nll_loss_forward nll_loss2d_forward": _with_weight_if_used,
    "linalg_cholesky_ex linalg_inv_ex": _where_it_succeeded,
    "sort topk kthvalue median nanmedian mode cummax cummin": _with_picked_values,
    "max_pool2d_with_indices adaptive_max_pool2d": functools.partial(_with_pooled_values, 2),
    "max_pool3d_with_indices adaptive_max_pool3d": functools.partial(_with_pooled_values, 3),
    "_linalg_svd linalg_svd": _svd,
    "_linalg_eigh linalg_eigh": _eigh,
    "linalg_qr": _qr,
    "linalg_lu": _lu,
    "linalg_lu_factor linalg_lu_factor_ex": _lu_factor,
    "index_put _index_put_impl scatter index_copy put": _where_written_once,
}
_FORMS = {name: form for names, form in _FORMS_OF.items() for name in names.split()}
