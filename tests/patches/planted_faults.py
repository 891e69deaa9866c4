"""Faults that no table knows, planted under the shim's own kernels, and a model that meets them."""

import contextlib

import torch
import torch.nn.functional as F
from torch import nn

from mpsshim.patching.edits import Edits
from mpsshim.pytorch import kernels, operands


@contextlib.contextmanager
def planted(*faults):
    """Each fault is an overload's name and a kernel that is called as `kernel(native, *args)`."""
    edits = Edits("planted")
    for name, kernel in faults:

        def handler(op, native, *args, kernel=kernel, **kwargs):
            return kernel(native, *args, **kwargs)

        kernels.intercept(edits, f"aten::{name}", handler, rank=-1)
    try:
        yield
    finally:
        edits.undo()


def scaled(factor, when=lambda *args: True, output=0):
    def kernel(native, *args, **kwargs):
        result = native(*args, **kwargs)
        if when(*args):
            list(operands.tensors(result))[output].mul_(factor)
        return result

    return kernel


def scaled_update(factor):
    """A fault in what an in-place op adds to its target, or to each of a list of them."""

    def kernel(native, target, *args, **kwargs):
        before = [t.clone() for t in operands.tensors(target)]
        result = native(target, *args, **kwargs)
        for t, old in zip(operands.tensors(target), before, strict=True):
            t.copy_(old + (t - old) * factor)
        return result

    return kernel


def in_backward(*args):
    return torch._C._current_graph_task_id() != -1


def skips_strided_target(native, target, *args, **kwargs):
    return native(target, *args, **kwargs) if target.is_contiguous() else target


def ignores_offset(native, x, *args, **kwargs):
    return native(x.as_strided(x.shape, x.stride(), 0), *args, **kwargs)


def ignores_strides(native, x, *args, **kwargs):
    return native(x.as_strided(x.shape, torch.empty(x.shape).stride()), *args, **kwargs)


def writes_and_refuses(native, target, *args, **kwargs):
    native(target, *args, **kwargs)
    raise RuntimeError("an error that nobody has seen")


def refuses_strided(native, *args, **kwargs):
    if not all(t.is_contiguous() for t in operands.tensors(args)):
        raise RuntimeError("an error that nobody has seen")
    return native(*args, **kwargs)


def rounds_otherwise(native, *args, **kwargs):
    """A right kernel whose inputs and results are a few units in the last place off."""
    generator = torch.Generator().manual_seed(1)

    def jitter(t):
        if not t.is_floating_point():
            return t
        return t * (1 + 4e-7 * torch.randn(t.shape, generator=generator)).to(t.device)

    return operands.map_tensors(jitter, native(*operands.map_tensors(jitter, args), **kwargs))


# For each: the fault, and the variable that should repair it.
CPU, CONTIGUOUS = "MPSSHIM_CPU_OPS", "MPSSHIM_CONTIGUOUS_OPS"
FAULTS = {
    "forward, by 2%": (("gelu", scaled(1.02)), CPU),
    "backward": (("gelu_backward", scaled(-1)), CPU),
    "a later gradient": (("native_layer_norm_backward", scaled(0, output=1)), CPU),
    "what forward saves": (("native_layer_norm", scaled(3, output=2)), CPU),
    "BatchNorm's backward": (("native_batch_norm_backward", scaled(-1)), CPU),
    "Adam's second moment": (("addcmul_", skips_strided_target), CONTIGUOUS),
    "Adam's update": (("addcdiv_", skips_strided_target), CONTIGUOUS),
    "right on zeros": (("mul_.Tensor", skips_strided_target), CONTIGUOUS),
    "an offset": (("tanh", ignores_offset), CONTIGUOUS),
    "strides": (("sigmoid", ignores_strides), CONTIGUOUS),
    "a size met at step 50": (("tanh", scaled(0.5, lambda x: len(x) > 20)), CPU),
    "an option": (("_log_softmax", scaled(2, lambda x, dim, half: dim == 0)), CPU),
    "a refusal": (("sigmoid", refuses_strided), CONTIGUOUS),
    "a refusal after a write": (("lerp_.Scalar", writes_and_refuses), CPU),
}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.batch_norm = nn.Conv1d(1, 2, 3, bias=False), nn.BatchNorm1d(2)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)
        self.transposed = nn.ParameterList(torch.randn(8, 8).t() / 3 for _ in range(4))

    def forward(self, x):
        x = self.batch_norm(self.convolution(x.tanh()[:, None])).flatten(1)
        for weight in self.transposed:
            x = self.norm(F.gelu(x @ weight))
        y = self.head(x.t().sigmoid().t())
        return y.log_softmax(1) + y.log_softmax(0) / 4


def train(device, steps=80):
    """Returns the weights."""
    torch.manual_seed(0)
    model, data = Model().to(device), torch.randn(64, 6).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for step in range(steps):
        batch = data[step % 8 * 4 :][: 12 if step < 50 else 24]
        optimizer.zero_grad()
        F.nll_loss(model(batch), (batch[:, 0] > 0).long()).backward()
        optimizer.step()
    return model.state_dict()
