"""Other packages' ops that have one kernel for every device, and refuse all but the CPU."""

import pytest
import torch
from helpers import enable_alone, fails_without_patch, mps, needs, recorded, same

import mpsshim

INDEX = torch.tensor([0, 0, 1, 2, 2, 2])
POINTERS = torch.tensor([0, 2, 3, 6])
CALLS = {
    "scatter_min": lambda s, x: s.scatter_min(x, INDEX.to(x.device), 0),
    "scatter_max": lambda s, x: s.scatter(x, INDEX.to(x.device), 0, dim_size=4, reduce="max"),
    "scatter_mul": lambda s, x: s.scatter_mul(x, INDEX.to(x.device), 0),
    "softmax": lambda s, x: s.scatter_softmax(x, INDEX.to(x.device), 0),
    "logsumexp": lambda s, x: s.scatter_logsumexp(x, INDEX.to(x.device), 0),
    "segment_csr": lambda s, x: s.segment_csr(x, POINTERS.to(x.device), reduce="mean"),
    "segment_coo": lambda s, x: s.segment_max_coo(x, INDEX.to(x.device)),
    "gather_csr": lambda s, x: s.gather_csr(x[:3], POINTERS.to(x.device)),
}


@needs("torch_scatter")
@pytest.mark.parametrize("name", CALLS)
def test_torch_scatter_gives_the_cpus_values_and_gradients(name):
    import torch_scatter

    def program(device, seed):
        x = torch.rand(6, 2, generator=torch.manual_seed(seed)).to(device).requires_grad_()
        results = torch.utils._pytree.tree_leaves(CALLS[name](torch_scatter, x))
        assert {t.device.type for t in results} == {device}
        return [*results, *torch.autograd.grad(results[0].square().sum(), x)]

    with fails_without_patch(RuntimeError, "must be CPU tensor"):
        program("mps", 0)
    enable_alone("missing_ops")
    for seed in range(3):
        same(program("mps", seed), program("cpu", seed))
    assert any("torch_scatter::" in event.what for event in recorded())


@needs("torch_scatter")
def test_torch_scatter_writes_its_out_although_it_does_not_declare_that():
    import torch_scatter

    enable_alone("missing_ops")
    x, out = mps(1.0, 5, 2, 0, 3, 4).requires_grad_(), mps(0.0, 9, 0)
    torch_scatter.scatter_max(x, INDEX.to("mps"), out=out)
    assert out.tolist() == [5, 9, 4]
    out.sum().backward()
    assert x.grad.tolist() == [0, 1, 0, 0, 0, 1]


@needs("torch_scatter")
@pytest.mark.usefixtures("exact")
def test_torch_scatter_keeps_exact_float64():
    import torch_scatter

    x = torch.rand(6, dtype=torch.float64)
    found = torch_scatter.scatter_min(x.to("mps"), INDEX.to("mps"))[0]
    assert found.is_mps and found.tolist() == torch_scatter.scatter_min(x, INDEX)[0].tolist()


@pytest.fixture
def define(request):
    library = torch.library.Library(f"extension_{abs(hash(request.node.name))}", "DEF")

    def register(schema, kernel, key="CompositeImplicitAutograd"):
        library.impl(name := library.define(schema), kernel, key)
        return getattr(getattr(torch.ops, library.ns), name)

    yield register
    mpsshim.disable()


def smallest(src, index, size):
    if src.device.type != "cpu":
        raise RuntimeError("src must be CPU tensor")
    return src.new_zeros(size).scatter_reduce(0, index, src, "amin", include_self=False)


@pytest.mark.parametrize("is_defined_first", [True, False])
def test_an_op_that_refuses_mps_runs_on_the_cpu(define, is_defined_first):
    """As in https://github.com/rusty1s/pytorch_scatter/issues/464."""
    weights, nodes = mps(3.0, 1, 4, 2).requires_grad_(), mps(0, 0, 1, 1)
    if not is_defined_first:
        enable_alone("missing_ops")
    op = define("smallest(Tensor src, Tensor index, int size) -> Tensor", smallest)
    if is_defined_first:
        with fails_without_patch(RuntimeError, "must be CPU"):
            op(weights, nodes, 2)
        enable_alone("missing_ops")
    found = op(weights, nodes, 2)
    found.sum().backward()
    assert found.is_mps and (found.tolist(), weights.grad.tolist()) == ([1, 2], [0, 1, 0, 1])


@pytest.mark.parametrize("key", ["CompositeImplicitAutograd", "CompositeExplicitAutograd"])
def test_an_op_that_takes_mps_stays_there_and_its_own_error_is_raised(define, key):
    def kernel(x):
        if x.dim() != 1:
            raise RuntimeError("it takes a vector")
        return x + x.is_mps

    enable_alone("missing_ops")
    op = define("bump(Tensor x) -> Tensor", kernel, key)
    assert op(mps(1.0)).item() == 2 and not recorded()
    with pytest.raises(RuntimeError, match="it takes a vector"):
        op(mps([1.0]))


def test_a_write_is_made_once(define):
    def kernel(x):
        x.add_(1)
        if x.is_mps:
            raise RuntimeError("x must be CPU tensor")

    enable_alone("missing_ops")
    define("count(Tensor(a!) x) -> ()", kernel, "CompositeExplicitAutograd")(x := mps(1.0))
    assert x.item() == 2


def test_a_cpu_kernel_that_does_not_declare_its_write(define):
    def kernel(x, out):
        out.copy_(2 * x)

    enable_alone("missing_ops")
    define("double(Tensor x, Tensor out) -> ()", kernel, "CPU")(mps(3.0), out := mps(0.0))
    assert out.item() == 6
