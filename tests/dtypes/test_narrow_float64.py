import io
import re
import threading
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from helpers import REFUSED, TORCH, f64, fails_without_patch, has_torchscript, mps, recorded, same
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._device import _device_constructors

import mpsshim
from mpsshim.dtypes.entry import factories
from mpsshim.patching.proxies import Handle
from mpsshim.pytorch import kernels

F64, C128 = torch.float64, torch.complex128
ARRAY = np.array([0.5, 1.5])


def x(device):
    return torch.tensor([0.5, 1.5], device=device)


def ints(device):
    return torch.tensor([1, 3], device=device)


def by_default(device, function):
    with torch.device(device):
        return function()


def with_default_dtype(function):
    def case(device):
        torch.set_default_dtype(F64)
        try:
            return function(device)
        finally:
            torch.set_default_dtype(torch.float32)

    return case


WAYS = {
    "to": lambda d: f64(0.5, 1.5).to(d),
    "to dtype": lambda d: x(d).to(F64),
    "to python float": lambda d: x(d).to(float),
    "to keyword": lambda d: x("cpu").to(device=d, dtype=F64, non_blocking=True),
    "to complex": lambda d: torch.tensor([1 + 2j], dtype=C128).to(d) * 2,
    "double": lambda d: x(d).double(),
    "double of integers": lambda d: ints(d).double(),
    "cdouble": lambda d: x(d).cdouble() * 2,
    "type": lambda d: x(d).type(F64),
    "tensor": lambda d: torch.tensor(ARRAY, device=d),
    "tensor of a list": lambda d: torch.tensor([1, 2], dtype=F64, device=d),
    "tensor of numpy scalars": lambda d: torch.tensor([np.float64(1), np.float64(2)], device=d),
    "tensor by keyword": lambda d: torch.tensor(data=ARRAY, device=d, requires_grad=True),
    "tensor of complex": lambda d: torch.tensor(ARRAY * 1j, device=d) * 2,
    "as_tensor": lambda d: torch.as_tensor(ARRAY, device=d),
    "as_tensor of a tensor": lambda d: torch.as_tensor(x(d), dtype=F64),
    "asarray": lambda d: torch.asarray(ARRAY, device=d),
    "zeros": lambda d: torch.zeros(2, dtype=F64, device=d),
    "python float": lambda d: torch.ones(2, dtype=float, device=d),
    "full": lambda d: torch.full((2,), 0.1, dtype=F64, device=d),
    "arange": lambda d: torch.arange(0, 1, 0.1, dtype=F64, device=d),
    "linspace": lambda d: torch.linspace(0, 1, 5, dtype=F64, device=torch.device(d)),
    "scalar_tensor": lambda d: torch.scalar_tensor(2.5, dtype=F64, device=d),
    "eye": lambda d: torch.eye(2, dtype=C128, device=d) * 2,
    "hann_window": lambda d: torch.hann_window(4, dtype=F64, device=d),
    "fftfreq": lambda d: torch.fft.fftfreq(4, dtype=F64, device=d),
    "signal window": lambda d: torch.signal.windows.cosine(4, dtype=F64, device=d),
    "randn": lambda d: torch.randn(3, dtype=F64, device=d) * 0,
    "ones_like": lambda d: torch.ones_like(x(d), dtype=F64),
    "like a CPU tensor": lambda d: torch.full_like(f64(1, 2), 3, device=d),
    "new_full": lambda d: x(d).new_full((2,), 3.5, dtype=F64),
    "new_ones elsewhere": lambda d: f64(1).new_ones(2, device=d),
    "new_tensor": lambda d: x(d).new_tensor(ARRAY, dtype=F64),
    "sum": lambda d: x(d).sum(dtype=F64),
    "mean": lambda d: torch.mean(x(d), 0, dtype=F64),
    "cumsum": lambda d: ints(d).cumsum(0, dtype=F64),
    "norm": lambda d: x(d).norm(2, dtype=F64) + torch.linalg.vector_norm(x(d), dtype=F64),
    "default norm": lambda d: x(d).norm(dtype=F64) + torch.norm(x(d), dim=0, dtype=F64),
    "softmax": lambda d: F.softmax(x(d), 0, dtype=F64) + torch.log_softmax(x(d), 0, F64),
    "float_power": lambda d: torch.float_power(ints(d), 0.5),
    "default device": lambda d: by_default(d, lambda: torch.zeros(2, dtype=F64)),
    "default device, data": lambda d: by_default(d, lambda: torch.as_tensor(ARRAY)),
    "default dtype": with_default_dtype(lambda d: torch.ones(2, device=d) + x(d)),
    "default dtype, arange": with_default_dtype(lambda d: torch.arange(0.0, 2.0, device=d)),
    "default dtype, division": with_default_dtype(lambda d: ints(d) / 2 + 0.5 * ints(d)),
    "default dtype, function": with_default_dtype(lambda d: torch.sqrt(ints(d))),
    "default dtype, where": with_default_dtype(lambda d: torch.where(ints(d) > 1, 1.0, 0.0)),
    "default dtype, scalars": with_default_dtype(lambda d: x(d).sum() * torch.tensor(0.5)),
    "default dtype, trapezoid": with_default_dtype(lambda d: torch.trapezoid(ints(d))),
    "default dtype, module": with_default_dtype(lambda d: torch.nn.LayerNorm(2, device=d)(x(d))),
}


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_way_to_ask_for_float64(way, monkeypatch):
    if way.startswith("default dtype"):  # for which `auto` is exact
        monkeypatch.setenv("MPSSHIM_FLOAT64", "narrow")
    expected = WAYS[way]("cpu")
    with fails_without_patch((*REFUSED, ValueError)):
        WAYS[way]("mps")
    mpsshim.enable("narrow_float64")
    actual = WAYS[way]("mps")
    assert actual.is_mps and actual.dtype in (torch.float32, torch.complex64)
    assert actual.requires_grad == expected.requires_grad
    same(actual, expected)
    assert {event.kind for event in recorded()} == {"narrowed"}
    assert WAYS[way]("cpu").dtype is expected.dtype


