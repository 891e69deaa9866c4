"""The stand-ins' attention, against the documented conventions written out one query at a time."""

import importlib
import inspect
import itertools
import sys

import pytest
import torch
from helpers import counting, same

import mpsshim


@pytest.fixture(autouse=True)
def supplied(monkeypatch):
    monkeypatch.setenv("MPSSHIM_STAND_INS", "flash_attn,xformers")
    mpsshim.enable()
    yield
    for name in [name for name in sys.modules if name.startswith(("flash_attn", "xformers"))]:
        del sys.modules[name]


def module(name="flash_attn"):
    return importlib.import_module(name)


def reference(q, k, v, sees=lambda i, j: True, scale=None, bias=lambda h, i, j: 0.0, cap=0):
    """One sequence, as (token, head, feature)."""
    rows = []
    for i, h in itertools.product(range(len(q)), range(q.size(1))):
        group, seen = h // (q.size(1) // k.size(1)), [j for j in range(len(k)) if sees(i, j)]
        scores = k[seen, group] @ q[i, h] * (scale or q.size(2) ** -0.5)
        scores = cap * torch.tanh(scores / cap) if cap else scores
        scores = scores + torch.tensor([float(bias(h, i, j)) for j in seen])
        rows.append(scores.softmax(0) @ v[seen, group])
    return torch.stack(rows).unflatten(0, q.shape[:2]) if rows else q[..., : v.size(2)]


def flash_reference(
    q, k, v, causal=False, window_size=(-1, -1), softmax_scale=None, softcap=0, alibi_slopes=None
):
    shift, (left, right) = len(k) - len(q), window_size

    def sees(i, j):
        offset = j - i - shift
        return not ((causal and offset > 0) or 0 <= left < -offset or 0 <= right < offset)

    def bias(h, i, j):
        return 0 if alibi_slopes is None else -alibi_slopes[h] * abs(i + shift - j)

    return reference(q, k, v, sees, softmax_scale, bias, softcap)


def assert_same_with_gradients(function, expected, *shapes):
    for seed in range(2):
        torch.manual_seed(seed)
        given, results = [torch.randn(shape) for shape in shapes], []
        for call, device in ((function, "mps"), (expected, "cpu")):
            leaves = [t.to(device, copy=True).requires_grad_() for t in given]
            y = call(*leaves)
            results.append([y.detach(), *torch.autograd.grad(y.sin().sum(), leaves)])
        same(*results)
        with torch.no_grad():  # it takes another kernel
            same(function(*(t.to("mps") for t in given)), results[1][0])


SLOPES = torch.tensor([0.5, 0.25, 0.125, 1])
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (1, 2)},
    {"window_size": (2, -1), "causal": True, "softmax_scale": 0.7},
    {"window_size": (-1, 0)},
    {"softcap": 1.5, "causal": True},
    {"alibi_slopes": SLOPES, "causal": True},
    {"alibi_slopes": SLOPES, "softcap": 2.0},
]


def on_mps(options):
    return {k: v.to("mps") if isinstance(v, torch.Tensor) else v for k, v in options.items()}


def starts(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="mps")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (2, 5), (5, 2)])
def test_grouped_heads_and_a_mask_aligned_to_the_last_key(queries, keys, options):
    assert_same_with_gradients(
        lambda q, k, v: module().flash_attn_func(q, k, v, **on_mps(options)),
        lambda *given: torch.stack(
            [flash_reference(*one, **options) for one in zip(*given, strict=True)]
        ),
        (2, queries, 4, 8),
        *[(2, keys, 2, 8)] * 2,
    )


@pytest.mark.parametrize("options", OPTIONS)
def test_sequences_of_many_lengths(options):
    queries, keys = [3, 3, 0, 4, 2], [3, 3, 2, 1, 0]

    def expected(q, k, v):
        each = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([flash_reference(*one, **options) for one in each])

    def found(q, k, v):
        return module().flash_attn_varlen_func(
            q, k, v, starts(queries), starts(keys), 4, 3, **on_mps(options)
        )

    assert_same_with_gradients(found, expected, (12, 4, 8), (9, 1, 8), (9, 1, 8))


