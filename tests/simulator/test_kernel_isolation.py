"""The CPU calls inside a simulated kernel are invisible to the caller, as a Metal kernel's work is."""

import functools

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.simulator
aten = torch.ops.aten
KEY = "TESTING_ONLY_GenericMode"
WATCHED = (
    *(aten.add.Tensor, aten.copy_.default, aten.mm.default, aten.to.dtype, aten.fill_.Scalar),
    *(aten.sum.dim_IntList, aten.max_pool2d_with_indices.default),
)
KERNELS = {
    "add": (lambda x: x + x, ["aten.add.Tensor"]),
    "sum with a cast": (lambda x: x.sum(0, dtype=torch.half), ["aten.sum.dim_IntList"]),
    "copy": (lambda x: torch.empty_like(x).copy_(x), ["aten.copy_.default"]),
    "linear": (lambda x: F.linear(x, x), []),
    "linear backward": (lambda x: aten.linear_backward(x, x, x, [True] * 3), []),
    "pool backward": (lambda x: aten.max_pool2d_backward(x[None], x[None], [1, 1]), []),
}


@pytest.fixture
def calls_seen():
    """Runs a function with a dispatch key included, and lists the ops that reached that key."""
    key, seen = torch._C._dispatch_key_parse(KEY), []

    def watch(op, keys, *args, **kwargs):
        seen.append(str(op))
        return op.redispatch(keys.remove(key), *args, **kwargs)

    def run(function):
        with torch._C._IncludeDispatchKeyGuard(key):
            function()
            assert torch._C._dispatch_tls_is_dispatch_key_included(key)
        return seen

    scoped_library = torch.library._scoped_library
    with scoped_library("aten", "IMPL") as library, scoped_library("_", "IMPL") as every_op:
        every_op.fallback(torch.library.fallthrough_kernel, KEY)
        for op in WATCHED:
            library.impl(op, functools.partial(watch, op), KEY, with_keyset=True)
        yield run


@pytest.mark.skipif(not hasattr(torch.library.Library, "fallback"), reason="the watcher needs it")
@pytest.mark.parametrize("name", KERNELS)
def test_an_included_key_sees_only_the_callers_op(name, calls_seen):
    function, expected = KERNELS[name]
    x = torch.ones(2, 2, device="mps")
    assert calls_seen(lambda: function(x)) == expected


@pytest.mark.parametrize("function", [torch.mm, F.linear])
def test_cpu_autocast_leaves_the_device_alone(function):
    x = torch.rand(4, 4, device="mps")
    expected = function(x, x)
    with torch.autocast("cpu"):
        actual = function(x, x)
        assert function(x.cpu(), x.cpu()).dtype == torch.bfloat16
    assert actual.dtype == torch.float32 and actual.equal(expected)