def test_every_function_with_a_dtype_is_wrapped():
    """Against a second source: the documented signatures of the overridable functions."""
    mpsshim.enable("narrow_float64")
    candidates = torch.overrides.get_overridable_functions()
    namespaces = (torch, torch.Tensor, torch.linalg, torch.special, torch.fft)
    found = {(torch, f.__name__) for f in _device_constructors()}
    found |= {(n, f.__name__) for n in namespaces for f in candidates[n]}
    found |= {(n, name) for n in namespaces for name in dir(n) if "_like" in name or "new_" in name}
    unwrapped, checked = [], 0
    for owner, name in found:
        name = name.removeprefix("linalg_").removeprefix("special_").removeprefix("fft_")
        function = getattr(owner, name, None)
        signature = (getattr(function, "__doc__", None) or "").strip().partition("\n\n")[0]
        is_native = not hasattr(getattr(function, "__wrapped__", function), "__code__")
        takes_dtype = re.search(r"\bdtype=", signature)  # not `out_dtype`
        if is_native and takes_dtype and name not in factories.NOT_SUBSTITUTED:
            checked += 1
            if not isinstance(function, Handle):
                unwrapped.append(name)
    assert checked > 60 and unwrapped == []


@given(
    source=st.sampled_from([torch.float32, F64, torch.int64, torch.float16]),
    start=st.sampled_from(["cpu", "mps"]),
    device=st.sampled_from([None, "mps", "mps:0", torch.device("mps"), "cpu"]),
    dtype=st.sampled_from([None, F64, torch.float32, C128, torch.int32]),
    keywords=st.booleans(),
    flags=st.lists(st.booleans(), max_size=2),
)
def test_spellings_of_to(source, start, device, dtype, keywords, flags):
    mpsshim.enable("narrow_float64", "kernel_bugs")
    original = torch.tensor([1.0, 2.0, 3.0]).to(source)
    t = original.to(start)
    if keywords or (device is None and dtype is None):
        options = dict(zip(("non_blocking", "copy"), flags, strict=False))
        result = t.to(device=device, dtype=dtype, **options)
    else:
        result = t.to(*([dtype] if device is None else [device, dtype]), *flags)
    target, asked = torch.device(device or start).type, dtype or t.dtype
    narrow = {F64: torch.float32, C128: torch.complex64} if target == "mps" else {}
    assert (result.device.type, result.dtype) == (target, narrow.get(asked, asked))
    torch.mps.synchronize()
    assert result.cpu().tolist() == [1, 2, 3]
    assert result is not t or not all(flags[1:] or [False])


BACK = {
    "to": lambda t: t.to("cpu", F64),
    "to a tensor": lambda t: t.to(f64(0)),
    "type": lambda t: t.type(torch.DoubleTensor),
    "type by name": lambda t: t.type("torch.DoubleTensor"),
    "type_as": lambda t: t.type_as(f64(0)),
    "copy_": lambda t: f64(0, 0).copy_(t),
    "tensor": lambda t: torch.as_tensor(t, dtype=F64, device="cpu"),
    "assignment": lambda t: (out := f64(0, 0), out.__setitem__(slice(None), t))[0],
}


@pytest.mark.slow
@pytest.mark.parametrize("way", BACK)
def test_float64_on_the_cpu_is_true(way):
    if TORCH != 14:
        with fails_without_patch():
            BACK[way](x("mps"))
    mpsshim.enable("narrow_float64")
    result = BACK[way](x("mps"))
    assert (result.device.type, result.dtype, result.tolist()) == ("cpu", F64, [0.5, 1.5])