def test_the_packed_forms_and_a_slope_for_each_sequence():
    flash, qkv = module("flash_attn.flash_attn_interface"), torch.randn(2, 3, 3, 4, 8)
    slopes = torch.stack([SLOPES, SLOPES / 3])
    each = zip(qkv, slopes, strict=True)
    expected = torch.stack(
        [flash_reference(*t.unbind(1), True, softmax_scale=0.3, alibi_slopes=s) for t, s in each]
    )
    qkv, bounds, options = (
        qkv.to("mps"),
        starts([3, 3]),
        (0.0, 0.3, True, (-1, -1), 0.0, slopes.to("mps")),
    )
    flat = qkv.flatten(0, 1)
    found = [
        flash.flash_attn_qkvpacked_func(qkv, *options),
        flash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *options),
        flash.flash_attn_varlen_qkvpacked_func(flat, bounds, 3, *options),
        flash.flash_attn_varlen_kvpacked_func(
            flat[:, 0], flat[:, 1:], bounds, bounds, 3, 3, *options
        ),
    ]
    same([t.view(2, 3, 4, 8) for t in found], [expected] * 4)
    assert "window_size" in inspect.signature(flash.flash_attn_func).parameters


def test_bfloat16_keeps_its_dtype_and_the_summary_names_each_use():
    """As in https://github.com/HiDream-ai/HiDream-I1/issues/38."""
    flat = torch.zeros(1, 3, 2, 8, dtype=torch.bfloat16, device="mps")
    values = flat + torch.arange(3, device="mps").view(1, 3, 1, 1)
    with torch.autocast("mps"):
        found = module().flash_attn_func(flat, flat, values, causal=False)
    same(found[0, :, 0, 0], torch.ones(3), atol=1e-2)
    assert found.dtype is torch.bfloat16 and found.is_contiguous()
    for _ in range(2):
        module("xformers.ops").memory_efficient_attention(flat, flat, flat)
    summary = mpsshim.report().summary()
    assert "flash_attn.flash_attn_func (once)" in summary
    assert "xformers.ops.memory_efficient_attention (2 times)" in summary


def test_dropout_keeps_the_mean():
    q, v = torch.zeros(1, 64, 8, 4, device="mps"), torch.ones(1, 64, 8, 4, device="mps")
    found = module().flash_attn_func(q, q, v, dropout_p=0.5)
    assert found.std() > 0.05 and abs(found.mean() - 1) < 0.03


@pytest.mark.simulator
def test_memory_follows_the_sequences_own_lengths():
    lengths = [30, 34] * 50
    qkv = torch.randn(sum(lengths), 3, 1, 8, device="mps", requires_grad=True)
    mask, sizes = module("xformers.ops.fmha").BlockDiagonalMask.from_seqlens(lengths), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()) or t, lambda t: t
    ):
        module().flash_attn_varlen_qkvpacked_func(qkv, starts(lengths), 34, causal=True)
        module("xformers.ops").memory_efficient_attention(*qkv[None].unbind(2), mask)
    assert sum(sizes) < sum(lengths) ** 2 / 10
    bounds = starts([32] * 100)
    with counting() as used:
        module().flash_attn_varlen_qkvpacked_func(qkv, bounds, 32)
    assert used["waits"] == 1 and used["kernels"] < 50


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_it_can_be_compiled_whole():
    attend, q = module().flash_attn_func, torch.randn(1, 3, 2, 4)
    compiled = torch.compile(
        lambda q: attend(q, q[:, :2], q[:, :2], causal=True), backend="eager", fullgraph=True
    )
    same(compiled(q.to("mps"))[0], flash_reference(q[0], q[0, :2], q[0, :2], causal=True))
    assert "flash_attn_func" in mpsshim.report().summary()


