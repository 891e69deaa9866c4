"""The attention functions of flash_attn 2, and the table of its modules."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mpsshim.stand_ins import attention, padding, rotary, uses


@dataclasses.dataclass
class _Options:
    """The arguments with which every function ends, in their order."""

    dropout_p: float = 0.0
    softmax_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = (-1, -1)
    softcap: float = 0.0
    alibi_slopes: Tensor | None = None
    deterministic: bool = False  # on MPS, torch's attention has only a backward that is
    return_attn_probs: bool = False
    block_table: Tensor | None = None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, sequences: slice | None = None) -> Tensor:
        before, after = (None if size < 0 else size for size in self.window_size)
        window, bias = attention.Window(before, 0 if self.causal else after), None
        if (slopes := self.alibi_slopes) is not None:
            slopes = slopes[sequences] if sequences and slopes.dim() == 2 else slopes
            distances = window.distances(q.size(1), k.size(1), q.device)
            bias = -slopes.detach()[..., None, None] * distances.abs()
        scale, cap = self.softmax_scale, max(self.softcap, 0)
        return attention.attend(
            q, k, v, window, scale=scale, dropout=self.dropout_p, bias=bias, cap=cap
        )


_KEYWORDS = tuple(field.name for field in dataclasses.fields(_Options))


def _begin(function: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Options:
    name = f"flash_attn.{function}"
    for keyword in kwargs:
        if keyword not in _KEYWORDS:
            raise TypeError(f"mpsshim's stand-in for {name} has no argument {keyword}")
    options = _Options(*args, **kwargs)
    if options.return_attn_probs:
        uses.refuse(name, "return_attn_probs")
    if options.block_table is not None:
        uses.refuse(name, "block_table")
    uses.record(name)
    return options


def flash_attn_func(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _begin("flash_attn_func", args, kwargs).attend(q, k, v)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    k, v = kv.unbind(2)
    return _begin("flash_attn_kvpacked_func", args, kwargs).attend(q, k, v)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return _begin("flash_attn_qkvpacked_func", args, kwargs).attend(q, k, v)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    options = _begin("flash_attn_varlen_func", args, kwargs)
    lengths = _lengths(cu_seqlens_q, max_seqlen_q), _lengths(cu_seqlens_k, max_seqlen_k)
    return _attend_each(q, k, v, *lengths, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    options, (k, v) = _begin("flash_attn_varlen_kvpacked_func", args, kwargs), kv.unbind(1)
    lengths = _lengths(cu_seqlens_q, max_seqlen_q), _lengths(cu_seqlens_k, max_seqlen_k)
    return _attend_each(q, k, v, *lengths, options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Tensor:
    options, (q, k, v) = _begin("flash_attn_varlen_qkvpacked_func", args, kwargs), qkv.unbind(1)
    lengths = _lengths(cu_seqlens, max_seqlen)
    return _attend_each(q, k, v, lengths, lengths, options)


def flash_attn_with_kvcache(*args: Any, **kwargs: Any) -> Tensor:
    """It can be imported, since programs that only train import it too."""
    uses.refuse("flash_attn", "flash_attn_with_kvcache")


def _lengths(cu_seqlens: Tensor, max_seqlen: int) -> list[int]:
    lengths = attention.lengths_of(cu_seqlens)
    if (longest := max(lengths, default=0)) > max_seqlen:
        raise ValueError(f"max_seqlen is {max_seqlen}, but a sequence has {longest} tokens")
    return lengths


def _attend_each(
    q: Tensor, k: Tensor, v: Tensor, queries: list[int], keys: list[int], options: _Options
) -> Tensor:
    """Tokens after the last sequence are padding, and get zeros."""
    spare = len(q) - sum(queries)
    q, k, v = q[: sum(queries)], k[: sum(keys)], v[: sum(keys)]
    output = attention.attend_each(q, k, v, queries, keys, options.attend)
    return F.pad(output, (0, 0, 0, 0, 0, spare)) if spare else output


def _with_signature(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Name the options, since programs look there for `window_size` before they pass it."""
    given = list(inspect.signature(function).parameters.values())[:-2]
    options = inspect.signature(_Options).parameters.values()
    vars(function)["__signature__"] = inspect.Signature([*given, *options])
    return function


_FUNCTIONS = {
    function.__name__: _with_signature(function)
    for function in (
        *(flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func),
        *(
            flash_attn_varlen_func,
            flash_attn_varlen_kvpacked_func,
            flash_attn_varlen_qkvpacked_func,
        ),
    )
} | {"flash_attn_with_kvcache": flash_attn_with_kvcache}
MODULES: dict[str, dict[str, Any]] = {
    "flash_attn": {"__version__": "2.8.3", **_FUNCTIONS},
    "flash_attn.flash_attn_interface": _FUNCTIONS,
    "flash_attn.bert_padding": padding.MEMBERS,
    "flash_attn.layers": {},
    "flash_attn.layers.rotary": rotary.MEMBERS,
}