def test_the_source_is_left_as_it_was():
    mpsshim.enable("narrow_float64")
    source = f64(1, 2)
    source.to("mps")
    assert source.resize_(100)[:2].tolist() == [1, 2]


def test_an_empty_batch_keeps_its_strides():
    """On torch 2.8, the simulated `linear` aborts for an input with a stride of 0."""
    mpsshim.enable("narrow_float64")
    assert torch.empty(0, 3, dtype=F64).to("mps").stride() == (3, 1)


def test_double_makes_a_copy_as_on_the_cpu():
    mpsshim.enable("narrow_float64")
    original = x("mps")
    original.double().add_(1)
    assert original.tolist() == [0.5, 1.5]


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, t):
        return t.double() * 3

    @staticmethod
    def backward(context, grad):
        return grad.double() * 3


GRAPHS = {
    "moved": lambda w, d: w.to(d) * 3,
    "moved as float32": lambda w, d: w.to(d, torch.float32) * 3,
    "as_tensor": lambda w, d: torch.as_tensor(w, device=d) * 3,
    "copied": lambda w, d: torch.zeros(2, device=d).copy_(w) * 3,
    "scalar operand": lambda w, d: x(d) * w[0],
    "there and back": lambda w, d: (w.to(d) * 3).to("cpu", F64),
    "custom function": lambda w, d: Scale.apply(w.to(d)),
}


@pytest.mark.slow
@pytest.mark.parametrize("graph", GRAPHS)
def test_a_float64_leaf_gets_a_float64_gradient(graph):
    def gradient(device):
        leaf = f64(1, 2).requires_grad_()
        GRAPHS[graph](leaf, device).square().sum().backward()
        return leaf.grad

    if TORCH != 14:  # there, some give garbage instead
        with fails_without_patch():
            gradient("mps")
    mpsshim.enable("narrow_float64")
    torch.testing.assert_close(gradient("mps"), gradient("cpu"))


def test_a_backward_formula_under_the_default_dtype():
    mpsshim.enable("narrow_float64", "missing_ops")
    torch.set_default_dtype(F64)
    leaf = (torch.eye(2, device="mps") * 3).requires_grad_()
    leaf.det().backward()
    same(leaf.grad, torch.eye(2) * 3)


@pytest.mark.skipif(TORCH < 5, reason="torch 2.4 does not show where gradients go")
def test_ordinary_backward_installs_no_kernel():
    mpsshim.enable("narrow_float64")
    GRAPHS["moved"](f64(1, 2).requires_grad_(), "mps").sum().backward()
    assert not kernels.is_ours("aten::_to_copy")


def test_in_a_thread():
    mpsshim.enable("narrow_float64")
    results = []
    thread = threading.Thread(target=lambda: results.append(f64(1, 2).to("mps").double()))
    thread.start()
    thread.join()
    same(results[0], f64(1, 2))


def widening(t: torch.Tensor) -> torch.Tensor:
    ones = torch.ones(2, dtype=torch.float64, device=t.device)
    return (t.double() + ones).sum(dtype=torch.float64) + t.to(torch.float64).softmax(0)


class Widening(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(2))

    def forward(self):
        return self.weight.double() * 2


@has_torchscript
@pytest.mark.filterwarnings("ignore")
def test_inside_torchscript():
    function, module = torch.jit.script(widening), torch.jit.script(Widening()).to("mps")
    traced = torch.jit.trace(lambda t: t.double() * 2, x("cpu"))
    with fails_without_patch(RuntimeError, match="float64"):
        function(x("mps"))
    mpsshim.enable("narrow_float64")
    for _ in range(4):  # the executor optimises after a few calls
        same(function(x("mps")), widening(x("cpu")))
        same(module(), f64(2, 2))
        same(traced(x("mps")), f64(1, 3))
    assert function(x("cpu")).dtype is F64
    leaf = x("mps").requires_grad_()
    function(leaf).sum().backward()
    same(leaf.grad, f64(2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_inside_compiled_code(backend):
    mpsshim.enable("narrow_float64")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda t, wide: widening(t) + torch.as_tensor(wide, device=t.device),
        backend=backend,
        fullgraph=True,
    )
    leaf, wide = x("mps").requires_grad_(), f64(1, 2).requires_grad_()
    result = compiled(leaf, wide)
    same(result, widening(x("cpu")) + f64(1, 2))
    result.sum().backward()
    same((leaf.grad, wide.grad), (f64(2, 2), f64(1, 1)))


@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints(zipped):
    base = torch.arange(6, dtype=F64) / 4
    saved = {
        "base": base,
        "view": base[2:].view(2, 2).t(),
        "parameter": torch.nn.Parameter(base + 1),
    }
    saved |= {"complex": base * 1j, "integers": torch.arange(3), "empty": base.new_empty(0)}
    file = io.BytesIO()
    torch.save(saved, file, _use_new_zipfile_serialization=zipped)

    def load():
        return torch.load(io.BytesIO(file.getvalue()), map_location="mps", weights_only=zipped)

    with fails_without_patch():
        load()
    mpsshim.enable("narrow_float64")
    loaded = load()
    same(loaded, saved)
    assert all(t.is_mps for t in loaded.values()) and loaded["parameter"].requires_grad
    loaded["base"].zero_()
    assert not loaded["view"].any()


@has_torchscript
@pytest.mark.filterwarnings("ignore")
def test_torchscript_archive():
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(Widening().double()), file)
    file.seek(0)
    mpsshim.enable("narrow_float64")
    result = torch.jit.load(file, map_location="mps")()
    assert result.is_mps and result.tolist() == [2, 2]


