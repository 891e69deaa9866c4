"""Short programs that need float64 and no library but torch and NumPy."""

import numpy as np
import torch


def back_on_cpu_dtype(device):
    """A result that is brought home meets a float64 tensor that never left."""
    a = torch.ones(2, dtype=torch.float64)
    return (a.to(device).cpu() @ a).item()


def float64_floor_is_zero(device):
    """The usual guards against log(0)."""
    p = torch.zeros(1, dtype=torch.float64, device=device)
    return [p.clamp_min(1e-300).log().item(), (p + torch.finfo(torch.float64).tiny).log().item()]


def gradcheck_sin(device):
    x = torch.randn(4, dtype=torch.float64, device=device, requires_grad=True)
    return torch.autograd.gradcheck(torch.sin, x, raise_exception=False)


def julian_dates_collapse(device):
    """How many of 100 one-minute exposures have a Julian date of their own."""
    return torch.tensor(2460000 + np.arange(100) / 1440, device=device).unique().numel()


def noop_cast(device):
    """A cast from float64 to float64 returns the tensor itself, so a parameter stays one."""
    x = torch.ones(2, dtype=torch.float64, device=device)
    torch.asarray(x, dtype=torch.float64, copy=False).mul_(2)
    module = torch.nn.Module()
    module.bias = torch.nn.Parameter(x.new_ones(1)).to(dtype=torch.float64)
    return [*x.tolist(), len(list(module.parameters()))]


def scalar_float64(device):
    """A loss times a weight that came from NumPy, which CUDA allows."""
    return (torch.ones(2, device=device).sum() * torch.tensor(np.float64(2))).item()


def fit_to_tight_tolerance(device):
    """Whether a series can be given a wanted spectrum to within 1e-9.

    After https://github.com/RudyMorel/scattering_spectra/pull/15; the tolerance is ours.
    """
    series = torch.randn(64, dtype=torch.float64).to(device)
    wanted = torch.linspace(1, 2, 33, dtype=torch.float64).to(device)
    for _ in range(10):
        spectrum = torch.fft.rfft(series)
        if (spectrum.abs() - wanted).abs().max() < 1e-9:
            return True
        series = torch.fft.irfft(wanted * spectrum / spectrum.abs())
    return False


def vonmises_hangs(device):
    """The spread of von Mises samples, from a sharp peak to nearly uniform."""
    zero = torch.zeros((), device=device)
    concentrations = (1e4, 1e-2, 1e-3, 3e-4, 1e-4)
    distributions = [torch.distributions.VonMises(zero, zero + k) for k in concentrations]
    return [distribution.sample((500,)).std().item() for distribution in distributions]
