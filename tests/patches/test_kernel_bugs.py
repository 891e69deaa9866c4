import pytest
import torch
from helpers import TORCH, fails_without_patch, keeps_strides, only, run, same
from torch.nn.attention import SDPBackend, sdpa_kernel

import mpsshim
from mpsshim import simulator
from mpsshim.pytorch import kernels


@pytest.mark.simulator
@keeps_strides
def test_a_release_without_a_bug_pays_nothing():
    mpsshim.enable()
    assert kernels.is_ours("aten::lgamma") == (TORCH < 12)
    assert not any(map(kernels.is_ours, ("aten::softplus", "aten::mm", "aten::normal_")))


@pytest.mark.simulator
@pytest.mark.slow
def test_gamma_functions_in_every_form():
    def forms(device):
        base = torch.linspace(1, 4, 12).view(3, 4).to(device)
        leaf = base.clone().requires_grad_()
        (leaf.t().lgamma() + leaf[:, :1].expand(3, 4).digamma().t()).sum().backward()
        out = torch.empty(3, 4, device=device).t()
        torch.lgamma(base.t(), out=out)
        with torch.inference_mode():
            inferred = base.t().digamma()
        return leaf.grad, out, base.clone().t().lgamma_(), base.t().polygamma(2), inferred

    code = "import mpsshim, torch; print(torch.ones(3, 1, device='mps').expand(3, 2).lgamma().sum().item())"
    assert run(code, **only("kernel_bugs")).stdout.strip() == "0.0"
    with simulator.fault("gamma_strides"), pytest.MonkeyPatch.context() as patched:
        with pytest.raises(AssertionError):
            same(forms("mps"), forms("cpu"))
        patched.setenv("MPSSHIM_KERNEL_BUGS", "on")
        mpsshim.enable("kernel_bugs")
        same(forms("mps"), forms("cpu"))


def _attend(x, mask=None):
    return torch.nn.functional.scaled_dot_product_attention(x, x, x, mask)


def _through_vmap(x):
    return torch.autograd.grad(torch.vmap(_attend)(x.requires_grad_()).square().sum(), x)


def _of_mask(x):
    mask = x[0, :, :3].clone().requires_grad_()
    return torch.autograd.grad(_attend(x, mask).square().sum(), mask)


DERIVATIVES_OF_ATTENTION = {
    "vmap": _through_vmap,
    "jvp": lambda x: torch.func.jvp(_attend, (x,), (x,)),
    "jacfwd": lambda x: torch.func.jacfwd(_attend)(x),
    "mask": _of_mask,
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", DERIVATIVES_OF_ATTENTION)
def test_attention_has_derivatives_that_its_operands_do_not_announce(name):
    x, derive = torch.randn(2, 3, 4), DERIVATIVES_OF_ATTENTION[name]
    same(torch.vmap(_attend)(x.to("mps")), _attend(x))  # the values need no patch
    if 5 <= TORCH < 16:
        with fails_without_patch(match="math_for_mps"):
            derive(x.to("mps"))
    mpsshim.enable("kernel_bugs")
    got = derive(x.to("mps"))
    with sdpa_kernel(SDPBackend.MATH):  # the CPU's own fused kernel has no forward mode either
        same(got, derive(x))