def test_what_is_lacking_or_wrong_is_an_error_that_names_it():
    flash, q = module(), torch.ones(1, 2, 2, 4, device="mps")
    attend = module("xformers.ops").memory_efficient_attention
    mistakes = {
        "return_attn_probs": lambda: flash.flash_attn_func(q, q, q, return_attn_probs=True),
        "block_table": lambda: flash.flash_attn_varlen_func(
            *q[[0] * 3], *[starts([2])] * 2, 2, 2, block_table=q
        ),
        "no argument sinks": lambda: flash.flash_attn_func(q, q, q, sinks=q),
        "flash_attn_with_kvcache": lambda: flash.flash_attn_with_kvcache(q, q, q),
        "has no flash_attn.ops": lambda: module("flash_attn.ops.fused_dense"),
        "has no xformers.ops.SwiGLU": lambda: exec("from xformers.ops import SwiGLU"),
        "has no flash_attn.absent": lambda: flash.absent,
        "max_seqlen is 1": lambda: flash.flash_attn_varlen_func(
            *q[[0] * 3], *[starts([2])] * 2, 1, 2
        ),
        "tokens in all": lambda: flash.flash_attn_varlen_func(
            *q[[0] * 3], *[starts([3])] * 2, 3, 3
        ),
        "one dtype": lambda: flash.flash_attn_func(q, q.half(), q),
        "names a CUDA kernel": lambda: attend(q, q, q, op=object()),
        "class str": lambda: attend(q, q, q, "causal"),
        "scale_base": lambda: module("flash_attn.layers.rotary").RotaryEmbedding(4, scale_base=512),
    }
    for words, mistake in mistakes.items():
        with pytest.raises(Exception, match=words):
            mistake()


MASKS = {
    "none": (lambda m: None, lambda i, j: True),
    "first key": (lambda m: m.LowerTriangularMask(), lambda i, j: j <= i),
    "last key": (lambda m: m.LowerTriangularFromBottomRightMask(), lambda i, j: j <= i + 2),
    "last two": (
        lambda m: m.LowerTriangularFromBottomRightMask().make_local_attention(2),
        lambda i, j: i < j <= i + 2,
    ),
    "local": (lambda m: m.LocalAttentionFromBottomRightMask(1, 1), lambda i, j: i < j <= i + 3),
    "blocks": (
        lambda m: m.BlockDiagonalMask.from_seqlens([1, 3], [2, 4]),
        lambda i, j: (i < 1) == (j < 2),
    ),
    "causal blocks": (
        lambda m: m.BlockDiagonalMask.from_seqlens([1, 3], [2, 4]).make_causal(),
        lambda i, j: (i, j) == (0, 0) or (i >= 1 and 2 <= j <= i + 1),
    ),
    "blocks, last key": (
        lambda m: m.BlockDiagonalCausalFromBottomRightMask.from_seqlens([1, 3], [2, 4]),
        lambda i, j: (i < 1) == (j < 2) and j <= i + 2,
    ),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_masks_of_xformers(name):
    ops, (make, sees) = module("xformers").ops, MASKS[name]
    mask = make(ops.fmha.attn_bias)
    assert_same_with_gradients(
        lambda q, k, v: ops.memory_efficient_attention(q, k, v, mask, scale=0.4),
        lambda q, k, v: reference(q[0], k[0], v[0], sees, 0.4)[None],
        (1, 4, 2, 8),
        (1, 6, 2, 8),
        (1, 6, 2, 5),
    )
    if mask:
        assert (mask.materialize((4, 6)) == 0).tolist() == [
            [sees(i, j) for j in range(6)] for i in range(4)
        ]


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_a_learned_bias_with_each_layout(heads):
    ops = module("xformers.ops")

    def expected(q, k, v, bias):
        q, k, v = (t.movedim(1, -2) for t in (q, k, v))
        scores = (q @ k.mT / 8**0.5 + bias).masked_fill(torch.ones(4, 4).triu(1) > 0, -torch.inf)
        return (scores.softmax(-1) @ v).movedim(-2, 1)

    def found(q, k, v, bias):
        return ops.memory_efficient_attention(q, k, v, ops.LowerTriangularMask().add_bias(bias))

    assert_same_with_gradients(found, expected, *[(2, 4, *heads, 8)] * 3, (2, *heads, 4, 4))


def test_a_list_of_batches():
    ops, batches = module("xformers.ops"), [torch.randn(n, 5 - n, 2, 4).to("mps") for n in (2, 1)]
    mask, x = ops.fmha.BlockDiagonalMask.from_tensor_list(batches)
    found = mask.split(ops.memory_efficient_attention(x, x, x, attn_bias=mask))
    same(found, [torch.stack([reference(t, t, t) for t in batch.cpu()]) for batch in batches])


def test_padding_comes_out_and_goes_back():
    padding, x = module("flash_attn.bert_padding"), torch.rand(2, 3, 2).to("mps").requires_grad_()
    mask = torch.tensor([[0, 1, 1], [1, 0, 0]], device="mps")
    tokens, indices, bounds, longest, used = padding.unpad_input(x, mask)
    assert [t.tolist() for t in (indices, bounds, used)] == [[1, 2, 3], [0, 2, 3], [2, 1]]
    assert (longest, bounds.dtype) == (2, torch.int32)
    padded = padding.pad_input(tokens, indices, 2, 3)
    padded.sum().backward()
    kept = mask.cpu()[..., None].expand(2, 3, 2)
    same([padded, x.grad], [x.detach().cpu() * kept, kept])
    packed = padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 1, 0], [3, 0, 0]], device="mps")
    )
    assert [t.tolist() for t in packed[1:3]] == [[0, 1, 3, 4, 5], [0, 1, 2, 5]]