def test_safetensors(tmp_path):
    saved, path = {"wide": f64(0.5, 2), "plain": torch.ones(2)}, tmp_path / "weights"
    safetensors.torch.save_file(saved, path)
    with fails_without_patch(Exception, match=r"float64|F64"):
        safetensors.torch.load_file(path, device="mps")["wide"].sum()
    mpsshim.enable("narrow_float64")
    loaded = safetensors.torch.load_file(path, device="mps")
    same(loaded, saved)
    with safetensors.safe_open(path, "pt", device="mps") as file:
        assert loaded["wide"].is_mps and file.get_slice("wide")[1:].tolist() == [2]


DAMAGE = {
    "overflow": (lambda: f64(1, 1e300).to("mps"), r"1e\+300 into infinity"),
    "underflow": (lambda: torch.tensor([1e-60], dtype=F64, device="mps"), "1e-60 into zero"),
    "timestamps": (
        lambda: torch.as_tensor(np.arange(3) + 1.7e9, device="mps"),
        "1700000000 and 1700000001",
    ),
    "fractional times": (lambda: f64(1.7e9 + 0.25, 1.7e9 + 1.5).to("mps"), "near 1700000000"),
    "ids": (lambda: mps(2**24, 2**24 + 1).double(), "16777216 and 16777217"),
    "arange": (
        lambda: torch.arange(2**25, 2**25 + 4, dtype=F64, device="mps"),
        "33554432 and 33554433",
    ),
    "fill": (lambda: torch.full((2,), 1e300, dtype=F64, device="mps"), "infinity"),
    "complex": (lambda: torch.tensor([1e300j], dtype=C128).to("mps"), "infinity"),
    "gradient": (lambda: f64(1e300).requires_grad_().to("mps"), "infinity"),
    "copy": (lambda: mps(0.0).copy_(f64(1e300)), "infinity"),
    "beside a NaN": (lambda: f64(np.nan, 2**24, 2**24 + 1).to("mps"), "16777217"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_warns_once_a_line_or_raises(kind, monkeypatch):
    mpsshim.enable("narrow_float64")
    action, message = DAMAGE[kind]
    with pytest.warns(mpsshim.PrecisionWarning, match=message) as caught:
        action()
        action()
    assert [warning.filename for warning in caught] == [__file__]
    assert f"{__file__}:{caught[0].lineno}" in str(caught[0].message)
    monkeypatch.setenv("MPSSHIM_STRICT", "precision")
    with pytest.raises(mpsshim.StrictError, match=message):
        action()


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        [],
        [0.0, -0.0],
        [np.inf, -np.inf, np.nan],
        [1e-40, 3e38],
        [2**24 + 1],
        np.random.default_rng(0).normal(size=100_000) * 1e9,
        [1e9, 2e9, 2e9],
        [1e9 + 0.25, 1e9 + 0.5],
    ],
)
def test_ordinary_data_gives_no_warning(values):
    mpsshim.enable("narrow_float64")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        same(f64(*values).to("mps"), f64(*values).float(), equal_nan=True)


def test_other_errors_pass_through_unchanged():
    bad_calls = (
        lambda: torch.zeros(-1, dtype=F64, device="mps"),
        lambda: f64(1).to("nowhere"),
        lambda: x("mps").sum(5, dtype=F64),
        lambda: torch.tensor([[1.0], [1.0, 2.0]], dtype=F64, device="mps"),
    )
    mpsshim.enable("narrow_float64")
    for call, message in zip(
        bad_calls, ("negative|Overflow", "nowhere", "out of range", "length"), strict=True
    ):
        with pytest.raises((RuntimeError, IndexError, ValueError), match=message) as caught:
            call()
        assert caught.value.__context__ is None
