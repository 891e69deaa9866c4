"""`torch.func`, `torch.autograd.functional` and forward-mode differentiation under exact float64."""

import pytest
import torch
from exactness import F64, assert_as_on_cpu, data, network
from torch import func
from torch.autograd import forward_ad, functional

import mpsshim

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


@pytest.fixture(autouse=True)
def patched(fresh_start):
    mpsshim.enable("narrow_float64")


def on(device, *tensors):
    assert {t.device.type for t in tensors} == {device}


class Cube(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale):
        on(x.device.type, scale)
        return x**3 * scale

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, scale = ctx.saved_tensors
        on(scale.device.type, x, gradient)
        return gradient * scale * 3 * x**2, None

    @staticmethod
    def jvp(ctx, tangent, _):
        x, scale = ctx.saved_tensors
        return tangent * scale * 3 * x**2


def with_forward_ad(f, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, x * 2))))


def total(f):
    return lambda x: f(x).sum()


def pulled_back(f, x):
    result, pull = func.vjp(f, x)
    return result, pull(result)


def batch(x):
    return torch.stack([x, x * 2])


TRANSFORMS = {
    "grad": lambda f, x: func.grad_and_value(total(f))(x),
    "vjp": pulled_back,
    "jvp": lambda f, x: func.jvp(f, (x,), (x * 2,)),
    "vmap": lambda f, x: func.vmap(f, out_dims=1)(batch(x)),
    "vmap in chunks": lambda f, x: func.vmap(f, chunk_size=1)(batch(x)),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "hessian": lambda f, x: func.hessian(total(f))(x),
    "vmap of grad": lambda f, x: func.vmap(func.grad(total(f)))(batch(x)),
    "grad of vmap": lambda f, x: func.grad(total(func.vmap(f)))(batch(x)),
    "grad of grad": lambda f, x: func.grad(total(func.grad(total(f))))(x),
    "jacobian": lambda f, x: functional.jacobian(f, x),
    "vectorized jacobian": lambda f, x: functional.jacobian(f, x, vectorize=True),
    "forward jacobian": lambda f, x: functional.jacobian(
        f, x, vectorize=True, strategy="forward-mode"
    ),
    "vectorized hessian": lambda f, x: functional.hessian(total(f), x, vectorize=True),
    "hvp": lambda f, x: functional.hvp(total(f), x, x * 2),
    "forward_ad": with_forward_ad,
}


def cases(device):
    """Each function, with the input that it is given."""
    wide, narrow = data(device, 3), data(device, 3, dtype=torch.float32)

    def with_factories(x):
        on(device, x)
        return x.sin() * torch.full((3,), 0.1, dtype=x.dtype, device=x.device) + x.new_ones(3)

    return {
        "factories": (with_factories, wide),
        "closures": (lambda x: (x * wide).exp() * narrow, wide),
        "float32 input": (lambda x: (x * wide).sin(), narrow),
        "widened inside": (lambda x: (x.double() * 0.1).sin(), narrow),
        "float32 result": (lambda x: x.sin().float(), wide),
        "custom function": (lambda x: Cube.apply(x, narrow), wide),
    }


def check_every_transform(on_mps, on_cpu):
    for name, transform in TRANSFORMS.items():
        print(name)  # shown if it fails
        assert_as_on_cpu(transform(*on_mps), transform(*on_cpu))


@pytest.mark.slow
@pytest.mark.parametrize("case", list(cases("cpu")))
def test_transforms_give_the_cpu_result(case):
    with mpsshim.float64("exact"):
        check_every_transform(cases("mps")[case], cases("cpu")[case])


def test_after_the_region():
    with mpsshim.float64("exact"):
        case = cases("mps")["closures"]
    check_every_transform(case, cases("cpu")["closures"])


def test_per_sample_gradients_and_ensembles():
    def program(device):
        model, x = network(device), data(device, 5, 3)

        def loss(parameters, sample):
            return func.functional_call(model, parameters, (sample,)).square().sum()

        per_sample = func.vmap(func.grad(loss), (None, 0))(dict(model.named_parameters()), x)
        stacked, _ = func.stack_module_state([model, network(device)])
        losses = func.vmap(loss, (0, None))(stacked, x)
        losses.sum().backward()
        return per_sample, losses, [p.grad for p in stacked.values()]

    with mpsshim.float64("exact"):
        assert_as_on_cpu(program("mps"), program("cpu"))


def test_functionalize():
    def program(device):
        return func.functionalize(lambda x: x.clone().add_(0.1))(data(device, 3))

    with mpsshim.float64("exact"):
        assert_as_on_cpu(program("mps"), program("cpu"))


def test_cpu_tensors_stay_on_the_cpu():
    with mpsshim.float64("exact"):
        x = data("cpu", 3)
        result = func.grad(lambda t: t.to("mps").square().sum())(x)
    assert result.is_cpu and x.is_cpu and result.dtype is F64 and torch.equal(result, 2 * x)
