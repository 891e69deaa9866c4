"""An included dispatch key sees a kernel's inner calls, as on a Mac. CPU autocast does not."""

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.simulator
aten = torch.ops.aten
KEY = "TESTING_ONLY_GenericMode"
needs_fallback = pytest.mark.skipif(
    not hasattr(torch.library.Library, "fallback"), reason="the watcher needs it"
)


@pytest.fixture
def casts_seen():
    """Runs a function with a dispatch key included, and lists what `to.dtype` was given on that key."""
    key, seen = torch._C._dispatch_key_parse(KEY), []

    def watch(keys, tensor, *args, **kwargs):
        seen.append(tensor)
        if isinstance(tensor, float):  # how a Python kernel is given a wrapped number
            tensor = torch.scalar_tensor(tensor, dtype=torch.float64)
        return aten.to.dtype.redispatch(keys.remove(key), tensor, *args, **kwargs)

    def run(function):
        with torch._C._IncludeDispatchKeyGuard(key):
            function()
        return seen

    scoped_library = torch.library._scoped_library
    with scoped_library("aten", "IMPL") as library, scoped_library("_", "IMPL") as every_op:
        every_op.fallback(torch.library.fallthrough_kernel, KEY)
        library.impl(aten.to.dtype, watch, KEY, with_keyset=True)
        yield run


@needs_fallback
def test_an_included_key_sees_the_cast_of_a_float_scalar_in_backward(casts_seen):
    loss = (torch.ones(2, device="mps", requires_grad=True) * 0.25).sum()
    assert casts_seen(loss.backward) == [0.25]


@needs_fallback
def test_from_2_14_an_included_key_sees_the_cast_of_a_bias_gradient(casts_seen):
    x = torch.ones(2, 2, device="mps")
    seen = casts_seen(lambda: aten.linear_backward(x, x, x, [True] * 3))
    assert sum(tensor.is_mps for tensor in seen) == (torch.__version__ >= "2.14")


@pytest.mark.parametrize("function", [torch.mm, F.linear])
def test_cpu_autocast_leaves_the_device_alone(function):
    x = torch.rand(4, 4, device="mps")
    expected = function(x, x)
    with torch.autocast("cpu"):
        actual = function(x, x)
        assert function(x.cpu(), x.cpu()).dtype == torch.bfloat16
    assert actual.dtype == torch.float32 and actual.equal(expected)
