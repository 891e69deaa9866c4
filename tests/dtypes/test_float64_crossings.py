"""Every call that can copy between the devices with a change of dtype, forward and backward.

torch 2.14 raises nothing where a copy from MPS to float64 fails, so such a copy must not even be tried.
"""

import itertools

import pytest
import torch
from helpers import fails_without_patch, same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mpsshim

DOUBLES = (torch.float64, torch.complex128)
PAIRS = [(torch.float64, other) for other in (torch.float32, torch.float16, torch.complex64)]
PAIRS += [(torch.complex128, torch.complex64)]


def written(write):
    def call(source, like):
        target = torch.zeros_like(like)
        write(target, source)
        return target

    return call


def loaded(source, like):
    module = nn.Module()
    module.register_buffer("values", torch.zeros_like(like))
    module.load_state_dict({"values": source})
    return module.values


def moved_module(source, like):
    module = nn.Module()
    module.register_buffer("values", source)
    return module.to(like.device, like.dtype).values


def options(like):
    return {"dtype": like.dtype, "device": like.device}


# Each gives `source` in the dtype and on the device of `like`.
CALLS = {
    "to": lambda source, like: source.to(like.device, like.dtype),
    "to, by name": lambda source, like: source.to(**options(like), non_blocking=True),
    "to a tensor": lambda source, like: source.to(like),
    "type_as": lambda source, like: source.type_as(like),
    "type": lambda source, like: source.type(like.type()),
    "as_tensor": lambda source, like: torch.as_tensor(source, **options(like)),
    "as_tensor, by name": lambda source, like: torch.as_tensor(data=source, **options(like)),
    "asarray": lambda source, like: torch.asarray(source, **options(like)),
    "tensor": lambda source, like: torch.tensor(source, **options(like)),
    "new_tensor": lambda source, like: like.new_tensor(source, device=like.device),
    "new_tensor, by name": lambda source, like: source.new_tensor(source, **options(like)),
    "new_tensor, bare": lambda source, like: like.new_tensor(source).to(like.device),
    "copy_": written(torch.Tensor.copy_),
    "copy_, by name": written(lambda target, source: target.copy_(other=source, non_blocking=True)),
    "copy_ into data": written(lambda target, source: target.data.copy_(source)),
    "_foreach_copy_": written(lambda t, source: torch._foreach_copy_([t], [source.detach()])),
    "ellipsis": written(lambda target, source: target.__setitem__(..., source)),
    "element": written(lambda target, source: target.view(-1).__setitem__(0, source.sum())),
    "load_state_dict": loaded,
    "Module.to": moved_module,
}


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.tried = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        aten, kwargs = torch.ops.aten, kwargs or {}
        pairs = []
        if op is aten.copy_.default:
            pairs = [(args[1], args[0].dtype)]
        elif op is aten._foreach_copy_.default:
            pairs = [(source, t.dtype) for t, source in zip(*args[:2], strict=True)]
        elif op is aten._to_copy.default:
            pairs = [(args[0], kwargs.get("dtype"))]
        with torch._C.DisableTorchFunction():
            self.tried += [op for t, dtype in pairs if dtype in DOUBLES and t.is_mps]
        return op(*args, **kwargs)


def crossed(call, shape, source_options, like_options):
    source = torch.full(shape, 0.75, **source_options, requires_grad=True)
    result = call(source, torch.ones(shape, **like_options))
    if result.requires_grad:
        (result.real if result.is_complex() else result).sum().backward()
    return result.detach(), source.grad


@pytest.mark.filterwarnings("ignore:(To copy construct|Casting complex|torch.asarray|Complex mod)")
@pytest.mark.parametrize("mode", ["narrow", "exact"])
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_the_values_and_gradients_are_the_cpus(name, mode, monkeypatch):
    monkeypatch.setenv("MPSSHIM_FLOAT64", mode)
    mpsshim.enable()
    for (wide, small), shape, is_upload in itertools.product(PAIRS, [(), (2,)], [True, False]):
        if name == "type" and is_upload and small.is_complex:
            continue  # torch has no name for that type
        order = slice(None, None, 1 if is_upload else -1)
        ends = [{"dtype": wide, "device": "cpu"}, {"dtype": small, "device": "mps"}][order]
        wanted = crossed(CALLS[name], shape, *({**end, "device": "cpu"} for end in ends))
        with Watch() as watch:
            got = crossed(CALLS[name], shape, *ends)
        assert not watch.tried, (wide, small, shape, is_upload)
        for t, expected, end in zip(got, wanted, ends[::-1], strict=True):
            assert (t is None) == (expected is None)
            if t is not None:
                assert (t.device.type, t.dtype) == (end["device"], expected.dtype)
                assert t.tolist() == expected.tolist()


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_new_tensor_takes_its_own_device_and_dtype():
    mpsshim.enable("narrow_float64")
    made = torch.ones(2, dtype=torch.float64).new_tensor(torch.ones(2, device="mps"))
    assert (made.device.type, made.dtype, made.tolist()) == ("cpu", torch.float64, [1, 1])


COMPLEX_NUMBERS = {
    "reflected": lambda t: 1j * t,
    "product": lambda t: t * (2 + 1j),
    "function": lambda t: torch.mul(t, other=1j),
    "quotient": lambda t: t / 2j,
    "reflected quotient": lambda t: 2j / t,
    "in place": lambda t: (t + 0j).__imul__(1j).div_(1 + 1j),
    "power": lambda t: (t + 1j) ** 1j + 1j**t,
    "alpha": lambda t: torch.add(t + 0j, t, alpha=1j),
}


def derivatives(form, device):
    phase = torch.tensor(0.3, device=device, requires_grad=True)
    (first,) = torch.autograd.grad(form(phase).exp().real, phase, create_graph=True)
    return first, torch.autograd.grad(first, phase)[0]


@pytest.mark.parametrize("name", COMPLEX_NUMBERS)
def test_a_complex_number_beside_a_scalar(name):
    mpsshim.enable()
    same(*(derivatives(COMPLEX_NUMBERS[name], device) for device in ("mps", "cpu")))


def test_a_complex_number_needs_only_its_patch():
    with fails_without_patch():
        derivatives(COMPLEX_NUMBERS["reflected"], "mps")
    mpsshim.enable("narrow_float64")
    same(*(derivatives(COMPLEX_NUMBERS["reflected"], device) for device in ("mps", "cpu")))


BUILDERS = {
    "coo": lambda v, **options: torch.sparse_coo_tensor([[0, 1]], v, (2,), **options).to_dense(),
    "csr": lambda v, **options: torch.sparse_csr_tensor([0, 2], [0, 1], v, **options).to_dense()[0],
    "nested": lambda v, **options: torch.nested.nested_tensor([v], **options)[0],
    "as_nested": lambda v, **options: torch.nested.as_nested_tensor([v], **options)[0],
    "module_load": lambda v, **options: torch.zeros(2, **options).module_load(v),
}


@pytest.mark.filterwarnings("ignore:.*(beta|prototype|invariant)")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", BUILDERS)
def test_other_layouts_are_built_on_the_cpu_from_the_device(name, dtype, exact):
    values = torch.tensor([0.5, 2.0], dtype=dtype, device="mps")
    made = BUILDERS[name](values, dtype=torch.float64, device="cpu")
    assert (made.device.type, made.dtype, made.tolist()) == ("cpu", torch.float64, [0.5, 2])
