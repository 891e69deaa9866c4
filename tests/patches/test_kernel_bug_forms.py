"""Each wrong or aborting kernel, in every form in which a program can reach it."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import SIMULATED, TORCH, counting, fails_without_patch, recorded, same
from torch import nn

import mpsshim
from mpsshim import simulator
from mpsshim.patches.kernel_bugs import attention, products
from mpsshim.pytorch import kernels
from mpsshim_simulator.cases.inputs import values

HALF = torch.float16
attend = lambda *args, **kwargs: F.scaled_dot_product_attention(*args, **kwargs)  # noqa: E731
FORMS = {}
ABORTING = set()


def form(faults, *variants, aborts=False):
    """Registers `program(device, *variant)`, which meets these faults of the simulator."""

    def register(program):
        for index, variant in enumerate(variants or [()]):
            arguments = variant if isinstance(variant, tuple) else (variant,)
            name = f"{program.__name__}-{index}"
            FORMS[name] = (faults.split(), lambda device, a=arguments: program(device, *a))
            if aborts:
                ABORTING.add(name)

    return register


def eager(function):
    return function


def trained(layer, x, compiled=eager):
    """The output, the gradients and the buffers of a copy of a layer after one backward pass."""
    layer, x = compiled(copy.deepcopy(layer).to(x.device)), x.requires_grad_()
    y = layer(x)
    (y * values(x.device, *y.shape)).sum().backward()
    return [y, x.grad, *(p.grad for p in layer.parameters()), *layer.buffers()]


def channels_last(device, *shape):
    return values(device, shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def rank_5(device):
    return values(device, 3, 2, 4, 2, 2)


def scripted(function):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.script(function) if hasattr(torch.jit, "script") else function


@form(
    "batch_norm_strides",
    (nn.BatchNorm1d(3), (4, 3, 5)),
    (nn.BatchNorm2d(3), (4, 3, 5, 2)),
    (nn.BatchNorm2d(3, affine=False).eval(), (4, 3, 5, 2)),
    (nn.BatchNorm3d(3), (2, 3, 4, 2, 2)),
)
def batch_norm(device, layer, shape):
    return trained(layer, channels_last(device, *shape))


@form("batch_norm_strides")
def batch_norm_in_torchscript(device):
    return trained(nn.BatchNorm2d(3), channels_last(device, 4, 3, 5, 2), scripted)


@form("batch_norm_3d_strides", aborts=True)
def batch_norm_3d(device):
    return trained(nn.BatchNorm3d(3), values(device, 2, 4, 3, 5, 6).permute(0, 2, 1, 4, 3))


@form(
    "batch_norm_dtypes",
    nn.BatchNorm2d(3),
    nn.BatchNorm2d(3, affine=False).eval(),
    nn.InstanceNorm2d(3, affine=True, track_running_stats=True),
    aborts=True,
)
def half_batch_norm(device, layer):
    return trained(layer, values(device, 4, 3, 5, 2, dtype=HALF))


@form(
    "layer_norm_dtypes",
    (nn.LayerNorm(8), HALF),
    (nn.LayerNorm((2, 8), bias=False), torch.bfloat16),
    (nn.LayerNorm(8), HALF, scripted),
    aborts=True,
)
def half_layer_norm(device, layer, dtype, compiled=eager):
    return trained(layer, values(device, 3, 2, 8, dtype=dtype), compiled)


@form("layer_norm_dtypes", aborts=True)
def half_layer_norm_functions(device):
    x, w = values(device, 3, 8, dtype=HALF), values(device, 8)
    with torch.inference_mode():
        by_name = torch.layer_norm(input=x, normalized_shape=[8], weight=w)
        return by_name, torch.native_layer_norm(x, [8], w, w, 1e-5)


@form(
    "convolution_weight_strides convolution_gradient_strides",
    *(
        (f"{name}{n}d", n)
        for name in ("conv", "conv_transpose")
        for n in (1, 2, 3)
        if (name, n) != ("conv_transpose", 3) or TORCH >= 8
    ),
)
def convolution(device, name, n):
    x = values(device, 2, 3, *[4] * n).requires_grad_()
    weight = values(device, 3, 3, *[2] * n).requires_grad_()
    y = getattr(F, name)(x, weight.transpose(0, 1))
    return y, *torch.autograd.grad(y, (x, weight), values(device, *y.mT.shape).mT)


_CHANNELS_LAST = nn.Sequential(nn.Conv2d(3, 4, 2, bias=False), nn.BatchNorm2d(4))


@form("convolution_weight_strides batch_norm_strides")
def channels_last_model(device):
    model = copy.deepcopy(_CHANNELS_LAST).to(memory_format=torch.channels_last)
    y, *rest = trained(model, values(device, 2, 3, 5, 5))
    return y, y.is_contiguous(memory_format=torch.channels_last), rest


@form("argmax_strides")
def argmax(device):
    x, out = values(device, 3, 4).t(), torch.empty((), dtype=torch.int64, device=device)
    return x.argmax(), torch.argmin(x, keepdim=True), torch.argmax(x, out=out), out


_ONE_OUTPUT = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))


@form("linear_one_output", eager, scripted)
def derivatives_of_a_scalar_field(device, compiled):
    net, x = compiled(copy.deepcopy(_ONE_OUTPUT).to(device)), values(device, 5, 3).requires_grad_()
    with torch.jit.optimized_execution(False):  # the optimizer has its own derivative of `linear`
        (first,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
    return first, *torch.autograd.grad(first.sum(), x)


def _linear(x: torch.Tensor, weight: torch.Tensor):
    return F.linear(x, weight)


@form("linear_vector_weight linear_one_output", _linear, scripted(_linear), aborts=True)
def vector_weight(device, linear):
    x, weight = values(device, 2, 5, 3).requires_grad_(), values(device, 3).requires_grad_()
    y = linear(x, weight)
    return y, *torch.autograd.grad(y.sum(), (x, weight))


@form("linear_strides", _linear, scripted(_linear), aborts=True)
def strided_linear(device, linear):
    x, weight = values(device, 3, 4), values(device, 4, 4)
    return linear(x[:1].expand(3, 4), weight), linear(x, weight.t())


@form("linear_huge_strides", _linear, scripted(_linear), aborts=True)
def contiguous_with_huge_strides(device, linear):
    x = values(device, 1, 600, 2048).transpose(0, 1) / 2048
    return linear(x.as_strided(x.shape, (2048, 600 * 2048, 1)), values(device, 2, 2048))


def _drop(x: torch.Tensor):
    return F.scaled_dot_product_attention(x, x, x, None, 0.5)


_DROPOUT = "attention_ignores_dropout" if TORCH == 12 else "attention_dropout"


@form(_DROPOUT, torch.no_grad, torch.inference_mode, contextlib.nullcontext)
def frozen_attention_drops_out(device, mode):
    x = values(device, 6, 2, 8)
    heads = nn.MultiheadAttention(8, 2, dropout=0.5).to(device).requires_grad_(False)
    encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0).to(device).requires_grad_(False)
    encoder.self_attn.dropout = 0.5
    with mode():
        calls = (
            lambda: heads(x, x, x, need_weights=False)[0],
            lambda: encoder(x),
            lambda: _drop(x),
        )
        return [not call().equal(call()) for call in calls]


@form(_DROPOUT)
def scripted_attention_drops_out(device):
    drop, x = scripted(_drop), values(device, 6, 2, 8)
    return not drop(x).equal(drop(x))


@form("attention_value_size")
def attention_with_masks(device):
    q, k, v = values(device, 2, 4, 3, 8), values(device, 2, 4, 5, 8), values(device, 2, 4, 5, 6)
    keep = (values(device, 3, 5) > 1).expand(2, 4, 3, 5)
    results = [attend(q, k, v, keep), attend(q, k, v, attn_mask=values(device, 3, 5), scale=0.1)]
    if TORCH >= 5:
        results.append(attend(q, k[:, :2], v[:, :2], enable_gqa=True))
    return results, attend(query=q, key=k, value=v, is_causal=True)


@form("solve_broadcast", (4,), (4, 2), (1, 4, 2), (2, 1, 4, 2))
def solve(device, *shape):
    a = (values(device, 2, 3, 4, 4) + 9 * torch.eye(4, device=device)).requires_grad_()
    b, out = values(device, *shape).requires_grad_(), torch.empty(0, device=device)
    x = torch.linalg.solve(a, b)
    torch.linalg.solve(a.detach(), b.detach(), out=out)
    return x, out, torch.linalg.solve_ex(a, b).result, torch.autograd.grad(x.sum(), (a, b))


@form(
    "video_padding",
    nn.ConstantPad3d((1, 0, 0, 1, 2, 0), 7.0),
    nn.ReflectionPad3d(1),
    nn.ReplicationPad3d((0, 0, 0, 0, 2, 0)),
    nn.ConstantPad3d((0, 0, 0, 0, 0, 0, 1, -1, 0, 1), 7.0),
)
def video_padding(device, layer):
    return trained(layer, values(device, 1, 2, 2, 256, 256))


@form(
    "negative_replicate_padding replicate_padding_past_the_end",
    (nn.ReplicationPad1d((-4, 3)), (1, 2, 3)),
    (nn.ReplicationPad2d((-4, 5, 0, 0)), (2, 3, 4, 4)),
    (nn.ReplicationPad3d((1, -1, 0, 0, -1, 2)), (1, 2, 3, 3, 3)),
    aborts=True,
)
def negative_padding(device, layer, shape):
    return trained(layer, values(device, *shape))


@form("triangle_nan")
def triangles(device):
    x, out = torch.full((2, 3, 4), -torch.inf, device=device), torch.empty(0, device=device)
    torch.tril(x, -1, out=out)
    return x.triu(1), x.mT.tril(), out, x.clone().triu_(), x.clone().tril_(1)


@form("scan_axis sort_axis topk_axis", aborts=True)
def far_axes(device):
    x, out = rank_5(device), torch.empty(0, device=device)
    torch.cumsum(x, -5, out=out)
    found = [out, x.clone().cumprod_(0), x[None].cumsum(1), (x > 1).cumsum(0), x.argsort(0)]
    return found, *x.sort(dim=0, descending=True, stable=True), *x.topk(2, 0, largest=False)


@form("median_axis", aborts=True)
def far_median(device):
    x = rank_5(device)
    out = (torch.empty(0, device=device), torch.empty(0, dtype=torch.int64, device=device))
    torch.median(x, 0, out=out)
    return *x.median(0, keepdim=True), *x[None].median(1), *out


@form("any_all_rank", aborts=True)
def any_and_all(device):
    x = rank_5(device) > 0.6
    return x.all(), x.any(), x.all(0), x.all(-2, keepdim=True), x.all((0, -1)), x.byte().any(1)


@form("download_to_offset download_strides")
def downloads(device):
    source, halves, grid = values(device, 4, 4), torch.zeros(3, 4, 4, dtype=HALF), torch.zeros(4, 4)
    halves[1] = source
    halves[2].copy_(source, non_blocking=True)
    grid[:, 0] = source[:, 1]
    grid[:, 2].copy_(source[:, 3])
    torch.mps.synchronize()
    return source, halves, grid


@form("activation_strides random_fill_strides")
def offsets(device):
    weights = torch.zeros(3, 50, device=device)
    nn.init.normal_(weights[1:])
    return F.softplus(values(device, 3, 4)[1:]), weights.ne(0).any(1)


def gradients_of(function, *operands):
    leaves = [t.requires_grad_() for t in operands]
    y = function(*leaves)
    return y, *torch.autograd.grad((y * values(y.device, *y.shape)).sum(), leaves)


@form(
    "exponential_zero",
    lambda p: torch.multinomial(p, 1),
    lambda p: p.multinomial(2),
    lambda p: torch.distributions.Categorical(p).sample(),
    lambda p: F.gumbel_softmax(p.log(), hard=True).nan_to_num(2).argmax(-1),
)
def draws_only_possible_tokens(device, draw):
    torch.manual_seed(0)
    probabilities = F.pad(torch.full((40, 2), 0.5), (150_000, 0)).to(device)
    return draw(probabilities).min().item() >= 150_000


@form("uniform_bound", HALF, torch.bfloat16)
def uniform_in_half(device, dtype):
    x = torch.empty(2**15, dtype=dtype, device=device)
    return [(t.max() < to).item() for t, to in ((torch.rand_like(x), 1), (x.uniform_(-2, 4), 4))]


@form("baddbmm_zero_beta")
def ignored_input(device):
    a, junk = (
        values(device, 2, 3, 3).requires_grad_(),
        torch.full((2, 3, 3), torch.nan, device=device),
    )
    y, b = torch.baddbmm(junk[:1, :1], a, a, beta=0, alpha=0.5), a.detach()
    out = torch.baddbmm(junk, b, b, beta=0.0, out=junk.new_empty(0))
    in_place = junk.clone().baddbmm_(b, b, beta=0), junk[0].clone().addbmm_(b, b, beta=0)
    return (
        y,
        torch.autograd.grad(y.sum(), a),
        out,
        in_place,
        junk[0].addbmm(b, b, beta=0),
        junk.isnan(),
    )


def _attend_masked(x: torch.Tensor, mask: torch.Tensor):
    return F.scaled_dot_product_attention(x, x, x, mask)


@form("attention_masked_rows", (_attend_masked, HALF), (scripted(_attend_masked), torch.float32))
def padded_queries(device, attend, dtype):
    x, is_real = values(device, 2, 2, 4, 8, dtype=dtype), values(device, 2, 1, 1, 4) > 1.4
    mask = is_real & is_real.mT
    additive = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -torch.inf)
    return (
        attend(x, mask),
        attend(x, additive),
        attend(x, mask.expand(2, 2, 4, 4)),
        attend(x, is_real.mT),
    )


@form("attention_causal_half", HALF, torch.bfloat16)
def causal_in_half(device, dtype):
    x = values(device, 1, 2, 12, 8, dtype=dtype)
    return attend(x / 8, x, x, is_causal=True), attend(x[..., :9, :], x, x, None, 0.0, True)


_LSTMS = [
    nn.LSTM(3, 4, 2, dropout=0.5),
    nn.LSTM(3, 4, 3, dropout=0.3, batch_first=True, bidirectional=True),
]


@form("lstm_dropout", *_LSTMS)
def lstm_gradient_is_that_of_its_output(device, layer):
    layer, x = copy.deepcopy(layer).to(device), values(device, 5, 2, 3).requires_grad_()

    def loss(x):
        torch.manual_seed(0)
        return layer(x)[0].sum()

    slope, by_differences = (
        torch.autograd.grad(loss(x), x)[0].sum(),
        (loss(x + 0.01) - loss(x - 0.01)) / 0.02,
    )
    return torch.isclose(slope, by_differences, rtol=0.01, atol=1e-3).item()


@form("linear_many_batches linear_one_row", (65537, 2, 3), (2, 65537, 1, 3), (5, 1, 3))
def biased_linear(device, *shape):
    x = values(device, *shape) / 16
    return gradients_of(
        lambda *args: F.linear(*args) / 256, x, values(device, 2, 3), values(device, 2)
    )


@form("linear_bfloat16", aborts=True)
def transposed_bfloat16_weight(device):
    x, weight = (values(device, *shape, dtype=torch.bfloat16) for shape in ((2, 3, 4), (4, 5)))
    return gradients_of(lambda x, weight: F.linear(x, weight.t()), x, weight)


@form(
    "layer_norm_variance",
    (nn.LayerNorm(8, 1e-12), torch.float32),
    (nn.LayerNorm((2, 8), 1e-6, bias=False), torch.float32),
    (nn.LayerNorm(8, 1e-12), torch.float32, scripted),
    (nn.LayerNorm(8, 1e-7, dtype=torch.bfloat16), torch.bfloat16),
)
def flat_rows(device, layer, dtype, compiled=eager):
    x = (values("cpu", 3, 2, 8) - 1.5) * torch.tensor([1e-3, 1, 5e-4]).view(3, 1, 1)
    y, gradient, *rest = trained(layer, x.to(dtype).to(device), compiled)
    return y, gradient / 1000, rest


@form("loss_dtypes", F.mse_loss, F.smooth_l1_loss, F.huber_loss, aborts=True)
def target_of_another_dtype(device, loss):
    x, target = values(device, 6), values(device, 6, dtype=HALF).flip(0)
    return loss(x, target), loss(x.half(), x.flip(0), reduction="none"), loss(x, target.long())


@form("large_filter", nn.Conv1d(2, 3, 256, padding="same"), nn.Conv1d(2, 2, 300, 7, groups=2))
def long_filter(device, layer):
    return trained(layer, values(device, 2, 2, 320))


@form(
    "conv3d",
    nn.Conv3d(2, 4, 3, padding=1),
    nn.Conv3d(2, 4, (2, 1, 3), (2, 1, 2), (3, 0, 1), (2, 1, 1), groups=2, bias=False),
)
def volumes(device, layer):
    return trained(layer, values(device, 2, 2, 5, 4, 6))


@form("convolution_batch", nn.Conv1d(1, 2, 2), nn.ConvTranspose1d(1, 2, 2), nn.Conv2d(1, 1, 1))
def large_batch(device, layer):
    return trained(layer, values(device, 65536, 1, *[2] * (layer.weight.dim() - 2)))


@form("long_reflection", (3, 2), (-4, 7))
def long_signal(device, *padding):
    return trained(nn.ReflectionPad1d(padding), values(device, 2, 1, 70000))


@form("long_variance", torch.float32, HALF)
def long_variances(device, dtype):
    x = values(device, 2, 300, 300, dtype=dtype)
    spreads = x.var(), x.std((1, -1), correction=0, keepdim=True), x.flatten(1).var(1, False)
    return spreads, torch.var_mean(x, (1, 2)), torch.std_mean(x), gradients_of(torch.std, x)


@contextlib.contextmanager
def planted(faults):
    with contextlib.ExitStack() as stack:
        if SIMULATED:
            stack.enter_context(simulator.surviving_aborts())
            for name in faults:
                stack.enter_context(simulator.fault(name))
        yield


def assert_same(actual, expected):
    """Values, dtypes and shapes, within the precision of the narrowest dtype."""
    actual, expected = map(torch.utils._pytree.tree_leaves, (actual, expected))
    has_half = any(getattr(t, "dtype", None) in (HALF, torch.bfloat16) for t in expected)
    same(actual, expected, **dict.fromkeys(("rtol", "atol"), 5e-2 if has_half else 1e-3))
    assert [getattr(t, "dtype", None) for t in actual] == [
        getattr(t, "dtype", None) for t in expected
    ]


@pytest.fixture
def turn_on():
    """Applies every row, whichever releases have its fault."""
    return lambda: mpsshim.enable("kernel_bugs", "missing_ops")


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
def test_wrong_without_the_remedy_and_right_with_it(name, turn_on):
    faults, program = FORMS[name]
    if "solve_broadcast" in faults and TORCH < 7:
        pytest.skip("MPS has no kernel for it")
    if "exponential_zero" in faults and TORCH < 13:
        pytest.skip("multinomial has a kernel of its own")
    if "attention_masked_rows" in faults and TORCH < 5:
        pytest.skip("the CPU gives NaN too")
    expected = program("cpu")
    if SIMULATED or name not in ABORTING:
        errors = (AssertionError, RuntimeError, simulator.SimulatedAbort)
        with fails_without_patch(errors), planted(faults):
            assert_same(program("mps"), expected)
    turn_on()
    with planted(faults):
        assert_same(program("mps"), expected)
    assert any(event.patch == "kernel_bugs" for event in recorded())


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("fault", "program"),
    [
        ("huge_bmm", lambda x: x[0].bmm(x[1].mT)),
        ("huge_bmm", lambda x: torch.matmul(x, x[:1].mT, out=x.new_empty(0))),
        ("huge_bmm", lambda x: x @ x[0].mT),
        ("huge_attention", lambda x: attend(x, x[:1], x[:1], x[0, 0, :, :1].expand(7, 7))),
        ("huge_attention", lambda x: attend(*[x.reshape(1, 42, 2)] * 3, is_causal=True)),
    ],
)
def test_huge_arrays_are_computed_in_parts(fault, program, monkeypatch):
    x = values("cpu", 2, 3, 7, 2)
    monkeypatch.setattr(attention, "MAX_SCORES", 100)
    monkeypatch.setattr(products, "MAX_ELEMENTS", 100)
    with simulator.array_limit(100):
        with fails_without_patch((AssertionError, simulator.SimulatedAbort)), planted([fault]):
            same(program(x.to("mps")), program(x))
        mpsshim.enable("kernel_bugs")
        with planted([fault]):
            same(program(x.to("mps")), program(x))


@pytest.mark.simulator
@pytest.mark.skipif(TORCH < 13, reason="its fused kernel makes the scores")
def test_attention_that_makes_no_scores_is_left_whole(monkeypatch):
    x = values("cpu", 1, 4, 20, 32)
    monkeypatch.setattr(attention, "MAX_SCORES", 700)
    mpsshim.enable()
    with simulator.array_limit(700), planted([]):
        same(attend(*[x.to("mps")] * 3, is_causal=True), attend(x, x, x, is_causal=True))
        assert not recorded()
        same(attend(*[x.to("mps").requires_grad_()] * 3), attend(x, x, x))
    assert recorded()


@pytest.mark.simulator
def test_batch_norms_forward_copies_no_channels_last_input():
    layer, x = nn.BatchNorm2d(3).to("mps"), channels_last("mps", 4, 3, 5, 2)
    with counting() as bare:
        layer(x)
    mpsshim.enable()
    with counting() as used:
        layer(x)
    assert used == bare and not recorded()


@pytest.mark.simulator
@pytest.mark.skipif(TORCH < 15, reason="it has faults in them")
def test_on_a_new_torch_no_convolution_batch_norm_or_pad_enters_a_python_kernel():
    layers = (nn.ZeroPad2d(1), nn.ReplicationPad2d(1), nn.Conv2d(3, 3, 2), nn.BatchNorm2d(3))
    net, x = nn.Sequential(*layers).to("mps"), channels_last("mps", 2, 3, 4, 4)
    mpsshim.enable()
    names = [name for name, _ in kernels._sites if kernels.is_ours(name)]
    with torch.profiler.profile() as profile:
        net(x.requires_grad_()).sum().backward()
    called = {event.key for event in profile.key_averages()}
    assert "aten::convolution_backward" in called
    assert not called & {name.partition(".")[0] for name in names} and not recorded()


def test_two_dtypes_in_a_product_get_the_cpus_error_and_in_a_loss_its_value(turn_on):
    turn_on()
    x, target = values("mps", 2, 3, 3), torch.tensor([0, 2, 1])
    with planted(["mm_dtypes", "bmm_dtypes", "nll_loss_dtypes"]):
        for product in (lambda: x @ x.half(), lambda: torch.mm(x[0], mat2=x[1].half())):
            with pytest.raises(RuntimeError, match="to have the same dtype"):
                product()
        loss = F.cross_entropy(x[0].half(), target.to("mps"), x[1, 0])
    assert_same(loss, F.cross_entropy(x[0].cpu(), target, x[1, 0].cpu()).half())


@pytest.mark.skipif(TORCH < 6, reason="autocast does not list attention")
def test_autocast_keeps_its_dtypes(turn_on):
    def dtypes():
        x, w = values("mps", 2, 4, 8), values("mps", 8)
        with torch.autocast("mps"):
            results = attend(x, x, x[..., :4]), F.layer_norm(x.half(), [8], w), x @ x.mT.half()
        return [t.dtype for t in results]

    before = dtypes()
    turn_on()
    with planted(["layer_norm_dtypes", "bmm_dtypes", "attention_value_size"]):
        assert dtypes() == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracing_is_not_disturbed(turn_on):
    turn_on()
    net = copy.deepcopy(_ONE_OUTPUT).to("mps")
    x = values("mps", 5, 3)
    same(torch.fx.symbolic_trace(net)(x), _ONE_OUTPUT(x.cpu()))
    if hasattr(torch.jit, "trace"):
        with warnings.catch_warnings():
            warnings.simplefilter("error", torch.jit.TracerWarning)
            same(torch.jit.trace(net, x)(x), _ONE_OUTPUT(x.cpu()))


@pytest.mark.simulator
@pytest.mark.skipif(TORCH == 8, reason="there, linear needs contiguous operands")
def test_a_step_that_needs_no_repair_gets_no_kernel_wait_or_record():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    net, x = nn.Sequential(layer, nn.Linear(8, 1)).to("mps"), values("mps", 2, 5, 8)

    def step():
        net.zero_grad()
        with counting() as used:
            net(x).square().mean().backward()
        return used

    before = step()
    mpsshim.enable()
    assert step() == before and before["waits"] == 0 and not recorded()


def test_a_graph_of_aten_calls_such_as_an_exported_program():
    graph = torch.fx.Graph()
    graph.output(
        graph.call_function(torch.ops.aten.linear.default, (*map(graph.placeholder, "xw"),))
    )
    program = torch.fx.GraphModule({}, graph)
    mpsshim.enable("kernel_bugs")
    x, weight = torch.ones(4, 3, device="mps", requires_grad=True), torch.rand(1, 3)
    program(x, weight.to("mps")).sum().backward()
    same(x.grad, weight.expand(4, 3))

    class Tracer(torch.fx.Tracer):
        def is_leaf_module(self, module, name):
            return True

    traced = Tracer().trace(nn.Sequential(torch.fx.symbolic_trace(nn.ReLU())))
    assert [node.op for node in traced.nodes] == ["placeholder", "call_module", "output"]
    mpsshim.disable()
    assert "__call__" not in vars(torch.fx.GraphModule)


def test_remedies_keep_torchs_rules_for_dtypes():
    mpsshim.enable("kernel_bugs")
    q, v = torch.ones(1, 2, 3, 4, device="mps"), torch.ones(1, 2, 3, 6, device="mps")
    for arguments in ((q, q, v, q[0, 0, :, :3].long()), (q, q.half(), v)):
        with pytest.raises(RuntimeError, match="dtype"):
            F.scaled_dot_product_attention(*arguments, dropout_p=0.5)
    x = torch.full((4, 1, 1, 1, 1), 1.6, device="mps")
    sums = torch.cumsum(x, 0, out=torch.empty(0, dtype=torch.int64, device="mps"))
    assert sums.flatten().tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("dtype", [torch.int64, *([torch.float64] if TORCH < 15 else [])])
def test_a_loss_against_a_cpu_scalar(dtype):
    mpsshim.enable()
    loss = F.mse_loss(torch.tensor(1.5, device="mps"), torch.tensor(4, dtype=dtype))
    assert (loss.device.type, loss.item()) == ("mps", 6.25)


@pytest.mark.skipif(TORCH < 6, reason="autocast does not list attention")
def test_a_row_that_autocast_masks_whole_is_no_nan(turn_on):
    turn_on()
    q, mask = values("mps", 1, 1, 2, 8), torch.tensor([[0, 0], [-1e9, -1e9]], device="mps")
    with torch.autocast("mps"):
        assert attend(q, q, q, mask).isfinite().all()