ANGLES = torch.arange(9)[:, None] * torch.tensor([1.0, 0.01])  # of a base of 10,000 and 4 features


def turned(x, first=0, interleaved=False):
    """One sequence, by complex multiplication."""
    real, imaginary = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    phase = torch.exp(1j * ANGLES[first : first + len(x), None])
    z, y = torch.complex(x[..., real], x[..., imaginary]) * phase, x.clone()
    y[..., real], y[..., imaginary] = z.real, z.imag
    return y


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding(interleaved):
    rotary, tables = (
        module("flash_attn.layers.rotary"),
        (ANGLES.cos().to("mps"), ANGLES.sin().to("mps")),
    )
    offsets = torch.tensor([1, 4], device="mps")
    assert_same_with_gradients(
        lambda x: rotary.apply_rotary_emb(x, *tables, interleaved, seqlen_offsets=offsets),
        lambda x: torch.stack([turned(x[0], 1, interleaved), turned(x[1], 4, interleaved)]),
        (2, 3, 2, 6),
    )
    assert_same_with_gradients(
        lambda x: rotary.apply_rotary_emb(
            x, *tables, interleaved, cu_seqlens=starts([2, 3]), max_seqlen=3
        ),
        lambda x: torch.cat([turned(part, 0, interleaved) for part in x.split([2, 3])]),
        (5, 2, 6),
    )
    layer = rotary.RotaryEmbedding(4, interleaved=interleaved).to("mps")
    assert_same_with_gradients(
        lambda qkv: layer(qkv, seqlen_offset=2),
        lambda qkv: torch.stack(
            [*(turned(qkv[0, :, n], 2, interleaved) for n in (0, 1)), qkv[0, :, 2]], 1
        )[None],
        (1, 3, 3, 2, 6),
    )


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_rotary_embedding_writes_in_place(needs_gradient):
    rotary, tables = (
        module("flash_attn.layers.rotary"),
        (ANGLES.cos().to("mps"), ANGLES.sin().to("mps")),
    )
    x = torch.randn(1, 3, 4, 4)
    qkv = x.to("mps").requires_grad_(needs_gradient) * 1
    rotary.apply_rotary_emb_qkv_(qkv, *tables, num_heads_q=2)
    same(qkv[0], torch.cat([turned(x[0, :, :3]), x[0, :, 3:]], 1))
    with pytest.raises(ValueError, match="9 positions, but the tokens need 10"):
        rotary.apply_rotary_emb(qkv, *tables, seqlen_offsets=7)
