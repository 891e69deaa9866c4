"""Every kind of gradient hook gets its gradient in the program's own place and dtype."""

import pytest
import torch
from helpers import assert_as_on_cpu, f64
from torch import nn
from torch.autograd import graph

import mpsshim

pytestmark = pytest.mark.usefixtures("exact")
F32, F64 = torch.float32, torch.float64
# A module's dtype at the start, and where it then goes. None is the device under test.
JOURNEYS = [
    (F64, [(None, F64)]),
    (F32, [(None, F64)]),
    (F64, [(None, F64), (None, F32)]),
    (F32, [(None, F32), (None, F64)]),
    (F64, [(None, F64), ("cpu", F64), (None, F32), (None, F64)]),
]


def masked(layer, seen, gradient):
    seen.append((gradient.device == layer.weight.device, gradient.dtype))
    return gradient * layer.mask


def after_accumulation(layer, seen):
    def hook(p):
        p.grad = masked(layer, seen, p.grad)

    return layer.weight.register_post_accumulate_grad_hook(hook)


def on_several(layer, seen):
    def hook(gradients):
        masked(layer, seen, gradients[0])

    return graph.register_multi_grad_hook([layer.weight], hook)


def on_node(layer, seen, name):
    def hook(first, *rest):
        return (masked(layer, seen, first[0]),)

    return layer.register_forward_hook(lambda m, x, y: getattr(y.grad_fn, name)(hook) and None)


HOOKS = {
    "tensor": lambda m, seen: m.weight.register_hook(lambda g: masked(m, seen, g)),
    "accumulated": after_accumulation,
    "module": lambda m, seen: m.register_full_backward_hook(
        lambda m, of_input, of_output: (masked(m, seen, of_input[0]) * of_output[0],)
    ),
    "module, before": lambda m, seen: m.register_full_backward_pre_hook(
        lambda m, of_output: (masked(m, seen, of_output[0]),)
    ),
    "module, old": lambda m, seen: m.register_backward_hook(
        lambda m, of_input, of_output: (masked(m, seen, of_input[0]) * of_output[0],)
    ),
    "output": lambda m, seen: m.register_forward_hook(
        lambda m, x, y: y.register_hook(lambda g: masked(m, seen, g)) and None
    ),
    "node": lambda m, seen: on_node(m, seen, "register_hook"),
    "node, before": lambda m, seen: on_node(m, seen, "register_prehook"),
}


class Layer(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.weight = nn.Parameter((f64(0.1, 0.2, 0.3, 0.4).view(2, 2)).to(dtype))
        self.register_buffer("mask", torch.eye(2, dtype=torch.bool))

    def forward(self, x):
        return (x * self.weight).square()


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize(("start", "stops"), JOURNEYS)
@pytest.mark.parametrize("kind", HOOKS)
@pytest.mark.slow
def test_a_hook_that_is_registered_at_any_point_of_a_journey(kind, start, stops):
    def program(device, when):
        layer, seen = Layer(start), []
        for index in range(len(stops) + 1):
            if index == when:
                handle = HOOKS[kind](layer, seen)
            for place, dtype in stops[index : index + 1]:
                layer.to(place or device, dtype)
        x = torch.ones_like(layer.weight).requires_grad_()
        layer(x).sum().backward()
        handle.remove()
        layer(x).sum().backward()
        assert seen == [(True, x.dtype)]
        return x.grad, layer.weight.grad

    for when in range(len(stops) + 1):
        assert_as_on_cpu(lambda device, when=when: program(device, when))


def test_a_hook_on_several_tensors():
    layer, seen = Layer(F64).to("mps"), []
    on_several(layer, seen)
    layer(1).sum().backward()
    assert seen == [(True, F64)]


def test_a_hook_from_before_exact_was_chosen(monkeypatch):
    monkeypatch.delenv("MPSSHIM_FLOAT64")
    layer, seen = Layer(F64), []
    HOOKS["tensor"](layer, seen)
    with mpsshim.float64("exact"):
        layer.to("mps")
    layer(1).sum().backward()
    assert seen == [(True, F64)] and layer.weight.grad.tolist() == [[0.2, 0], [0, 0.8]]


def test_each_node_of_a_graph_that_changes_place_shows_its_own_side():
    x = f64(1, 2).requires_grad_()
    steps = [torch.sin, lambda t: t.to("mps"), torch.exp, torch.Tensor.float, torch.sin]
    steps += [torch.Tensor.double, torch.cos, torch.Tensor.cpu, torch.sin]
    wanted, seen = [], []
    for step in steps:
        x = step(x)
        wanted.append((x.device.type, x.dtype))
        x.grad_fn.register_prehook(lambda of: seen.append((of[0].device.type, of[0].dtype)))
    x.sum().backward()
    assert seen == wanted[::-1]


def test_a_hook_on_the_node_that_accumulates():
    layer, seen = Layer(F64).to("mps"), []
    node = layer.weight.view_as(layer.weight).grad_fn.next_functions[0][0]
    node.register_prehook(lambda of: (masked(layer, seen, of[0]),))
    layer(1).sum().backward()
    assert seen == [(True, F64)] and layer.weight.grad.tolist() == [[0.2, 0], [0, 0.8]]


@pytest.mark.parametrize("how", ["own", "save_on_cpu"])
def test_hooks_that_park_saved_tensors_on_the_cpu(how):
    def program(device):
        x = torch.tensor([0.5, 2.0], device=device, requires_grad=True)
        w = f64(0.1, 0.3).to(device).requires_grad_()
        own = graph.saved_tensors_hooks(lambda t: t.detach().cpu(), lambda t: t.to(device))
        with own if how == "own" else graph.save_on_cpu():
            loss = (x.sin() * w).exp().sum()
        loss.backward()
        return x.grad, w.grad

    assert_as_on_cpu(program)
